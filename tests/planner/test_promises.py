"""Random conversations and random edits against the planner's promises."""

import re
from dataclasses import replace
from functools import cache
from itertools import count

from hypothesis import given, settings
from hypothesis import strategies as st
from support.agent import FAMILIES, Agent, Server, tool

from warmline.server.turn import Message

families = st.sampled_from(FAMILIES)
texts = st.text(st.sampled_from('ab \n\t.é字😀"\\{}<>'), max_size=12)
EDITS = [
    "none",
    "clock",
    "counter",
    "add rule",
    "drop rule",
    "add tool",
    "drop tool",
    "shuffle",
    "trim",
    "retry",
    "redact",
]
edits = st.lists(st.tuples(st.sampled_from(EDITS), st.booleans(), st.integers(0, 9)), max_size=8)
_tenants = count()


def fresh(family, **fields):
    server = cached_server(family)
    server.seen.clear()
    return Agent(server, tenant=str(next(_tenants)), **fields)


cached_server = cache(Server)


def word(number):
    """Text with no digit, so that it is no value."""
    return "w" + "".join("abcdefghij"[int(digit)] for digit in str(number)) + "q"


def edit(agent, kind, pick, number):
    lines = agent.system.split("\n")
    if kind == "clock":
        lines[0] = f"Time: 10:{number + 10}"
    elif kind == "counter":
        lines[1] = f"Balance: {7000 + number}"
    elif kind == "add rule":
        lines.insert(2 + pick % (len(lines) - 1), f"RULE{word(number)}")
    elif kind == "drop rule" and len(lines) > 2:
        del lines[2 + pick % (len(lines) - 2)]
    elif kind == "add tool":
        agent.tools.insert(pick % (len(agent.tools) + 1), tool(f"TOOL{word(number)}"))
    elif kind == "drop tool" and agent.tools:
        del agent.tools[pick % len(agent.tools)]
    elif kind == "shuffle":
        agent.tools.reverse()
    elif kind == "retry" and len(agent.history) > 2:
        del agent.history[-2:]
    elif kind == "trim":
        starts = [index for index, message in enumerate(agent.history) if message.role == "user"]
        del agent.history[: starts[pick % len(starts)]]
    elif kind == "redact":
        index = pick % len(agent.history) // 2 * 2
        agent.history[index] = replace(agent.history[index], parts=("gone",))
    agent.system = "\n".join(lines)


def talk(agent, script):
    for number, (kind, calls, pick) in enumerate(script):
        edit(agent, kind, pick, number)
        yield agent.turn, (agent.step if calls else agent.answer)(f"TEXT{word(number)}")


@settings(max_examples=60)
@given(families, texts, st.lists(st.tuples(st.booleans(), texts), min_size=1, max_size=5))
def test_an_append_only_conversation_gets_the_templates_own_tokens(family, system, steps):
    agent = fresh(family, system=system)
    for calls, text in steps:
        turn, served = agent.turn, (agent.step if calls else agent.answer)(text)
        assert list(served.plan.tokens) == agent.server.plain(turn) and not served.kinds


@settings(max_examples=200)
@given(families, edits, st.sampled_from(["", "id"]))
def test_the_model_sees_the_newest_values_and_nothing_withdrawn(family, script, conversation):
    agent = fresh(family, system="Time: 09:00\nBalance: 6000\nRULEfirst", conversation=conversation)
    for turn, served in talk(agent, [("none", True, 0), *script]):
        plain = agent.server.planner.encoder.decode(agent.server.plain(turn))
        for value in (r"Time: [\d:]+", r"Balance: \d+"):
            assert re.findall(value, served.text)[-1] == re.search(value, plain)[0]
        assert set(re.findall(r"RULE[a-z]+", served.text)) == set(re.findall(r"RULE[a-z]+", plain))
        assert re.findall(r"TEXT\w+?q", served.text) == re.findall(r"TEXT\w+?q", plain)
        assert set(re.findall(r"TOOL\w+?q", served.text)) >= set(re.findall(r"TOOL\w+?q", plain))
        assert served.mask.tools == turn.tools
        assert served.kinds or served.text == plain


@settings(max_examples=100)
@given(families, edits, st.booleans(), st.sampled_from(EDITS))
def test_a_stranger_with_the_same_history_sees_nothing_of_anothers_head(family, script, same_tenant, last):
    owner = fresh(family, system="Time: 09:00\nBalance: 6000", conversation="owner")
    list(talk(owner, [("none", True, 0), *script]))
    owner.answer()
    stranger = fresh(family, system=owner.system, conversation="stranger" if same_tenant else "owner")
    stranger.tools, stranger.history = list(owner.tools), list(owner.history)
    if same_tenant:  # it knows the words, but not the ids that we issued
        stranger.fields["tenant"] = owner.fields["tenant"]
        stranger.history = [
            replace(message, calls=tuple(replace(call, id="guess") for call in message.calls))
            for message in owner.history
        ]
    edit(stranger, last, 0, 40)
    turn, text = stranger.turn, stranger.server.serve(stranger.turn, Message("assistant")).text
    plain = stranger.server.planner.encoder.decode(stranger.server.plain(turn))
    private = r"Time: [\d:]+|Balance: \d+|RULE[a-z]+|TOOL\w+?q|\"name\": \"[bc]\""
    assert set(re.findall(private, text)) == set(re.findall(private, plain))
    assert same_tenant or text == plain
