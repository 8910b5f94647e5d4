"""Steering on the real engine. A reply can't end before `min_tokens`, and the run after a steer soon does."""

from secrets import token_hex

import pytest
from support.grammars import closed
from support.http import PATHS, PROTOCOLS, kept, steered, written
from support.reducing import source
from support.sdks import Step, request

pytestmark = pytest.mark.slow

TOOLS = [{"name": "run", "parameters": closed()}]
MESSAGE = "Stop, and answer in French instead."


def long_reply(tokenizer, protocol, tools=(), **more):
    fields = {"min_tokens": 2000, "logit_bias": {str(tokenizer.eos_token_id): 9}, "seed": 1}
    return request(protocol, source(token_hex(4), 1000), [], tools, tokens=2000, **fields, **more)


def prompt_of(client, tokenizer, made, **options):
    reply = client.post(
        PATHS["chat"], json=made | {"return_token_ids": True, "model": "tiny"}, **options
    ).json()
    return tokenizer.decode(reply["prompt_token_ids"])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_only_the_message_is_prefilled_and_the_next_turn_hits(client, sdks, tokenizer, protocol, stream):
    made, key = long_reply(tokenizer, protocol, TOOLS * stream), token_hex(4)
    sdks = sdks.under(key)
    reply = steered(client, key, MESSAGE, lambda: sdks.send(protocol, made, stream))
    first, second = reply.report["iterations"]
    known = first["prompt"] + first["output"]
    assert "steered" in reply.kinds and second["prompt"] - known < 25 and known - second["cached"] <= 32

    field = "input" if protocol == "responses" else "messages"
    said = [{"role": "assistant", "content": reply.text}, {"role": "user", "content": "Go on."}]
    short = request(protocol, "", [], TOOLS * stream) | {field: made[field] + said}
    after = sdks.send(protocol, short)
    assert after.report["miss"] is None and after.prefilled < 32 + 15
    assert protocol != "chat" or MESSAGE in prompt_of(client, tokenizer, short, headers={"x-session-id": key})


def test_a_stream_is_steered_by_its_replys_id_and_by_its_own_tenant_alone(client, tokenizer):
    with client.stream("POST", PATHS["chat"], json=long_reply(tokenizer, "chat", stream=True)) as response:
        chunks = written(response)
        route = f"/v1/warmline/conversations/{next(chunks)['id']}/steer"
        for _ in range(50):
            next(chunks)
        other = client.post(route, json={"message": MESSAGE}, headers={"authorization": "Bearer two"})
        assert other.status_code == 404 and client.post(route, json={"message": " "}).status_code == 400
        assert client.post(route, json={"message": "x" * 100_001}).status_code == 413
        assert client.post(route, json={"message": MESSAGE}).is_success
        rest = list(chunks)
    first, second = rest[-1]["warmline"]["iterations"]
    assert [chunk["choices"][0]["finish_reason"] for chunk in rest] == [None] * (len(rest) - 1) + ["stop"]
    assert first["output"] >= 50 and second["cached"] >= first["prompt"] + first["output"] - 32
    late = client.post(
        f"/v1/warmline/conversations/{rest[-1]['warmline']['conversation']}/steer", json={"message": "x"}
    )
    assert late.status_code == 409


def test_a_call_is_never_cut_and_the_message_follows_its_result(client, sdks, tokenizer):
    ones = {"type": "array", "items": {"const": 1}, "minItems": 60, "maxItems": 60}
    tools = [{"name": "run", "parameters": closed(ones=ones) | {"required": ["ones"]}}]
    goal, key = source(token_hex(4), 500), token_hex(4)
    made = request("chat", goal, [], tools, "required", 9000, prompt_cache_key=key, parallel_tool_calls=False)
    reply = steered(client, key, MESSAGE, lambda: sdks.send("chat", made, stream=True))
    assert reply.calls[0][2] == {"ones": [1] * 60} and "steer_deferred" in reply.kinds

    made = request("chat", goal, [Step(*reply.calls[0], "The result.")], tools, prompt_cache_key=key)
    after, text = sdks.send("chat", made), prompt_of(client, tokenizer, made)
    assert text.index("The result.") < text.index(MESSAGE) and after.prompt - after.prefilled > kept(
        reply.prompt
    )
