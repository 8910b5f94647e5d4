"""With `auto`, a prompt is rewritten only in the ways that have been measured."""

from dataclasses import replace

import pytest
from support.agent import Agent, Server, tool, user
from support.shapes import RULES

from warmline.benchmarks.bfcl import read_questions
from warmline.benchmarks.cases import make_cases
from warmline.benchmarks.workloads import Step, disturbed, replayed
from warmline.server.api.chat import Chat
from warmline.server.planner.rewrites import ALL, Rewrite, Rewrites
from warmline.server.turn import Message


def agent_with(*on, system="It is 10:00.", **fields):
    return Agent(Server(measured=Rewrites(frozenset(on))), f"{RULES}\n{system}", prefix="auto", **fields)


def saying(old, new):
    return lambda agent: setattr(agent, "system", agent.system.replace(old, new))


TICK, PROVEN = saying("10:00", "10:01"), {"name": "c"}
# An event, the agent that it befalls, and the rewrites that it takes.
EVENTS = {
    "a clock in a chat": (TICK, {"tools": ""} | PROVEN, {"chat_note"}),
    "a clock in a chat with no proof": (TICK, {"tools": ""}, {"chat_floating"}),
    "a clock in a loop": (TICK, PROVEN, {"loop_note"}),
    "a clock in a loop with no proof": (TICK, {}, {"loop_floating"}),
    "a reworded rule": (saying("apple module tidy", "apple module small"), PROVEN, {"loop_note", "rules"}),
    "a new tool": (lambda agent: agent.tools.append(tool("d")), PROVEN, {"tool_appended"}),
    "a tool less": (lambda agent: agent.tools.pop(), PROVEN, {"tool_masked"}),
    "a clock in the task": (
        lambda agent: agent.history.__setitem__(0, user("Fix it.\nTime: 10:01")),
        {"task": "Fix it.\nTime: 10:00", "tools": ""},
        {"chat_floating", "user_text"},
    ),
}


def after(event, on):
    happen, fields, _ = EVENTS[event]
    agent = agent_with(*on, **fields)
    agent.answer()
    happen(agent)
    plain = agent.server.plain(agent.turn)
    return agent.answer(), plain


@pytest.mark.parametrize("event", EVENTS)
def test_a_change_is_a_plain_miss_that_names_the_rewrites_which_would_have_saved_it(event):
    needed = EVENTS[event][2]
    served, plain = after(event, ())
    assert list(served.plan.tokens) == plain and set(served.miss.saved_by) == needed
    served, _ = after(event, needed)
    assert served.kinds & {"value_appended", "text_floated", "tool_appended", "tool_kept_and_masked"}
    for off in needed:
        others = ALL.on - {off, off.replace("note", "floating")}
        served, plain = after(event, others)
        assert list(served.plan.tokens) == plain


def test_a_miss_that_no_rewrite_would_have_saved_names_none():
    agent = agent_with(system="Never push.")
    agent.step()
    agent.system = RULES
    assert agent.step().miss.saved_by == ()


def test_a_head_that_would_have_been_moved_says_so():
    server = Server()
    for project in ("alpha", "beta"):
        agent = Agent(server, f"{RULES}\n\nFolder: /srv/{project}", task=project, prefix="auto")
        agent.tools = [tool("a", RULES * 12)]
        served = agent.step()
    assert not served.kinds and served.miss.saved_by == (Rewrite.HEAD_MOVED,)


@pytest.mark.parametrize("tools", ["", "abc"])
def test_a_verdict_costs_a_running_conversation_nothing(tools):
    agent = agent_with(tools=tools, name="c")
    for _ in range(2):
        before = agent.answer()
        TICK(agent)
    agent.server.tenants[""].measured = ALL
    teacher = Agent(agent.server, agent.system, tools, "Another task.", prefix="auto")
    for minute in (2, 3):  # from now on this agent's clock floats
        teacher.system = f"{RULES}\nIt is 10:0{minute}."
        served = teacher.answer()
    assert "text_floated" in served.kinds and agent.answer().text.startswith(before.text)


def test_what_is_declared_volatile_floats_with_no_verdict():
    agent = agent_with(volatile=("It is .*",))
    agent.step()
    TICK(agent)
    served = agent.step()
    assert served.kinds == {"text_floated"} and served.miss is None and "10:00" not in served.text


def test_in_a_measured_chat_floating_text_stands_before_even_a_long_question():
    agent = agent_with("chat_floating", tools="")
    agent.answer(RULES * 2)
    TICK(agent)
    assert agent.answer().text.partition("10:01")[2].count(RULES) == 2


@pytest.mark.slow
def test_with_only_a_chats_floating_on_bfcl_and_tau_bench_get_the_plain_prompt(data):
    """That is the default model's verdict. BFCL's questions have events, and tau-bench's runs get them."""
    questions = read_questions(data / "bfcl" / "BFCL_v4_multiple.json")
    talks = [[Step(case.first), Step(case.second)] for case in make_cases(questions)]
    runs = [steps[:6] for steps in replayed(data / "tau-bench-airline")[:20]]
    server = Server(measured=Rewrites(frozenset([Rewrite.CHAT_FLOATING])))
    for number, steps in enumerate([*talks, *disturbed(runs, "clock")]):
        for step in steps:
            turn = replace(Chat(step.body, {"x-session-id": str(number)}).turn, prefix="auto")
            server.seen.clear()
            assert list(server.serve(turn, Message("assistant")).plan.tokens) == server.plain(turn)
