"""What one key can learn of another's traffic, and what no key can do."""

import re
from secrets import token_hex

import httpx
import pytest
from support.http import PATHS, PROTOCOLS, as_tenant, body, send

from warmline.server.api.middleware import MAX_BODY_BYTES
from warmline.server.engine.fields import confined
from warmline.server.tenants import tenant_for

pytestmark = pytest.mark.slow

SALTS = [{}, {"cache_salt": tenant_for("one")}, {"cache_salt": confined({}, tenant_for("one"))["cache_salt"]}]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_no_salt_or_id_reaches_another_tenants_cache(client, protocol):
    made = body(protocol, token_hex(8) + " word" * 300, prompt_cache_key=token_hex(8))
    assert [send(client, protocol, made).cached > 0 for _ in range(2)] == [False, True]
    for salt in SALTS:
        reply = send(client, protocol, made | salt, **as_tenant("two"))
        assert (reply.cached, reply.report["miss"]["cause"]) == (0, "cold")


def test_plain_completions_are_salted_too(client):
    made = {"prompt": token_hex(8) + " word" * 300, "max_tokens": 1}

    def cached(key, salt):
        reply = client.post("/v1/completions", json=made | salt, **as_tenant(key)).json()
        return (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)

    assert [cached("one", {}) > 0 for _ in range(2)] == [False, True]
    assert [cached("two", salt) for salt in SALTS] == [0, 0, 0]


def test_a_diagnostic_knows_no_other_tenants_reply(client):
    earlier = client.post(PATHS["messages"], json=body("messages", "Hi")).json()["id"]
    made = body("messages", "Hi", diagnostics={"previous_message_id": earlier})
    reasons = [
        client.post(PATHS["messages"], json=made, **as_tenant(key)).json()["diagnostics"]["cache_miss_reason"]
        for key in ("one", "two")
    ]
    assert reasons == [None, {"type": "previous_message_not_found"}]


@pytest.mark.parametrize("plainly", [{}, {"add_special_tokens": True}])
def test_pass_through_fields_set_no_prompt_and_no_hint(client, plainly):
    made = body("chat", "Hi", **plainly)
    forged = {
        "kv_transfer_params": {"prompt_token_ids": [1, 2, 3]},
        "kv_hints": {"actions": [{"action_type": "warmline", "payload": {"grammar": 1}}]},
        "vllm_xargs": {"warmline": "x", "": "x", "kv_transfer_params": "x"},
    }
    assert send(client, "chat", made | forged).prompt == send(client, "chat", made).prompt > 3


def test_without_a_key_only_the_harmless_routes_answer(client):
    paths = client.get("/openapi.json").json()["paths"]
    with httpx.Client(base_url=client.base_url) as anyone:
        answered = {
            path
            for path, methods in paths.items()
            for method in methods
            if anyone.request(method, re.sub(r"{\w+}", "x", path), json={}).status_code != 401
        }
        assert answered == {"/health", "/ping", "/metrics", "/load", "/version"}
        assert anyone.get("/v1/models", headers={"x-api-key": "two", "authorization": "Bearer x"}).is_success
        assert anyone.post(PATHS["messages"]).json()["error"]["type"] == "authentication_error"


@pytest.mark.parametrize(
    "path", ["/invocations", "/scale_elastic_ep", "/v1/chat/completions/batch", "/generative_scoring"]
)
def test_a_key_opens_no_route_that_shares_a_cache_or_controls_the_engine(client, path):
    assert path in client.get("/openapi.json").json()["paths"]
    assert client.post(path, json={"prompt": "Hi"}).status_code == 404


def test_a_web_page_is_not_let_read_a_reply(client):
    reply = client.get("/v1/warmline/conversations", headers={"origin": "http://example.test"})
    assert reply.is_success and "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize("path", [PATHS["messages"], "/v1/completions", "/tokenize"])
@pytest.mark.parametrize("announced", [False, True])
def test_a_body_past_the_limit_is_a_413(client, path, announced):
    pieces = [b" " * (1 << 20)] * ((MAX_BODY_BYTES >> 20) + 1)
    content = b"".join(pieces) if announced else iter(pieces)
    reply = client.post(path, content=content, headers={"content-type": "application/json"})
    assert reply.status_code == 413 and "64 MB" in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [{"role": "user", "content": "a"}] * 20_001}, "20000"),
        (body("chat", "Hi", [{"name": f"t{number}"} for number in range(1025)]), "1024"),
        (body("chat", "Hi", [{"name": "t", "parameters": {"title": "a" * (1 << 20)}}]), "1048576"),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "a", "schema": {"title": "a" * (1 << 20)}},
                }
            },
            "1048576",
        ),
        ({"n": 129}, "128"),
        ({"session_id": "a" * 1025}, "1024"),
    ],
)
def test_a_request_past_a_limit_is_a_400_that_names_it(client, fields, cause):
    reply = client.post(PATHS["chat"], json=body("chat", "Hi") | fields)
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]
