"""A stored window holds text that is not in the request, so only its own conversation may find it."""

import pytest
from support.agent import user
from support.reducing import Reducing, call

from warmline.server.turn import Call, Message

STEER = "My PIN is 2468."
SHAPED = Call(f"call_{'0' * 24}", "run", {})  # a client's own, which every one of its users sends


def steered(folder, history, proof=None, **fields):
    """With a `proof`, the history's call is the server's own."""
    agent = Reducing(folder, enabled=False)
    agent.system, agent.engine.reason = "Born: 1987-03-02", "length"
    agent.fields = {"user": fields.get("user", "")}
    if proof:
        agent.serve(history[0] if proof == "call" else Message("assistant"), reply_id="resp_1")
    agent.fields = fields
    agent.history += history
    agent.history += [agent.serve(Message("assistant", ("Well,",)), steer=STEER), user("Go on.")]
    return agent


def is_found(agent):
    return STEER in "".join(message.text for message in agent.open().messages)


def exchange(one):
    return [Message("assistant", calls=(one,)), Message("tool", ("ok",), call_id=one.id)]


@pytest.mark.parametrize("history", [[], exchange(SHAPED)])
@pytest.mark.parametrize("fields", [{}, {"name": "k", "cache_key": "k"}, {"cited": ("resp_made_up",)}])
def test_without_proof_other_instructions_find_nothing(tmp_path, history, fields):
    agent = steered(tmp_path, history, **fields)
    assert is_found(agent)
    agent.system = "Born: 1990-11-30"
    assert not is_found(agent)


@pytest.mark.parametrize("proof", ["header", "call", "reply"])
def test_a_proof_holds_after_a_restart_and_for_its_own_user_alone(tmp_path, proof):
    one = call("run")
    fields = {"header": {"name": "c"}, "reply": {"cited": ("resp_1",)}}.get(proof, {})
    agent = steered(tmp_path, exchange(one), proof, user="ann", **fields)
    agent.system = "Born: 1990-11-30"
    agent.restart()
    assert is_found(agent)
    agent.fields["user"] = "bob"
    assert not is_found(agent)
