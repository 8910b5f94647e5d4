"""Recitation, variation, and the figures that describe a window."""

from itertools import pairwise

import pytest
from support.agent import tool, user
from support.reducing import TASK, Reducing, call, source

from warmline.server.config import ContextSettings
from warmline.server.context.budget import budget_for
from warmline.server.context.health import assess
from warmline.server.context.sizes import Sizes
from warmline.server.context.store import REFERENCE
from warmline.server.turn import Edits, Message

LISTS = [
    {"todos": [{"content": "Read it", "status": "completed"}, {"content": "Fix it", "status": "pending"}]},
    {"plan": [{"step": "Read it", "status": "Done"}, {"step": "Fix it", "status": "in_progress"}]},
    {"path": "todo.md", "text": "# Plan\r\n- [X] Read it\r\n  * [ ] Fix it\r\n"},
]


def recitations(agent):
    return [message.text for message in agent.window.messages if message.change == "goal_recited"]


@pytest.mark.parametrize("family", ["granite4", "strict"])
@pytest.mark.parametrize("arguments", LISTS)
def test_the_goal_and_the_latest_open_items_are_recited_with_no_miss(tmp_path, family, arguments):
    agent = Reducing(tmp_path, family, recite_every=3)
    agent.history = [Message("user", ("<system-reminder>Be nice.</system-reminder>", TASK))]
    agent.step("ok", "run", todos=[{"content": "An old item", "status": "pending"}])
    agent.step("ok", "run", **arguments)
    agent.read(range(5), 20)
    expected = f"Keep working on the user's request:\n{TASK}\nStill open on your to-do list:\n- Fix it"
    assert recitations(agent) == [expected] * 2 and agent.served[-1].text.count("- Fix it") == 2
    assert not any(one.miss for one in agent.served[1:])


def test_a_new_request_is_the_goal_and_a_short_one_leans_on_the_one_before(tmp_path):
    agent, later = Reducing(tmp_path, recite_every=1), "Now write the release notes for version two instead."
    for words in ("Yes.", later):
        agent.history.append(user(words))
        agent.read([0], 20)
    assert recitations(agent)[0].endswith(f"{TASK}\nYes.") and recitations(agent)[-1].endswith(f":\n{later}")


def test_repeated_actions_get_varying_wrappers_that_are_never_stored(tmp_path):
    agent = Reducing(tmp_path, vary=True, window=10_000)
    agent.read(range(12), 300)
    openings = [message.parts[0] for message in agent.window.messages if message.role == "tool"]
    assert openings[:2] == [source(0, 300), source(1, 300)] and len(set(openings[2:])) <= 4
    assert all(one != other for one, other in pairwise(openings)) and not any(
        s.miss for s in agent.served[1:]
    )
    stored = [agent.store.get("", one) for one in REFERENCE.findall(agent.read([12], 3000).text)]
    assert stored[:5] == [source(number, 300) for number in range(5)]


def test_reduction_is_off_unless_asked_and_a_request_overrules_the_config_key_by_key():
    def budget(asked, configured):
        made = [None if one is None else ContextSettings(**one) for one in (asked, configured)]
        return budget_for(*made, Edits(), 50_000)

    assert not budget(None, None).reduces and not budget({"enabled": False}, {}).reduces
    assert not budget(None, {"enabled": False}).reduces and budget({}, {"enabled": False}).reduces
    both = budget({"window": 10_000}, {"window": 20_000, "compact_at": 0.5})
    assert (both.window, both.compact_at, both.summarise_at) == (10_000, 5000, 9200)
    assert budget({"window": 10**9}, None).window == 50_000


SIZES = Sizes(lambda text: len(text.split()))


def history(*said):
    steps = [(Message("assistant", calls=(call("a"),)), Message("tool", (text,))) for text in said]
    return [Message("system", ("word " * 94,)), user("Go."), *(message for step in steps for message in step)]


def test_the_parts_add_up_to_the_window_and_a_large_head_is_warned_of():
    messages = history("word " * 294)
    health = assess(messages, [tool("a")], 500, 2000, SIZES)
    parts = health.composition
    assert (parts.instructions, parts.task_material, parts.free, health.usage) == (100, 300, 1500, 0.25)
    assert sum(vars(parts).values()) == 2000 and not health.warnings
    crowded = assess(messages, [tool(f"t{n}") for n in range(21)], 900, 990, SIZES)
    assert crowded.warnings.keys() == {"tools_share", "tools_count", "instructions_share"}


@pytest.mark.parametrize(
    ("said", "stale"), [("Done.", 2), ("It is in parse_header.", 1), ("看用户表", 1), ("common", 2)]
)
def test_staleness_is_what_the_last_five_decisions_did_not_quote(said, stale):
    old = ["parse_header common " + "word " * 992, "用户表 common " + "word " * 992, "common", "common also"]
    messages = [*history(*old, *["word " * 994] * 4), Message("assistant", (said,))]
    assert assess(messages, [tool("a")], 10_000, 20_000, SIZES).staleness == pytest.approx(
        stale / 10, abs=0.02
    )
