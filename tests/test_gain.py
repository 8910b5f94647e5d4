"""The model of stock vLLM that the gain is counted against."""

from array import array
from collections import OrderedDict
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.agent import FAMILIES, Agent, Server, user
from support.reducing import Reducing

from warmline.server.context.sizes import Sizes
from warmline.server.inspector.gain import Baseline, gain_of
from warmline.server.inspector.shadow import ShadowCache, blocks_of
from warmline.server.planner.miss import shared_length
from warmline.server.planner.plan import Limits
from warmline.server.planner.stock import StockPrompt
from warmline.server.reply import CachedIn, Gain, Miss, Report, Usage
from warmline.server.turn import Message


@given(st.lists(st.lists(st.integers(0, 1), max_size=14), max_size=30), st.integers(1, 20))
def test_the_tree_hits_what_a_list_of_blocks_would(prompts, capacity):
    tree, blocks = ShadowCache(capacity), OrderedDict()
    for prompt in prompts:
        keys = [tuple(prompt[:end]) for end in range(2, len(prompt) + 1, 2)]
        assert tree.serve(blocks_of(array("I", prompt), 2, 7)) == sum(key in blocks for key in keys)
        for key in reversed(keys):
            blocks[key] = blocks.pop(key, None)
        while len(blocks) > capacity:
            blocks.popitem(last=False)


def test_another_salt_shares_nothing():
    tree, tokens = ShadowCache(), array("I", [0] * 64)
    assert [tree.serve(blocks_of(tokens, 16, salt)) for salt in (1, 2, 1)] == [0, 0, 4]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("place", ["head", "task"])
def test_stocks_cost_is_known_to_a_few_tokens_without_rendering_its_prompt(family, place):
    agent, seen = Agent(server := Server(family), name="c"), []
    baseline, wrong, whole = Baseline(Limits(1 << 20, 1), Sizes(server.planner.encoder.count)), 0, 0
    for turn in range(12):
        clock = f"Notes follow.\nTime: 9:{turn // 3:02}\nThe end of the notes."
        if place == "head":
            agent.system = clock
        else:
            agent.history[0] = user(f"{clock}\nFix the bug.")
        plain = array("I", server.plain(agent.turn))
        wanted = len(plain) - max((shared_length(one, plain[:-1]) for one in seen), default=0)
        found, _ = baseline.arrive(server.planner.as_stock(agent.step(" word" * 200).plan), "c", 0).computed
        wrong, whole = wrong + abs(found - wanted), whole + wanted
        seen.append(plain)
    assert wrong < 0.05 * whole


@pytest.mark.parametrize(
    ("stock", "cached", "miss", "loaded", "gain"),
    [
        ((1000, 100), 900, None, 0, Gain(planner=900)),
        ((60, 100), 900, None, 0, Gain(planner=-40)),
        ((1000, 1000), 900, None, 600, Gain(leases=300, tiers=600)),
        ((100, 100), 0, Miss("evicted", "", 900), 0, Gain(leases=-900)),
        ((900, 900), 100, Miss("reduced", "", 800), 0, Gain(planner=-800)),
    ],
)
def test_each_cause_gets_its_part_and_a_loss_is_negative(stock, cached, miss, loaded, gain):
    report = Report("c", miss, (), cached_in=CachedIn(cached - loaded, loaded, 0))
    assert gain_of(stock, Usage(1000, cached), report) == gain


@pytest.mark.parametrize(("capacity", "each"), [(250, 100), (1000, 1)])
def test_conversations_that_we_run_in_waves_would_have_taken_turns_about_on_stock(capacity, each):
    """Two of four are held back until the others have ended."""
    baseline = Baseline(Limits(1 << 20, 1, gpu=capacity), None, count().__next__)

    def arrive(name):
        return baseline.arrive(StockPrompt(tokens := array("I", [name] * 100), tokens), name, 0)

    visits, later = [*map(arrive, range(4))], []
    for wave in (visits[:2], visits[2:]):
        for visit in wave:
            baseline.leave(visit, array("I"), 1000 * (visit.conversation > 1))
        for visit in wave * 3:
            baseline.leave(turn := arrive(visit.conversation), array("I"), 0)
            later.append(turn.computed[0])
    assert sum(later) == pytest.approx(12 * each, rel=0.1)


def test_a_summary_counts_against_its_tenant(tmp_path):
    agent = Reducing(tmp_path, window=3000, refetchable=[])
    while not agent.summaries:
        agent.history += [Message("assistant", ("word " * 300,)), user("Go on.")]
        agent.step("ok")
    account = agent.service.records.accounts[""]
    of_turns = sum(turn.gain.tokens for turn in account.turns.values())
    assert account.totals.gain.tokens - of_turns == sum(cached - size for size, cached in agent.summaries) < 0


def test_turns_that_two_conversations_missed_of_each_other_cancel_out():
    baseline = Baseline(Limits(1 << 20, 1, gpu=150), None, count().__next__)

    def arrive(name):
        return baseline.arrive(StockPrompt(tokens := array("I", [name] * 100), tokens), name, 0)

    def turn(name):
        baseline.leave(visit := arrive(name), array("I"), 0)
        return visit.computed[0]

    for held, running in [(0, 1), (1, 0)]:
        turn(running)
        waiting = arrive(held)
        assert [turn(running) for _ in range(5)][1:] == [50] * 4
        baseline.leave(waiting, array("I"), 1000)
    assert [turn(0) for _ in range(4)] == [50, 1, 1, 1]
