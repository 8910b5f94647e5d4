"""How near to its end a hybrid model's history is hit, and that the hit gives a cold run's answer."""

import re
from itertools import count

import pytest
from support.grammars import closed
from support.http import PATHS, body, send

from .conftest import BLOCK, FLAGS, POOL

pytestmark = pytest.mark.slow

OFF = {"chat_template_kwargs": {"enable_thinking": False}}
PATH = " ".join(f"folder {number}" for number in range(30))  # so that a reply has hundreds of tokens
TOOLS = [{"name": "read", "parameters": closed(path={"enum": [PATH]}) | {"required": ["path"]}}]
SKIM = {"name": "skim", "parameters": closed(), "strict": True}
FLOODS = count()


def words(name, number):
    return " ".join(f"{name}{at * at % 97}" for at in range(number))


def calling(client, *args, **more):
    """A request whose reply is one call."""
    (opener,) = client.post("/tokenize", json={"prompt": "<tool_call>"}).json()["tokens"]
    one = {"parallel_tool_calls": False, "logit_bias": {str(opener): 100}, "temperature": 0}
    return body("chat", *args, "required", tokens=900, **OFF | one | more)


def flood(client):
    """Of turns that end in a call, since no others outrank such a turn's lease."""
    for _ in range(POOL * BLOCK // 5000):
        assert send(client, "chat", calling(client, " word" * 5000, [SKIM], system=f"{next(FLOODS)}")).calls


def distance_from_cold(client, tokens):
    """In the log-probabilities of the next token, between a run from the cache and one with none."""
    asked = {"prompt": tokens, "max_tokens": 1, "logprobs": 5, "temperature": 0}
    warm, cold = (
        client.post("/v1/completions", json=asked | salt).raise_for_status().json()
        for salt in ({}, {"cache_salt": f"cold {next(FLOODS)}"})
    )
    cached = [one["usage"]["prompt_tokens_details"]["cached_tokens"] for one in (warm, cold)]
    assert cached[0] > len(tokens) - 80 and not cached[1]
    odds = (sorted(one["choices"][0]["logprobs"]["top_logprobs"][0].values())[-4:] for one in (warm, cold))
    return max(abs(one - other) for one, other in zip(*odds, strict=True))


def test_the_self_test_has_compared_warm_runs_with_cold_ones(client):
    assert (
        re.search("Self-test passed.* answers, tiers", log := client.log.read_text()) and "without" not in log
    )


@pytest.mark.parametrize("has_clock", [False, True])
@pytest.mark.parametrize("is_flooded", [False, True])
def test_a_turn_of_a_tool_loop_recomputes_little_of_its_history(client, has_clock, is_flooded):
    name = f"{has_clock}{is_flooded}"
    request = calling(client, words(name, 200), TOOLS, system="-", return_token_ids=True)
    earlier = []
    for minute in range(4):
        request["messages"][0]["content"] = f"You are {name}.\nIt is 10:0{minute * has_clock}."
        reply = client.post(PATHS["chat"], json=request).raise_for_status().json()
        prompt, (choice,) = reply["prompt_token_ids"], reply["choices"]
        pairs = enumerate(zip(earlier, prompt, strict=False))
        shared = next((at for at, (old, new) in pairs if old != new), len(earlier))
        assert shared > 0.6 * len(earlier) if has_clock and minute else shared == len(earlier)
        assert shared - reply["usage"]["prompt_tokens_details"]["cached_tokens"] <= 128
        assert bool(reply["warmline"]["cached_in"]["ram"]) == is_flooded or not minute
        earlier, (call,) = prompt + choice["token_ids"][:-1], choice["message"]["tool_calls"]
        assert len(choice["token_ids"]) > 128
        result = {"role": "tool", "tool_call_id": call["id"], "content": words(minute, 40)}
        request["messages"] += [choice["message"], result]
        if is_flooded:
            flood(client)
    assert distance_from_cold(client, earlier) < 0.15


@pytest.mark.parametrize("is_marked", [False, True])
@pytest.mark.parametrize("is_flooded", [False, True])
def test_a_new_conversation_finds_the_shared_head(client, is_marked, is_flooded):
    """A breakpoint outranks the flood, and stays on the GPU."""
    text = {"type": "text", "text": words(f"head{is_marked:d}{is_flooded:d}", 200)}
    system = [text | ({"cache_control": {"type": "ephemeral"}} if is_marked else {})]
    for number, task in enumerate(("One", "Two", "Three")):
        reply = send(
            client, "messages", body("messages", task + " word" * 900, TOOLS, system=system, tokens=1)
        )
        head = reply.prompt - 900
        assert head % BLOCK > 140 and (not number or 0 <= head - reply.cached <= 128)
        assert is_marked or not number or bool(reply.report["cached_in"]["ram"]) == is_flooded
        if is_flooded:
            flood(client)


def test_the_state_before_reasoning_that_is_dropped_is_kept(client):
    request = body("chat", words("think", 250), TOOLS, tokens=1, warmline={"prefix": "exact"})
    session = {"headers": {"x-session-id": "thinking"}}
    asked = send(client, "chat", request, **session).prompt
    for number in range(3):
        call = {"id": f"c{number}", "type": "function", "function": {"name": "read", "arguments": "{}"}}
        request["messages"] += [
            {"role": "assistant", "reasoning": words("why", 100), "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": words("result", 100)},
        ]
        send(client, "chat", request, **session)
    flood(client)
    request["messages"] += [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "More"}]
    assert 0 <= asked - send(client, "chat", request, **session).cached <= 32 < asked % BLOCK


UNCOPIED = """
import sys
from warmline.scheduler.policy import Policy

def losing_copies(self, *args, made=Policy.__init__):
    made(self, *args)
    manager = sys._getframe(1).f_locals["self"].kv_cache_manager
    take, recurrent = manager.take_kv_cache_block_copies, manager.coordinator.single_type_managers[0]

    def without_states():
        states = {target.block_id for _, target in recurrent._pending_cow_copies}
        copies, held = take()
        return [type(one)(0, one.dst_block_id) if one.dst_block_id in states else one for one in copies], held

    assert type(recurrent).__name__ == "MambaManager"
    manager.take_kv_cache_block_copies = without_states

Policy.__init__ = losing_copies
"""


def test_a_server_whose_states_are_corrupted_turns_off_the_cause_and_says_so(start, model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(UNCOPIED)
    with start(model, *FLAGS, "--prefix=exact", under=["env", f"PYTHONPATH={tmp_path}"]) as client:
        cached = [send(client, "chat", body("chat", " word" * 900, tokens=1)).cached for _ in range(2)]
        said = (
            "Serving without hits within a block, since the self-test found that with a prompt from the cache"
        )
        assert said in client.log.read_text() and cached == [0, BLOCK]
