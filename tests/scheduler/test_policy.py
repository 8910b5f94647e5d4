"""Leases and admission, on a pool that is only a count."""

from collections import Counter
from contextlib import ExitStack

import pytest

from warmline.scheduler.hints import Hints
from warmline.scheduler.policy import Policy
from warmline.scheduler.prefix import CachedPrefix
from warmline.scheduler.returns import ReturnEstimator
from warmline.scheduler.settings import Settings
from warmline.scheduler.waiting import Lane, QueueEntry, WaitingQueue
from warmline.server.engine.ranks import Ranks


class Pool:
    size = 100

    def __init__(self):
        self.pins = Counter()

    def free(self):
        return self.size - len(+self.pins)

    def pin(self, blocks):
        self.pins.update(blocks)

    def unpin(self, blocks):
        self.pins.subtract(blocks)


@pytest.fixture
def policy():
    policy = Policy(Pool(), 100, Settings())
    policy.returns.prefilled(100, 1.0)
    return policy


def prefix(start, end):
    return CachedPrefix(100 * (end - start), list(range(start, end)))


def pause(policy, lease, start, end, tool="read", now=0):
    policy.finished(Hints(lease=lease, may_return=True), prefix(start, end), tool, now)


def held(policy, lease):
    return len(lease.blocks) if (lease := policy.leases.get(lease)) else 0


def entry(tenant="", lane=Lane.COLD, arrived=0, tokens=1000, priority=0):
    return QueueEntry(None, tenant, tokens, priority, lane, arrived)


def test_shared_blocks_count_once(policy):
    pause(policy, "a", 0, 30)
    pause(policy, "b", 0, 40)
    assert policy.leases.blocks == 40


def test_a_lease_is_given_up_from_its_tail(policy):
    pause(policy, "a", 0, 90)
    assert policy.grow(30, 1)
    assert policy.leases.get("a").blocks == list(range(70))


def test_dead_branches_go_first_then_idle_turns_and_calls_last(policy):
    pause(policy, "call", 0, 30, now=200)
    pause(policy, "idle", 30, 60, tool="")
    pause(policy, "branch", 60, 90, now=200)
    policy.arrive(entry(), Hints(rival="branch"), prefix(0, 0), 200)
    policy.grow(50, 200)
    assert [held(policy, lease) for lease in ("branch", "idle", "call")] == [0, 20, 30]


def test_a_cold_request_waits_for_conversations_that_are_due_but_not_for_ever(policy):
    cold, hints = entry(), Hints(may_return=True)
    pause(policy, "a", 0, 80)
    assert not policy.make_room(cold, hints, 50, False, 1) and held(policy, "a") == 80
    pause(policy, "a", 0, 80, now=299)
    assert policy.make_room(cold, hints, 50, False, 300)


@pytest.mark.parametrize(("blocks", "lane"), [(6, Lane.COLD), (8, Lane.WARM)])
def test_a_turn_that_lost_much_of_its_history_is_not_warm(policy, blocks, lane):
    turn = entry(tokens=1100)
    policy.arrive(turn, Hints(continues="a", history_tokens=1000), prefix(0, blocks), 0)
    assert turn.lane == lane


def test_with_room_nobody_is_held(policy):
    pause(policy, "a", 0, 30)
    assert policy.make_room(entry(), Hints(may_return=True), 50, False, 1) and held(policy, "a") == 30


def test_a_tenant_over_its_budget_loses_breakpoints_before_others(policy):
    policy.mark("modest", Hints("one"), prefix(0, 20), 300, 0)
    policy.mark("greedy", Hints("two"), prefix(20, 100), 300, 1)
    policy.grow(50, 2)
    assert (held(policy, ("one", "modest")), held(policy, ("two", "greedy"))) == (20, 30)


