"""Aliases that lead to another backend, which is the real engine again."""

import json
from secrets import token_hex

import openai
import pytest
from support.grammars import closed
from support.http import PATHS, PROTOCOLS, kept, one_call
from support.reducing import source
from support.sdks import Step, request

from warmline.server.cli import main

pytestmark = pytest.mark.slow

TOOLS = [{"name": name, "parameters": closed()} for name in ("read", "write")]
BROKEN = {"index": 0, "id": "1", "function": {"name": "read", "arguments": '{"a": '}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(("began", "then"), [("strong", "tiny"), ("tiny", "hosted")])
def test_a_conversation_stays_where_it_began_and_stays_cached(sdks, relay, protocol, stream, began, then):
    goal, steps, before, seen = source(token_hex(4), 500), [], 0, len(relay.requests)
    for model in (began, then, then):
        made = request(protocol, goal, steps, TOOLS, "required", 900, model=model)
        made |= one_call(protocol) | {"warmline": {"tools": {"deny": ["write"]}}}
        reply = sdks.send(protocol, made, stream)
        assert reply.prompt - reply.prefilled >= kept(before) and reply.calls[0][1] == "read"
        assert ("routed" in reply.kinds, "route_kept" in reply.kinds) == (began == "strong", model == then)
        steps, before = [*steps, Step(*reply.calls[0], "Done.")], reply.prompt
    assert [len(body["tools"]) for body in relay.requests[seen:]] == [1] * 3 * (began == "strong")


def test_a_routed_conversation_has_its_workspace_and_its_forks_there(client, sdks, relay):
    client.put("/v1/warmline/workspaces/routed/files/MEMORY.md", content="Use tabs.")
    made = request("chat", source(0, 900), [], [], model="hosted", warmline={"workspace": "routed"}, top_k=3)
    seen, reply = len(relay.requests), sdks.send("chat", made)
    route = f"/v1/warmline/conversations/{reply.report['conversation']}/fork"
    (result,) = client.post(route, json={"tasks": ["Count."], "max_tokens": 3}).json()["results"]
    first, forked = relay.requests[seen:]
    assert "Use tabs." in first["messages"][0]["content"] and "top_k" not in first
    assert forked["messages"][-1]["content"].endswith("Count.")
    assert result["usage"]["prompt_tokens_details"]["cached_tokens"] >= kept(reply.prompt)


def answering(reason="stop", **message):
    return json.dumps({"choices": [{"index": 0, "message": message, "finish_reason": reason}]})


@pytest.mark.parametrize(
    ("scripted", "status", "cause"),
    [
        ((401, "Wrong key: two"), 502, "'plain' failed with status 401"),
        ((400, '{"error": "too hot"}'), 400, "too hot"),
        ((200, "<html>"), 502, "no Chat Completions reply"),
        ((200, answering(tool_calls=[{"id": "1", "function": {"name": "erase"}}])), 502, "called 'erase'"),
        ((200, answering("abort", content="a")), 502, "with 'abort'"),
        ((200, answering("error", content="a")), 502, "with 'error'"),
        ((200, answering("tool_calls", tool_calls=[BROKEN])), 502, "no JSON object"),
        ((200, '{"choices": []}'), 502, "broke off"),
    ],
)
def test_a_backends_fault_names_the_backend(client, relay, scripted, status, cause):
    relay.scripted.append(scripted)
    response = client.post(PATHS["chat"], json=request("chat", "Hi", [], TOOLS, model="hosted"))
    assert response.status_code == status and cause in response.text and "two" not in response.text


def chunk(delta, reason=None, index=0):
    choices = [{"index": index, "delta": delta, "finish_reason": reason}]
    return f"data: {json.dumps({'id': 'x', 'created': 1, 'model': 'm', 'choices': choices})}\n\n"


@pytest.mark.parametrize(
    ("chunks", "fields", "cause"),
    [
        ([chunk({"content": "a"}, "abort")], {}, "with 'abort'"),
        ([chunk({"content": "a"}), chunk({}, "error")], {}, "with 'error'"),
        ([chunk({"content": "a"}, "stop"), chunk({"content": "b"}, index=1)], {"n": 2}, "broke off"),
        ([chunk({"content": "a"}, "stop")], {"n": 2}, "broke off"),
        ([chunk({"tool_calls": [BROKEN]}, "tool_calls")], {}, "no JSON object"),
    ],
)
def test_a_backends_stream_that_goes_wrong_ends_in_an_error(sdks, relay, chunks, fields, cause):
    relay.scripted.append((200, "".join(chunks) + "data: [DONE]\n\n"))
    with pytest.raises(openai.APIError, match=cause):
        sdks.send("chat", request("chat", "Hi", [], TOOLS, model="hosted", **fields), stream=True)


@pytest.mark.parametrize(
    ("status", "piece"), [(None, ""), (200, ""), (200, ": keep-alive\n\n"), (200, chunk({}))]
)
def test_a_backend_that_writes_nothing_gets_heartbeats_and_then_its_timeout(client, relay, status, piece):
    relay.scripted.append((status, [piece] * 120))
    text = client.post(
        PATHS["messages"], json=request("messages", "Hi", [], [], model="slow", stream=True)
    ).text
    assert 0 <= text.find("event: ping") < text.find("wrote nothing for 5 s")


def test_a_stream_in_another_dialect(sdks, relay):
    base = {"id": "x", "created": 1, "model": "m"}
    deltas = [({"role": "assistant", "reasoning_content": "Hm."}, None), ({"content": "a\u2028b"}, "stop")]
    chunks = [base | {"choices": []}] + [
        base | {"choices": [{"index": 0, "delta": delta, "finish_reason": end}]} for delta, end in deltas
    ]
    chunks[-1]["usage"] = {"prompt_tokens": 7, "completion_tokens": 2}
    lines = [f"data:{json.dumps(chunk, ensure_ascii=False)}\r\n\r\n" for chunk in chunks]
    relay.scripted.append((200, ": ping\r\n\r\n" + "".join(lines)))
    reply, _ = sdks.message(request("messages", "Hi", [], [], model="hosted"), stream=True)
    assert (reply.content[0].thinking, reply.content[1].text, reply.usage.input_tokens) == (
        "Hm.",
        "a\u2028b",
        7,
    )


def test_the_quality_benchmark_compares_models(client, relay, data, tmp_path, capsys):
    seen, questions = len(relay.requests), str(data / "bfcl" / "BFCL_v4_multiple.json")
    own = ["--url", str(client.base_url), "--api-key", "one", "--out", str(tmp_path), "--task", "call: no"]
    main(["bench", "quality", questions, "--limit", "1", "--models", "tiny", "strong", *own])
    assert "strong: right" in capsys.readouterr().out and len(relay.requests) == seen + 2
