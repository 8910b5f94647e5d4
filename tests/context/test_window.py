"""What is cut, when, and at what cost."""

import gc
import random
from dataclasses import replace
from statistics import median

import pytest
from support.agent import FAMILIES, tool, user
from support.reducing import ERROR, TASK, Reducing, call, source

from warmline.server.context.store import REFERENCE
from warmline.server.context.summary import SECTIONS
from warmline.server.planner.notes import tools_note
from warmline.server.turn import Breakpoint, Clearing, Edits, Message, RequestError, TooLong


def offloaded(agent):
    return [message for message in agent.window.messages if message.change == "result_offloaded"]


def assert_paired(messages):
    waiting = []
    for message in messages:
        if message.role == "tool":
            assert message.call_id == waiting.pop(0)
        else:
            assert not waiting
            waiting = [one.id for one in message.calls]


@pytest.mark.parametrize(("window", "tool_tokens"), [(25_000, 0), (40_000, 18_000)])
def test_thirty_files_stay_in_the_window_and_are_prefilled_about_once(tmp_path, window, tool_tokens):
    agent = Reducing(tmp_path, window=window)
    agent.tools += [tool(f"t{n}", source(n, 780)) for n in range(tool_tokens // 900)]
    agent.step(ERROR, path="src/missing.py")
    last = agent.read(range(30), 6000)
    assert agent.peak <= window and agent.prefilled <= 1.5 * 30 * 6000
    assert TASK in last.text and ERROR in last.text and source(29, 6000) in last.text
    assert "src/f0.py:602: # end of 0" in agent.look("store_grep", pattern="end of 0$")


def test_cuts_are_rare_and_deep_and_no_other_turn_misses(tmp_path):
    agent = Reducing(tmp_path, window=20_000)
    agent.read(range(50), 600)
    misses = [one.miss for one in agent.served[1:] if one.miss]
    assert [miss.cause for miss in misses] == ["reduced"] * 3 and not agent.summaries
    assert 13_300 < agent.peak <= 14_000 and agent.prefilled <= 1.7 * 50 * 650


def test_what_can_be_fetched_again_goes_first_and_errors_and_recent_results_stay(tmp_path):
    agent = Reducing(tmp_path, window=20_000)
    agent.step(source("once", 500), "run", command="deploy")
    agent.step(f"Exit code: 1\n{source('failure', 500)}", "run")
    last = agent.read(range(13), 1000)
    assert all(source(name, 500) in last.text for name in ("once", "failure"))
    assert source(12, 1000) in last.text and source(0, 1000) not in last.text
    stub = offloaded(agent)[0].text
    assert (
        stub.startswith("# file 0")
        and f"src/f0.py is hidden (102 lines, {len(source(0, 1000))} bytes" in stub
    )
    assert agent.store.get("", REFERENCE.search(stub)[0]) == source(0, 1000)


def test_a_cold_cache_is_a_reason_to_cut_early(tmp_path):
    agent = Reducing(tmp_path, window=10_000)
    agent.read(range(5), 1000)
    assert not offloaded(agent)
    agent.system = "Be thorough."
    agent.step("ok")
    assert offloaded(agent)


@pytest.mark.parametrize(("tokens", "settings"), [(900, {"result_tokens": 500}), (300_000, {"window": 4000})])
def test_an_oversized_result_is_offloaded_on_arrival_at_no_cost_in_cache(tmp_path, tokens, settings):
    agent = Reducing(tmp_path, **settings)
    last = agent.read([7], tokens)
    assert "# file 7" in last.text and "# end of 7" in last.text and len(last.tokens) < 1000
    assert last.miss is None


def test_parallel_results_that_overflow_together_are_made_to_fit(tmp_path):
    agent, calls = Reducing(tmp_path, window=4000), [call("read_file", path=str(n)) for n in range(6)]
    results = [Message("tool", (source(n, 1000),), call_id=one.id) for n, one in enumerate(calls)]
    agent.history += [Message("assistant", calls=tuple(calls)), *results]
    assert len(agent.step("ok").tokens) <= 4000 and 3 <= len(offloaded(agent)) < 6


def test_what_no_cut_can_fit_is_refused_with_the_window(tmp_path):
    agent = Reducing(tmp_path, window=2000)
    agent.history = [user(source(0, 3000))]
    with pytest.raises(TooLong, match="> 2000"):
        agent.step("ok")


def test_a_restart_a_retry_and_a_ticking_clock_replay_the_same_window(tmp_path):
    agent = Reducing(tmp_path, window=3000, vary=True)
    agent.system = "It is 2026-01-05 10:00."
    agent.read(range(25), 300)
    agent.step("ok", looks=[call("store_grep", pattern="end of 3$")])
    again = Reducing(tmp_path, window=3000, vary=True)
    again.system, again.history = "It is 2026-01-05 10:07.", agent.history
    assert agent.summaries and again.open().messages == agent.open().messages
    assert "end of 3$" in again.step("ok").text and not again.summaries


@pytest.mark.parametrize("other", [{"tenant": "two"}, {"model": "lora"}, "instructions"])
def test_a_summary_is_not_replayed_for_anyone_else_with_the_same_history(tmp_path, other):
    agent = Reducing(tmp_path, window=2000)
    for number in range(12):
        agent.history += [Message("assistant", (source(number, 200),)), user("Go on.")]
    agent.step("ok")
    agent.history = agent.history[:-2]
    assert agent.open().messages[0].change == "history_summarised"
    agent.system, agent.fields = ("You serve Ana.", {}) if other == "instructions" else (agent.system, other)
    assert agent.open().messages == tuple(agent.history)


def test_an_edit_to_a_result_that_was_cut_is_honoured(tmp_path):
    agent = Reducing(tmp_path, window=4000)
    agent.read(range(4), 900)
    assert "# file 0" in agent.served[-1].text
    agent.history[2] = replace(agent.history[2], parts=("[redacted]",))
    assert "# file 0" not in agent.step("ok").text
    assert agent.look("store_grep", pattern="file 0") == "Nothing matches."


def small_steps(agent, count):
    for number in range(count):
        agent.step(f"Row {number} has the code X{number}Z.", "run", command=f"check {number}")


def test_a_summary_comes_from_the_cache_and_keeps_what_must_stay(tmp_path):
    agent = Reducing(tmp_path, window=4000)
    agent.step(ERROR, path="src/missing.py")
    defined = tools_note([tool("late")])
    agent.history += [Message("system", (defined,)), user("Use tabs.")]
    small_steps(agent, 150)
    text = agent.served[-1].text
    assert 2 <= len(agent.summaries) <= 8 and agent.peak <= 4000
    assert all(prompt - cached < 150 for prompt, cached in agent.summaries)
    assert all(part in text for part in (TASK, "Use tabs.", ERROR, defined, "X148Z", *SECTIONS.values()))
    assert text.count("<summary>") == 1 and "X0Z" not in text
    assert "Row 0 has the code X0Z." in agent.look("store_grep", pattern="X0Z")


@pytest.mark.parametrize("answer", ['{"request_and_intent": "cut o', "{}", ""])
def test_if_a_summary_fails_nothing_is_cut(tmp_path, answer):
    agent = Reducing(tmp_path, window=2000)
    agent.answer = answer
    small_steps(agent, 40)
    assert "summary_failed" in agent.changes and all(f"X{n}Z" in agent.served[-1].text for n in range(39))


def test_a_history_that_arrives_many_times_too_long_is_summarised_in_parts(tmp_path):
    agent = Reducing(tmp_path, window=3000, longest=3000)
    for number in range(60):
        agent.history += [Message("assistant", (source(number, 200),)), user(f"Go on with {number}.")]
    last = agent.step("ok")
    assert 4 <= len(agent.summaries) <= 12 and agent.peak <= 3000
    assert TASK in last.text and source(59, 200) in last.text
    assert "# file 0\n" in agent.look("store_grep", pattern="^# file 0$")


def test_a_full_store_gives_the_whole_prompt_while_that_fits_and_then_an_error(tmp_path):
    agent = Reducing(tmp_path, window=3000, longest=8000, quota_mb=0.001)
    last = agent.read(range(5), 1000)
    assert (
        not REFERENCE.search(last.text) and source(0, 1000) in last.text and "store_failed" in agent.changes
    )
    with pytest.raises(RequestError, match=r"can't be reduced, since the store's quota"):
        agent.read(range(5, 9), 1000)


def test_the_ledger_lets_go_of_what_was_cut(tmp_path, request):
    """The meter falls when garbage is collected, so each step does that. Freezing makes it quick."""
    agent, used = Reducing(tmp_path, window=3000), []
    gc.freeze()
    request.addfinalizer(gc.unfreeze)
    for number in range(120):
        agent.step(source(number, 300), path=str(number))
        agent.served.clear()
        gc.collect()
        used.append(agent.planner.ledger.meter.used)
    assert median(used[80:]) <= 1.2 * median(used[:40])  # a single reading can be high just after a cut


def test_breakpoints_follow_their_messages(tmp_path):
    agent = Reducing(tmp_path, window=2000)
    small_steps(agent, 42)
    agent.fields = {"breakpoints": (Breakpoint(0, 1), Breakpoint(len(agent.history), 1))}
    turn, _ = agent.open().shown()
    assert agent.summaries
    assert [turn.messages[mark.message] for mark in turn.breakpoints] == [turn.head[0], agent.history[-1]]


@pytest.mark.parametrize("family", FAMILIES)
def test_any_traffic_stays_paired_within_the_window_and_free_of_dead_references(tmp_path, family):
    agent, draw, results = Reducing(tmp_path, family, window=3000, vary=True), random.Random(family), []
    for number in range(45):
        results.append(draw.choice(["", "Error: no\n"]) + source(number, draw.choice([0, 50, 400, 3000])))
        looks = [call("store_read", name="*")] * draw.choice([0, 0, 0, 2])
        served = agent.step(results[-1], draw.choice(["run", "read_file"]), looks, path=str(number))
        assert_paired(agent.window.messages)
        assert all(agent.store.get("", reference) for reference in REFERENCE.findall(served.text))
        if draw.random() < 0.15:
            agent.history += [Message("assistant", ("Done.",)), user(f"Rule {number}.")]
    shown = [message.text for message in agent.open().messages]
    stored = [
        agent.store.get("", one.reference) for one in agent.store.reached("", REFERENCE.findall(str(shown)))
    ]
    assert agent.peak <= 3000 and agent.summaries
    assert all(any(result in text for text in shown + stored) for result in results)


def test_anthropics_clearing_keeps_and_excludes_what_it_is_told_to(tmp_path):
    clearing = Clearing(trigger_uses=6, keep=2, exclude=("run",), inputs=("read_file",))
    agent = Reducing(tmp_path, edits=Edits(clearing))
    agent.step(source("run", 200), "run")
    for number in range(7):
        last = agent.step(source(number, 200), path=f"f{number}", query=f"Q{number}Q")
        assert len(offloaded(agent)) == (4 if number == 6 else 0)
    assert [n for n in range(6) if source(n, 200) in last.text] == [4, 5] and source("run", 200) in last.text
    assert "Q0Q" not in last.text and "Q0Q" in agent.look("store_grep", pattern="Q0Q")
    assert agent.window.tally().results.count == 4 and "goal_recited" not in agent.changes


def test_results_that_must_stay_do_not_set_off_a_clearing_at_every_step(tmp_path):
    agent = Reducing(tmp_path, edits=Edits(Clearing(trigger_uses=6, keep=2)))
    for _ in range(7):
        agent.step(ERROR)
    agent.read(range(13), 200)
    assert len([one for one in agent.served[1:] if one.miss]) == 3


def test_a_clearing_that_would_free_less_than_asked_waits(tmp_path):
    agent = Reducing(tmp_path, edits=Edits(Clearing(trigger_tokens=1000, keep=1, at_least=2000)))
    agent.read(range(4), 500)
    assert not offloaded(agent)
    agent.read(range(4, 7), 500)
    assert agent.window.tally().results.tokens >= 2000


def test_clearing_thinking_keeps_the_latest_turns_and_needs_no_store(tmp_path):
    agent = Reducing(tmp_path, "thinking", edits=Edits(thinking_turns=2))
    for number in range(4):
        agent.history += [Message("assistant", ("Yes.",), f"Thought {number}."), user("Go on.")]
    turn, _ = agent.open().shown()
    assert [message.reasoning for message in turn.messages if message.reasoning] == [
        "Thought 2.",
        "Thought 3.",
    ]
    assert agent.window.tally().thinking_turns.count == 2
    assert turn.tools == tuple(agent.tools) and not list(tmp_path.iterdir())
