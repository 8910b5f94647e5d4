import httpx
import pytest
from support.http import body, send

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_server_enforces_a_mask(replicas, origin):
    tools = [{"name": "ping", "parameters": {"type": "object", "additionalProperties": False}}]
    with httpx.Client(base_url=replicas[origin][0], timeout=120) as client:
        reply = send(client, "chat", body("chat", "Hi", tools, "required", tokens=200))
    assert reply.calls[0] == ("ping", {})
