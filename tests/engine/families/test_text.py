"""Families with other call formats and renderers, on the real engine, with no flag for a parser."""

import json

import pytest
from support.families import FAMILIES, stand_in
from support.grammars import closed
from support.http import PATHS, body, eventually, gauge, kept, send

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not FAMILIES, reason="the outside data is not in ../shared"),
]

FLAGS = "--prefix stable --load-format dummy --kv-cache-memory-bytes 100000000 --max-model-len 8192".split()
SCHEMA = closed(unit={"enum": ["metres"]}, exact={"type": "boolean"}) | {"required": ["unit", "exact"]}
TOOLS = [{"name": name, "parameters": SCHEMA} for name in ("read", "write")]
# The stand-in's network is Llama's, whatever the model's type.
NETWORKS = {
    "gpt-oss": ["--hf-overrides", json.dumps({"architectures": ["LlamaForCausalLM"], "sliding_window": None})]
}


@pytest.fixture(scope="module", params=["glm-4.7", "gemma-4", "deepseek-v4", "tekken", "gpt-oss"])
def client(request, start):
    with start(*stand_in(request.param), *FLAGS, *NETWORKS.get(request.param, ())) as client:
        yield client


def text_of(client, tokens):
    return client.post("/detokenize", json={"tokens": tokens}).json()["prompt"]


def pushed(client, *texts):
    """A bias that ends a random model's thought at once."""
    found = (client.post("/tokenize", json={"prompt": text, "add_special_tokens": False}) for text in texts)
    return {
        str(tokens[0]): 60 - 5 * at
        for at, one in enumerate(found)
        if len(tokens := one.json()["tokens"]) == 1
    }


def test_a_tool_loop_with_a_clock_is_masked_and_cached_and_says_each_thing_once(client):
    request = body("chat", "Question." + " word" * 300, TOOLS, system="-", tokens=200, temperature=0)
    request |= {"parallel_tool_calls": False, "return_token_ids": True}
    request["logit_bias"] = pushed(client, "</think>", "<|tool_call>", " to")
    before = 0
    for minute, name in enumerate(("read", "write", "read")):
        request["messages"][0]["content"] = f"It is 10:0{minute}."
        request["warmline"] = {"tools": {"allow": [name], "mode": "required"}}
        reply = client.post(PATHS["chat"], json=request).raise_for_status().json()
        message, usage = reply["choices"][0]["message"], reply["usage"]
        (call,), seen = message["tool_calls"], text_of(client, reply["prompt_token_ids"])
        arguments = json.loads(call["function"]["arguments"])
        assert call["function"]["name"] == name and not message["content"]
        assert arguments["unit"] == "metres" and arguments["exact"] in (True, False)
        assert usage["prompt_tokens_details"]["cached_tokens"] >= kept(before - 16)
        assert f"10:0{minute}" in seen and seen.count("Question.") == 1
        assert [seen.count(f"Result {number}.") for number in range(minute)] == [1] * minute
        assert "served_plainly" not in str(reply["warmline"])
        before = usage["prompt_tokens"]
        request["messages"] += [
            message,
            {"role": "tool", "tool_call_id": call["id"], "content": f"Result {minute}."},
        ]


@pytest.mark.parametrize("protocol", ["chat", "responses", "messages"])
def test_a_plain_question_is_answered_in_each_protocol(client, protocol):
    reply = send(client, protocol, body(protocol, "Hello", TOOLS, "none", system="Be brief.", tokens=20))
    assert reply.prompt and not reply.calls and reply.report["changes"] == []


def test_a_turn_that_only_vllm_can_render_keeps_its_conversation_and_one_lease(client):
    request = body("chat", "Task." + " word" * 300, TOOLS, "required", tokens=200, temperature=0)
    request |= {"return_prompt_text": True, "parallel_tool_calls": False}
    request["logit_bias"] = pushed(client, "</think>", "<|tool_call>", " to")
    names, before = set(), gauge(client, "warmline_leases")
    for _ in range(4):
        reply = client.post(PATHS["chat"], json=request).raise_for_status().json()
        message = reply["choices"][0]["message"]
        assert "served_plainly" in str(reply["warmline"]["changes"])
        names.add(reply["warmline"]["conversation"])
        request["messages"] += [
            message,
            {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "ok"},
        ]
    assert len(names) == 1
    eventually(lambda: gauge(client, "warmline_leases") == before + 1)
