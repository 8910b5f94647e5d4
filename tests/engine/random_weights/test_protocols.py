import asyncio
import json

import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from support.grammars import closed
from support.http import PATHS, PROTOCOLS, body, send

from warmline.benchmarks import workloads
from warmline.benchmarks.replay import Load, connect, replay
from warmline.server import cli

pytestmark = pytest.mark.slow

TOOLS = [{"name": "read", "parameters": closed(n={"enum": [1, 2]}), "strict": True}]
TYPES = {
    "chat": (ChatCompletion, ChatCompletionChunk),
    "responses": (Response, ResponseStreamEvent),
    "messages": (Message, RawMessageStreamEvent),
}
every_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)


def refused(client, protocol, status=400, **content):
    response = client.post(PATHS[protocol], headers={"content-type": "application/json"}, **content)
    assert response.status_code == status, response.text
    reply = response.json()
    assert reply.keys() == ({"type", "error"} if protocol == "messages" else {"error"})
    assert status != 400 or reply["error"]["type"] == "invalid_request_error"
    return reply["error"]


@every_protocol
@pytest.mark.parametrize("mode", ["none", "required"])
def test_replies_and_events_fit_the_official_types(client, protocol, mode):
    request = body(protocol, "Hi", TOOLS, mode, tokens=100, seed=3, model="tiny")
    whole, event = map(TypeAdapter, TYPES[protocol])
    whole.validate_python(client.post(PATHS[protocol], json=request).json())
    lines = client.post(PATHS[protocol], json=request | {"stream": True}).text.split("\n")
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    assert len(list(map(event.validate_python, events))) > 2 and events[-1]["warmline"]["conversation"]


@every_protocol
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"warmline": {"prefx": "off"}}, "warmline.prefx: unknown key"),
        ({"warmline": {"tools": {"allow": ["nope"]}}}, "'nope'"),
        ({"messages": 5, "input": 5}, "valid list"),
        ({"temperature": -1}, "temperature"),
        ({"seed": "x"}, "seed"),
        ({"tool_choice": 7}, "tool_choice"),
        ({"stop": [""], "stop_sequences": [""]}, "stop"),
        ({"chat_template_kwargs": 3}, "chat_template_kwargs"),
        ({"logit_bias": {"99999999": 1}}, "logit_bias"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_cause(client, protocol, stream, fields, cause):
    assert (
        cause
        in refused(client, protocol, json=body(protocol, "Hi", TOOLS, stream=stream) | fields)["message"]
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"logprobs": True, "top_logprobs": 21}, "logprobs"),
        ({"allowed_token_ids": [99999999]}, "allowed_token_ids"),
        ({"structured_outputs": {"regex": "("}}, "regex"),
    ],
)
def test_what_only_the_engine_refuses_is_a_400_before_a_stream_begins(client, fields, cause):
    assert cause in refused(client, "chat", json=body("chat", "Hi", stream=True) | fields)["message"].lower()


@every_protocol
@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"\xff", b'{"a": "\\ud800"}', b"[" * 5000, b"{}"])
def test_a_malformed_body_is_a_400(client, protocol, content):
    assert refused(client, protocol, content=content)["message"]


@every_protocol
def test_two_tools_of_one_name_an_unknown_model_and_too_long_a_prompt(client, protocol):
    assert (
        "two tools"
        in refused(
            client, protocol, json=body(protocol, "Hi", [*TOOLS, TOOLS[0] | {"description": "Another"}])
        )["message"]
    )
    assert "other" in refused(client, protocol, 404, json=body(protocol, "Hi", model="other"))["message"]
    error = refused(client, protocol, json=body(protocol, " word" * 50_000))
    if protocol == "messages":
        assert error["message"].startswith("prompt is too long: 500") and error["message"].endswith(
            "> 39999 maximum"
        )
    else:
        assert error["code"] == "context_length_exceeded"


def test_a_seed_gives_one_reply_whether_its_prompt_is_prefilled_in_chunks_or_cached(client):
    request = body("chat", "Seeded" + " word" * 9000, seed=5)
    assert send(client, "chat", request).text == send(client, "chat", request).text


def test_count_tokens_agrees_with_the_reply(client):
    request = body("messages", "Count me", TOOLS, system="Be brief.")
    counted = client.post("/v1/messages/count_tokens", json=request).json()
    assert counted == {"input_tokens": send(client, "messages", request).prompt}


def test_previous_response_id_continues_for_its_own_tenant_only(client):
    first = client.post(PATHS["responses"], json=body("responses", "Remember" + " this" * 200)).json()
    request = body("responses", "And?", previous_response_id=first["id"])
    assert send(client, "responses", request).cached >= 192
    assert (
        client.post(PATHS["responses"], json=request, headers={"authorization": "Bearer two"}).status_code
        == 404
    )


def test_what_the_planner_cannot_handle_is_served_plainly_and_says_so(client):
    reply = send(client, "chat", body("chat", "Hi", TOOLS, truncate_prompt_tokens=20))
    assert reply.prompt == 20
    assert reply.report["changes"] == [{"kind": "served_plainly", "where": "truncate_prompt_tokens"}]


def test_vllms_other_routes_work_and_keys_are_checked(client):
    assert (
        client.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 2}).json()["usage"][
            "completion_tokens"
        ]
        == 2
    )
    assert client.get("/openapi.json").is_success
    assert (
        client.post(PATHS["chat"], json=body("chat", "Hi"), headers={"authorization": "Bearer x"}).status_code
        == 401
    )


def test_every_request_of_real_clients_is_served(client, data):
    async def run():
        async with connect(str(client.base_url), "one") as own:
            return (await replay(own, workloads.replayed(data / "clients"), Load(1, 1), lambda: None))[0]

    samples = asyncio.run(run())
    assert len(samples) == 254 and [sample.error for sample in samples if sample.error] == []


def test_bench_writes_its_table_json_and_plot(client, tmp_path, capsys):
    cli.main(f"bench --url ours={client.base_url} --api-key one --history 2000 --out {tmp_path}".split())
    results = json.loads((tmp_path / "results.json").read_text())
    assert results.keys() == {"clean", "clock", "tools", "chat"} and "| clock " in capsys.readouterr().out
    assert all(row["ours"]["turns"] == 8 and row["ours"]["hit_rate"] > 0.7 for row in results.values())
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def test_vllms_load_tool_runs_unchanged(client, tmp_path, capsys):
    flags = f"--url ours={client.base_url} --api-key one --rounds 1 --requests 8 --out {tmp_path}"
    cli.main(["bench", "chat", *flags.split()])
    figures = json.loads((tmp_path / "chat-0.json").read_text())
    assert (figures["completed"], figures["total_output_tokens"]) == (8, 8 * 64)
    assert "| ours " in capsys.readouterr().out
