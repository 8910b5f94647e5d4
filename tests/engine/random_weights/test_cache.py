from secrets import token_hex

import pytest
from support.http import PATHS, PROTOCOLS, body, kept, send, written

from warmline.benchmarks import workloads

pytestmark = pytest.mark.slow

POOL = 40_960
TOOLS = [
    {
        "name": name,
        "description": "A tool",
        "parameters": {"type": "object", "properties": {}, "additionalProperties": False},
    }
    for name in ("read", "write")
]


def text(tokens):
    return token_hex(8) + " word" * tokens


def flood(client):
    for _ in range(8):
        send(client, "chat", body("chat", text(POOL // 4), tokens=1))


def test_a_marked_prefix_survives_a_flood_and_an_unmarked_one_does_not(client):
    marked = [{"type": "text", "text": text(2000), "cache_control": {"type": "ephemeral"}}]
    openai = [{"type": "text", "text": text(2000), "prompt_cache_breakpoint": {"mode": "explicit"}}]
    heads = [("messages", marked), ("chat", openai), ("messages", text(2000))]
    for protocol, system in heads:
        send(client, protocol, body(protocol, "Hello", system=system))
    flood(client)
    cached = [
        send(client, protocol, body(protocol, "Goodbye", system=system)).cached for protocol, system in heads
    ]
    assert cached[0] >= 1984 and cached[1] >= 1984 and cached[2] == 0


def call_and_result(client, request):
    reply = client.post(PATHS["chat"], json=request).json()
    message = reply["choices"][0]["message"]
    request["messages"] += [
        message,
        {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Done"},
    ]
    return reply


def test_a_conversation_that_waits_on_a_tool_resumes_from_cache_after_a_flood(client):
    request = body(
        "chat", text(2000), TOOLS, "required", tokens=200, parallel_tool_calls=False, return_token_ids=True
    )
    first = call_and_result(client, request)
    flood(client)
    second = call_and_result(client, request)
    seen = first["prompt_token_ids"] + first["choices"][0]["token_ids"]
    assert second["prompt_token_ids"][: len(seen)] == seen  # random logits spell a call in odd pieces
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] >= len(seen) - 33
    assert second["warmline"]["miss"] is None
    assert second["warmline"]["conversation"] == first["warmline"]["conversation"]


def test_more_marks_than_the_pool_holds_are_all_served(client):
    for _ in range(6):
        request = body("messages", text(POOL // 4), cache_control={"type": "ephemeral", "ttl": "1h"})
        assert send(client, "messages", request).prompt > POOL // 4
    assert send(client, "chat", body("chat", text(39_000))).prompt > 39_000


@pytest.mark.parametrize("event", workloads.EVENTS)
def test_clean_traffic_gets_the_templates_prompt_and_events_keep_the_cache(client, event):
    (steps,) = workloads.disturbed(workloads.generated(1, 5, 2000, 50, token_hex(4)), event)
    before = 0
    for step in steps:
        made = step.body | {"max_tokens": 1, "return_token_ids": True}
        reply = client.post(step.path, json=made, headers=step.headers).json()
        least = kept(before) if reply["warmline"]["changes"] else before - 32
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= least
        before = reply["usage"]["prompt_tokens"]
        asked = {key: step.body.get(key) for key in ("messages", "tools")}
        stock = client.post("/tokenize", json=asked).json()["tokens"]
        assert (reply["prompt_token_ids"] == stock) == (not reply["warmline"]["changes"])
    assert bool(reply["warmline"]["changes"]) == (event != "clean")


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_usage_is_the_engines_and_no_tenant_hits_anothers_cache(client, protocol):
    request = body(protocol, text(300))
    cold, warm = send(client, protocol, request), send(client, protocol, request)
    assert (cold.cached, cold.report["miss"]["cause"]) == (0, "cold")
    assert (warm.cached, warm.report["miss"]) == ((cold.prompt - 1) // 32 * 32, None)
    assert send(client, protocol, request, headers={"authorization": "Bearer two"}).cached == 0


@pytest.mark.parametrize(
    ("protocol", "field"),
    [("messages", {"max_tokens": 0}), ("responses", {"prompt_cache_options": {"prewarm": True}})],
)
def test_a_prewarm_fills_the_cache_and_says_nothing(client, protocol, field):
    request = body(protocol, text(300))
    assert send(client, protocol, request | field).text == ""
    assert send(client, protocol, request).cached >= 288


def test_both_vendors_diagnostics_name_the_change(client):
    def post(protocol, system, **more):
        return client.post(PATHS[protocol], json=body(protocol, question, system=system, **more)).json()

    question = text(300)
    earlier = post("messages", "Be brief.")["id"]
    reply = post("messages", "Be long.", diagnostics={"previous_message_id": earlier})
    assert reply["diagnostics"]["cache_miss_reason"]["type"] == "system_changed"
    earlier = post("responses", "Be kind.")["id"]
    for system, result in (("Be kind.", "cache_hit"), ("Be curt.", "cache_miss")):
        reply = post("responses", system, prompt_cache_options={"comparison_response_id": earlier})
        assert reply["prompt_cache_diagnostics"]["type"] == result


def test_an_abandoned_stream_leaves_nothing_running(client):
    request = body("chat", text(4000), TOOLS, tokens=10_000, stream=True, ignore_eos=True)
    with client.stream("POST", PATHS["chat"], json=request) as response:
        assert next(written(response))["choices"]
    assert send(client, "chat", request | {"stream": False, "max_tokens": 200}).cached >= 4000
    metrics = client.get("/metrics").text.splitlines()
    assert next(line for line in metrics if line.startswith("vllm:num_requests_running")).endswith(" 0.0")
    assert float(next(line for line in metrics if line.startswith("warmline_admitted_total")).split()[1]) >= 2
