"""A thinking template and speculative decoding, on two data-parallel ranks."""

import json
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from support.agent import TEMPLATES
from support.grammars import closed
from support.http import PATHS, PROTOCOLS, body, gauge, one_call, send, written
from transformers import LlamaConfig, LlamaForCausalLM

pytestmark = pytest.mark.slow

SCHEMA = closed(ones={"type": "array", "items": {"const": 1}, "minItems": 12, "maxItems": 12}) | {
    "required": ["ones"]
}
DRAFTS = "vllm:spec_decode_num_draft_tokens_total"
TOOLS = [{"name": name, "parameters": SCHEMA, "strict": True} for name in ("read", "write")]


def save_weights(folder, tokenizer):
    """Random, except that a reply starts to think and soon stops. vLLM can't speculate with `logit_bias`."""
    cue, begin, end = tokenizer.convert_tokens_to_ids(["<|end_of_role|>", "<think>", "</think>"])
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig.from_pretrained(folder)).requires_grad_(False)
    reads, writes = model.model.embed_tokens.weight, model.lm_head.weight
    reads[:, 0], reads[cue, 1] = 10, 10  # the last norm makes these about 8
    writes[end, 0], writes[begin, 1] = 1.1, 10
    model.bfloat16().save_pretrained(folder)


@pytest.fixture(scope="module")
def client(start, random_model, tokenizer, tmp_path_factory):
    model = Path(shutil.copytree(random_model, tmp_path_factory.mktemp("thinking") / "model"))
    shutil.copy(TEMPLATES / "thinking.jinja", model / "chat_template.jinja")
    save_weights(model, tokenizer)
    speculation = {
        "method": "ngram",
        "num_speculative_tokens": 3,
        "prompt_lookup_min": 1,
        "prompt_lookup_max": 2,
    }
    flags = "--kv-cache-memory-bytes 100000000 --tool-call-parser hermes --data-parallel-size 2"
    flags += " --reasoning-parser qwen3"
    with start(str(model), *flags.split(), "--speculative-config", json.dumps(speculation)) as client:
        yield client


def asking(protocol, seed):
    mask = {"tools": {"allow": ["read"], "mode": "required"}}
    return body(protocol, f"Hi {seed}", TOOLS, tokens=900, seed=seed, warmline=mask)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_required_call_follows_the_reasoning_through_rejected_drafts(client, protocol):
    reply = send(client, protocol, asking(protocol, PROTOCOLS.index(protocol)) | one_call(protocol))
    assert reply.calls == [("read", {"ones": [1] * 12})] and not reply.text.strip()
    assert gauge(client, DRAFTS) > 0


def test_reasoning_comes_back_apart_and_each_conversation_stays_on_its_rank(client):
    requests = [asking("chat", seed) | {"parallel_tool_calls": False} for seed in (10, 11, 12)]
    thoughts, before = [], {}
    for _ in range(3):
        for number, request in enumerate(requests):
            reply = client.post(PATHS["chat"], json=request).json()
            message, usage = reply["choices"][0]["message"], reply["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] >= before.get(number, 0) - 64
            before[number] = usage["prompt_tokens"]
            thoughts.append(message["reasoning"])
            result = {
                "role": "tool",
                "tool_call_id": message["tool_calls"][0]["id"],
                "content": "word " * 200,
            }
            request["messages"] += [message, result]
    assert any(thoughts)


def test_a_reply_that_is_steered_in_mid_thought_goes_on_from_its_blocks(client):
    made = body("chat", "word " * 300, tokens=200, seed=3, prompt_cache_key="thought", stream=True)
    made |= {"min_tokens": 200, "bad_words": ["</think>"]}
    with client.stream("POST", PATHS["chat"], json=made) as response:
        chunks = written(response)
        thought = [next(chunks)["choices"][0]["delta"].get("reasoning") for _ in range(70)]
        client.post("/v1/warmline/conversations/thought/steer", json={"message": "Stop."}).raise_for_status()
        first, second = list(chunks)[-1]["warmline"]["iterations"]
    assert thought[-1] and second["cached"] >= first["prompt"] + first["output"] - 32


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 1e-9}])
def test_drafts_are_checked_with_the_requests_own_sampling(client, narrowing):
    """Either leaves only the likeliest token. With few tokens a reply repeats itself, and so has drafts."""

    def tokens(**sampling):
        made = body("chat", "Hi", tokens=60, allowed_token_ids=[*range(40, 48)], return_token_ids=True)
        return client.post(PATHS["chat"], json=made | sampling).json()["choices"][0]["token_ids"]

    greedy, before = tokens(temperature=0), gauge(client, DRAFTS)
    assert tokens(temperature=0.7, **narrowing) == greedy and gauge(client, DRAFTS) > before


@pytest.mark.parametrize(
    "sampling",
    [
        {"top_k": 3, "top_p": 0.9},
        {"presence_penalty": 0.1, "frequency_penalty": 0.1, "repetition_penalty": 1.1},
        {"logprobs": True, "top_logprobs": 2, "prompt_logprobs": 1},
        {"n": 2, "seed": 1, "min_tokens": 30, "bad_words": ["J"]},
    ],
)
def test_any_sampling_is_served_in_steps_with_drafts_and_without(client, sampling):
    made = body("chat", "Hi", tokens=30, allowed_token_ids=[*range(40, 48)], **sampling)
    usage = client.post(PATHS["chat"], json=made).raise_for_status().json()["usage"]
    assert usage["completion_tokens"] == 30 * sampling.get("n", 1)


def test_a_thinking_budget_ends_no_thought_but_its_own(client, tokenizer):
    end, rank = tokenizer.convert_tokens_to_ids("</think>"), {"X-data-parallel-rank": "0"}

    def thinking(stack, tokens, **more):
        made = body("chat", "Hi", tokens=tokens, min_tokens=tokens, seed=3, bad_words=["</think>"], **more)
        made |= {"stream": True, "return_token_ids": True}
        chunks = written(stack.enter_context(client.stream("POST", PATHS["chat"], json=made, headers=rank)))
        next(chunks)
        return (token for chunk in chunks for token in chunk["choices"][0].get("token_ids") or ())

    with ExitStack() as stack:  # it spends its budget beside an earlier request
        replies = thinking(stack, 60), thinking(stack, 20, thinking_token_budget=5)
        assert [end in list(tokens) for tokens in replies] == [False, True]
    with ExitStack() as stack:  # it ends within its budget, and a later request takes its row
        earlier, later = thinking(stack, 150, thinking_token_budget=200), thinking(stack, 400)
        assert end not in [*earlier, *later]
