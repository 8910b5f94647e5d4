"""What an operator changes and watches on a running server."""

from secrets import token_hex

import anthropic
import openai
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from support.grammars import closed
from support.http import PATHS, PROTOCOLS, as_tenant, body, eventually, gauge, kept, send
from support.reducing import source
from support.sdks import Step, request

pytestmark = pytest.mark.slow

ROOT, SECRET = "/v1/warmline", "periwinkle"
TOOLS = [{"name": f"read_{SECRET}", "description": SECRET, "parameters": closed()}]


def test_a_key_is_replaced_in_mid_conversation(client, sdks):
    file, steps = f"{ROOT}/workspaces/desk/files/MEMORY.md", [Step("c1", TOOLS[0]["name"], {}, "Done.")]
    client.put(file, content="Use tabs.", **as_tenant("team")).raise_for_status()
    made = [
        request("responses", source(0, 900), steps[:count], TOOLS, warmline={"workspace": "desk"})
        for count in range(2)
    ]
    first = client.post(PATHS["responses"], json=made[0], **as_tenant("team")).json()

    (client.keys / "team.keys").write_text("\ufeffsecond\r\n")
    eventually(lambda: client.get("/v1/models", **as_tenant("second")).is_success)
    reply = send(client, "responses", made[1], **as_tenant("second"))
    assert reply.cached >= kept(first["usage"]["input_tokens"]) > 900 and reply.report["miss"] is None
    assert client.get(file, **as_tenant("second")).text == "Use tabs."
    assert client.get(f"/v1/responses/{first['id']}", **as_tenant("second")).is_success
    assert client.post("/tokenize", json={"prompt": "Hi"}, **as_tenant("second")).is_success
    assert client.post(PATHS["responses"], json=made[1], **as_tenant("team")).status_code == 401
    assert client.get(file).status_code == 404

    assert gauge(client, "warmline_prompt_tokens_total", tenant="team", source="cache") == reply.cached
    assert gauge(client, "warmline_requests_total", tenant="team", outcome="served") == 2
    assert gauge(client, "warmline_first_token_seconds_count", tenant="team") == 2


def test_an_operator_sees_each_tenants_figures_and_no_prompt(client):
    name, operator = token_hex(4), as_tenant("operator")
    for system in (f"{SECRET} one", f"{SECRET} two"):
        made = body("chat", f"{SECRET} " * 200, TOOLS, system=system, session_id=name)
        send(client, "chat", made | {"warmline": {"prefix": "off"}})
    assert SECRET in client.post(PATHS["chat"], json=made | {"warmline": {SECRET: 1}}).text
    turn = client.get(f"{ROOT}/conversations/{name}").json()["turns"][-1]

    for path in ("overview", "conversations", "failures", f"conversations/{name}", f"turns/{turn['id']}"):
        shown = client.get(f"{ROOT}/{path}?tenant=key-1", **operator)
        assert shown.is_success and SECRET not in shown.text
    assert shown.json()["tokens"] == turn["tokens"] and shown.json()["window"] is None
    assert client.get(f"{ROOT}/conversations?q={SECRET}", **operator).json()["total"] == 0
    tenants = {one["tenant"]: one for one in client.get(f"{ROOT}/overview", **operator).json()["tenants"]}
    assert tenants["key-1"]["turns"] >= 2 and tenants["idle"]["turns"] == 0

    closed_to_it = [
        client.get(f"{ROOT}/turns/{turn['id']}/window", **operator),
        client.get(f"{ROOT}/workspaces", **operator),
        client.delete(f"{ROOT}/conversations/{name}", **operator),
        client.post(PATHS["chat"], json=made, **operator),
    ]
    assert [response.status_code for response in closed_to_it] == [403] * 4
    assert client.get(f"{ROOT}/overview?tenant=key-1", **as_tenant("two")).status_code == 404


def test_only_a_trusted_tenant_names_blocks_to_transfer(client):
    def reaches_the_engine(key):
        seen = len(client.log.read_text())
        made = body("chat", "Hi", kv_transfer_params={"do_remote_decode": True})
        send(client, "chat", made, **as_tenant(key))
        return "Got kv_transfer_params" in client.log.read_text()[seen:]

    assert [reaches_the_engine(key) for key in ("one", "gateway")] == [False, True]


def test_an_idle_server_with_leases_reports_an_empty_cache(client):
    send(client, "chat", body("chat", token_hex(4) + " word" * 20_000, TOOLS))
    eventually(lambda: gauge(client, "warmline_leased_blocks") > 600)
    eventually(lambda: gauge(client, "vllm:kv_cache_usage_perc") == 0)
    long = body("chat", token_hex(4) + " word" * 8000, tokens=20_000, ignore_eos=True, stream=True)
    with client.stream("POST", PATHS["chat"], json=long):
        eventually(lambda: 0.19 < gauge(client, "vllm:kv_cache_usage_perc") < 0.4)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_our_spans_and_vllms_are_in_the_clients_trace_with_no_prompt(client, relay, protocol):
    trace, parent = token_hex(16), token_hex(8)
    made = body(protocol, SECRET, TOOLS, system=SECRET, user=SECRET)
    send(client, protocol, made, headers={"traceparent": f"00-{trace}-{parent}-01", "x-session-id": SECRET})

    def spans():
        exports = map(ExportTraceServiceRequest.FromString, relay.traces)
        scopes = (scope for one in exports for process in one.resource_spans for scope in process.scope_spans)
        return {span.name: span for scope in scopes for span in scope.spans if span.trace_id.hex() == trace}

    steps = {"llm_request", *(f"warmline.{name}" for name in "read settle plan mask run record".split())}
    eventually(lambda: {f"POST {PATHS[protocol]}", *steps} <= spans().keys())
    root = spans()[f"POST {PATHS[protocol]}"]
    assert root.parent_span_id.hex() == parent
    assert {spans()[name].parent_span_id for name in steps} == {root.span_id}
    assert "warmline.tokens.cached" in str(spans()["warmline.run"])
    assert SECRET.encode() not in b"".join(relay.traces)


def test_models_and_aliases_in_each_vendors_shape(sdks):
    names = {"tiny", "strong", "hosted", "slow"}
    for sdk, length in ((sdks.openai, "max_model_len"), (sdks.anthropic, "max_input_tokens")):
        assert {model.id for model in sdk.models.list()} == names
        assert {getattr(sdk.models.retrieve(name), length) for name in names} == {40_000}
        with pytest.raises((openai.NotFoundError, anthropic.NotFoundError), match="no model 'org/none'"):
            sdk.models.retrieve("org/none")


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"messages": [{"role": "user", "content": " word" * 41_000}]}, 400, "too_long"),
        ({"tool_choice": 7}, 400, "invalid_request"),
        ({"model": "none"}, 404, "not_found"),
        ({"stream": True, "max_tokens": 30_000, "ignore_eos": True}, 499, "client_left"),
    ],
)
def test_a_request_that_fails_is_listed_with_its_cause(client, fields, status, cause):
    name = token_hex(4)
    made = body("chat", "Hi") | fields
    with client.stream("POST", PATHS["chat"], json=made, headers={"x-session-id": name}) as response:
        next(response.iter_lines())

    def listed(key):
        return client.get(f"{ROOT}/failures?conversation={name}", **as_tenant(key)).json()["failures"]

    (failure,) = eventually(lambda: listed("one"))
    assert (failure["status"], failure["cause"], listed("two")) == (status, cause, [])
