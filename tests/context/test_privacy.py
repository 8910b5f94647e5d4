"""A stored window holds text that is not in the request, so only its own conversation may find it."""

import pytest
from support.agent import user
from support.reducing import Reducing, call

from warmline.server.turn import Call, Message

STEER = "My PIN is 2468."
SHAPED = Call(f"call_{'0' * 24}", "run", {})  # a client's own, which every one of its users sends


def steered(folder, history, issued=(), **fields):
    agent, reply = Reducing(folder, enabled=False), Message("assistant", ("Well,",))
    agent.system, agent.fields, agent.issued = "Born: 1987-03-02", fields, set(issued)
    agent.history += history
    agent.open().step(reply)
    agent.window.steer([STEER], "user", deferred=True)
    agent.window.close(reply)
    agent.history += [reply, user("Go on.")]
    return agent


def is_found(agent):
    return STEER in "".join(message.text for message in agent.open().messages)


def exchange(one):
    return [Message("assistant", calls=(one,)), Message("tool", ("ok",), call_id=one.id)]


@pytest.mark.parametrize("history", [[], exchange(SHAPED)])
@pytest.mark.parametrize(
    "fields", [{}, {"conversation": "k", "cache_key": "k"}, {"cited": ("resp_made_up",)}]
)
def test_without_proof_other_instructions_find_nothing(tmp_path, history, fields):
    agent = steered(tmp_path, history, **fields)
    assert is_found(agent)
    agent.system = "Born: 1990-11-30"
    assert not is_found(agent)


@pytest.mark.parametrize("proof", ["header", "call", "reply"])
def test_a_proof_holds_after_a_restart_and_for_its_own_user_alone(tmp_path, proof):
    one = call("run")
    fields = {"header": {"conversation": "c"}, "reply": {"cited": ("resp_1",)}}.get(proof, {})
    issued = {"call": [one.proof], "reply": ["resp_1"]}.get(proof, [])
    agent = steered(tmp_path, exchange(one), issued, user="ann", **fields)
    agent.system, agent.issued = "Born: 1990-11-30", set()
    assert is_found(agent)
    agent.fields["user"] = "bob"
    assert not is_found(agent)
