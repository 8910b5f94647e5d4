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


def test_the_start_says_what_is_on_in_a_dozen_lines_and_the_version_is_ours_too(replicas):
    url, stop = replicas["wheel"]
    summary = stop.log.read_text().partition("\nWarmline ")[2].partition("\nINFO")[0]
    words = (
        f"{url}/v1",
        f"{url}/inspector",
        "keys         none",
        "(--prefix stable)",
        "speculation",
        "RAM tier",
        "data",
    )
    assert all(word in summary for word in words) and len(summary.splitlines()) <= 12
    assert "Route:" not in stop.log.read_text()
    assert httpx.get(f"{url}/version").json().keys() == {"version", "warmline"}
