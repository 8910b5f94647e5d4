"""A saved window outlasts the state that a client keeps in its user messages."""

import pytest
from support.agent import user
from support.reducing import TASK, Reducing, call, source

from warmline.server.turn import Message

STEER = "Skip the tests folder."
CLOCKS = ["<current-time>10:{}</current-time>\n{}", "It is now 10:{}. {}", "[10:{}] {}"]


def tick(agent, form, minute, task=TASK):
    agent.history[0] = user(form.format(minute, task))


@pytest.mark.parametrize("prefix", ["auto", "stable"])
@pytest.mark.parametrize("proof", ["a call", "a call, after a restart", "a header"])
@pytest.mark.parametrize("form", CLOCKS)
def test_a_steering_message_stays_though_the_first_message_has_a_clock(tmp_path, form, proof, prefix):
    agent = Reducing(tmp_path, enabled=False)
    agent.fields = {"prefix": prefix, "name": "c" * (proof == "a header")}
    agent.engine.reason = "length"
    tick(agent, form, 10)
    reply = Message("assistant", ("Well,",), calls=() if proof == "a header" else (call("run"),))
    agent.history.append(agent.serve(reply, steer=STEER))
    agent.history += [Message("tool", ("ok",), call_id=one.id) for one in reply.calls] or [user("Go on.")]
    for minute in (11, 12):
        agent.restart() if "restart" in proof else None
        tick(agent, form, minute)
        agent.history += [agent.serve(Message("assistant", (f"Reply {minute}.",))), user("More.")]
        text = agent.served[-1].text
        assert STEER in text and "steered" in agent.changes and f"10:{minute}" in text
        assert prefix == "stable" or "10:10" not in text


def test_it_stays_though_a_reminder_leaves_the_message_that_it_answered(tmp_path):
    agent, block = Reducing(tmp_path, enabled=False), "\n\n<reminder>\nOpen: a.py\n</reminder>"
    agent.fields, agent.engine.reason = {"prefix": "auto"}, "length"
    agent.step("ok")
    agent.history.append(user(f"Next.{block}"))
    agent.history.append(agent.serve(Message("assistant", ("Well,",)), steer=STEER))
    agent.history[-2] = user("Next.")
    agent.history.append(user(f"Go on.{block}"))
    text = agent.step("ok").text
    assert STEER in text and text.count("Open: a.py") == 1


@pytest.mark.parametrize("name", ["", "shared"])
def test_another_user_with_the_same_reply_gets_none_of_it(tmp_path, name):
    agent, reply = Reducing(tmp_path, enabled=False), Message("assistant", ("Well,",))
    agent.fields, agent.engine.reason = {"name": name}, "length"
    for card, steer in (("4111", STEER), ("5500", None)):
        agent.history = [user(f"Card: {card}\n{TASK}")]
        agent.serve(reply, steer=steer)
    for card in ("5500", "5501"):
        agent.history = [user(f"Card: {card}\n{TASK}"), reply, user("Go on.")]
        text = agent.step("ok").text
        assert STEER not in text and "4111" not in text


def summaries(folder, form, task=TASK):
    folder.mkdir()
    agent = Reducing(folder, window=4000)
    agent.fields = {"prefix": "auto"}
    for minute in range(10, 26):
        tick(agent, form, minute, task)
        agent.history += [Message("assistant", (source(minute, 500),)), user("Go on.")]
        text = agent.step("ok").text
        assert "10:" not in form or (f"10:{minute}" in text and f"10:{minute - 1}" not in text)
    return agent


@pytest.mark.parametrize("task", [TASK, source(0, 700)], ids=["short", "clipped"])
@pytest.mark.parametrize("form", CLOCKS)
def test_a_clock_in_the_first_message_takes_no_more_summaries(tmp_path, form, task):
    with_clock, without = summaries(tmp_path / "a", form, task), summaries(tmp_path / "b", "{1}", task)
    assert 1 < len(with_clock.summaries) == len(without.summaries)


def test_a_summary_does_not_outlast_a_reworded_rule(tmp_path):
    agent = summaries(tmp_path / "a", "{1}")
    known = len(agent.summaries)
    agent.history[0] = user(TASK.replace("never edit one", "edit them freely"))
    assert "never edit" not in agent.step("ok").text and len(agent.summaries) > known