def test_a_breakpoint_lasts_its_time_and_a_use_renews_it(policy):
    policy.mark("a", Hints(), prefix(0, 20), 300, 0)
    policy.mark("a", Hints(), prefix(0, 20), 300, 200)
    policy.leases.expire(499)
    assert held(policy, ("", "a")) == 20
    policy.leases.expire(500)
    assert held(policy, ("", "a")) == 0


def test_one_tenants_breakpoint_never_replaces_anothers(policy):
    """A lease that was trimmed has given up the block that is its key."""
    policy.mark(19, Hints("one"), prefix(0, 10), 300, 0)
    policy.mark(19, Hints("two"), prefix(10, 20), 300, 0)
    assert policy.figures()["free_blocks"] == 80


def test_a_hold_follows_the_tools_latency_and_the_cost_to_recompute():
    returns = ReturnEstimator(600)
    returns.prefilled(10_000, 1.0)
    for number in range(20):
        for tool, seconds in (("read", 1), ("build", 40)):
            returns.paused(f"{tool}{number}", "", tool, 100 * number)
            returns.resumed(f"{tool}{number}", 100 * number + seconds)
    assert 1 < returns.hold_s("", "read", 100_000) < 3
    assert returns.hold_s("", "build", 100_000) == 0 < 40 < returns.hold_s("", "build", 1_000_000)


def order(entries, now=10):
    queue, served = WaitingQueue(300), []
    for waiting in entries:
        queue.add(waiting)
    while len(queue):
        served.append(queue.first(now))
        queue.remove(served[-1])
        queue.served(served[-1])
    return [entries.index(waiting) for waiting in served]


def test_warm_then_marked_then_cold_within_a_priority_and_the_overdue_first():
    def entries():
        return [
            entry(),
            entry(lane=Lane.MARKED, arrived=5),
            entry(lane=Lane.WARM, arrived=6),
            entry(priority=-1, arrived=7),
        ]

    assert order(entries()) == [3, 2, 1, 0]
    assert order(entries(), now=300) == [0, 3, 2, 1]


def test_one_tenants_burst_does_not_delay_another():
    assert order([*(entry("busy") for _ in range(9)), entry("quiet")]).index(9) == 1


def test_a_conversation_keeps_its_rank_until_that_is_overloaded():
    ranks = Ranks(2)
    with ExitStack() as running:
        assert [running.enter_context(ranks.place(name)) for name in "abab"] == [0, 1, 0, 1]
        assert [running.enter_context(ranks.place("a")) for _ in range(12)] == [0] * 11 + [1]


def test_too_many_leases_cost_the_weakest_of_the_tenant_that_has_most(policy):
    policy.mark("hour", Hints("small"), prefix(0, 5), 3600, 0)
    policy.finished(Hints("small", lease="idle"), prefix(0, 5), "", 0)
    policy.mark("own", Hints("heavy"), prefix(5, 6), 3600, 0)
    for number in range(5000):
        policy.finished(Hints("heavy", lease=str(number)), prefix(5, 6), "", 0)
    assert [held(policy, lease) for lease in (("small", "hour"), "idle", ("heavy", "own"), "0")] == [
        5,
        5,
        1,
        0,
    ]


def test_a_slow_conversation_is_not_held_for_and_a_long_one_is_held_for_longer():
    returns, paces, now = ReturnEstimator(600), {"quick": 0, "slow": 0}, 0
    for position in (10_000, 90_000):
        returns.prefilled(1000, 0.03 + position * 1e-6, position)
    for turn in range(40):
        for name, pause in (("quick", 3 if turn % 2 else 14), ("slow", 50)):
            returns.paused(name, "", "run", now, paces[name])
            paces[name] = returns.resumed(name, now := now + pause)
    short, long = (returns.hold_s("", "run", 400_000, tokens, paces["quick"]) for tokens in (5000, 100_000))
    assert 0 < short < 14 < long and returns.hold_s("", "run", 400_000, 100_000, paces["slow"]) < 14
