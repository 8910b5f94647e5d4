"""Admission and eviction with a RAM tier, on vLLM's real connector. The GPU has 64 blocks."""

import pytest
from support.rig import BLOCK, Rig

pytestmark = pytest.mark.slow


def turn(rig, name, number, blocks, output=2):
    hints = {"continues": f"{name}{number - 1}", "history_tokens": blocks * BLOCK} if number else {}
    return rig.add(
        name, blocks * BLOCK + 1, output, conversation=name, lease=f"{name}{number}", may_return=True, **hints
    )


def cached(rig, name, number, blocks):
    request = turn(rig, name, number, blocks)
    rig.drain()
    return rig.cached[request.request_id] // BLOCK


@pytest.mark.parametrize("is_async", [False, True])
def test_the_gpu_and_the_ram_add_up(is_async):
    """Neither holds the 90 blocks of the three."""
    rig = Rig(is_async=is_async, offload=64)
    for name in "ab":
        cached(rig, name, 0, 30)
    running = turn(rig, "b", 1, 30, output=14)
    rig.step()
    cached(rig, "c", 0, 30)
    assert running.is_finished() and cached(rig, "a", 1, 30) == 30


@pytest.mark.parametrize("is_async", [False, True])
def test_what_ram_gave_up_of_a_running_turn_is_copied_again_at_its_end(is_async):
    rig = Rig(is_async=is_async, offload=50)
    cached(rig, "other", 0, 30)
    running = turn(rig, "long", 0, 30, output=15)
    while running.num_output_tokens < 5:
        rig.step()
    rig.scheduler.admission.forget("", "other")
    rig.drain()
    rig.serve("flood", 63 * BLOCK, leaves_no_cache=True)
    assert cached(rig, "long", 1, 30) == 30 and rig.link.loaded_blocks == 30


@pytest.mark.parametrize("spec", ["full", "full and sliding"])
@pytest.mark.parametrize("hints", [{"may_return": True, "lease": "a"}, {"breakpoints": [(320, 3600)]}, {}])
def test_a_turn_and_a_breakpoint_outlast_a_flood_of_both_levels(spec, hints):
    rig = Rig(spec, offload=128)
    rig.serve("agent", 321, **hints)
    for number in range(20):
        rig.serve(number, 300)
    assert rig.serve("agent", 330, shared=321) == 320 * bool(hints)


@pytest.mark.parametrize(("ram", "is_held"), [(0, True), (10, True), (200, False)])
def test_a_cold_conversation_is_held_only_if_it_would_cost_a_recompute(ram, is_held):
    rig = Rig(offload=ram)
    rig.scheduler.admission.returns.prefilled(1, 1.0)
    cached(rig, "pausing", 0, 40)
    rig.add("busy", 16, output=100)
    rig.step()
    cold = turn(rig, "cold", 0, 40)
    for _ in range(20):
        rig.step()
    assert cold.is_finished() != is_held


def test_a_cold_conversation_is_not_starved_by_turns_that_load():
    rig = Rig(offload=1000, max_num_seqs=1)
    for name in "abc":
        cached(rig, name, 0, 30)
    numbers, cold = dict.fromkeys("abc", 1), turn(rig, "cold", 0, 30)
    rig.add("busy", 16, continues="none")
    active = {name: turn(rig, name, 1, 30, output=5) for name in "abc"}
    for _ in range(60):
        rig.step()
        for name in [name for name, request in active.items() if request.is_finished()]:
            numbers[name] += 1
            active[name] = turn(rig, name, numbers[name], 30, output=5)
    assert cold.is_finished() and min(numbers.values()) > 1


@pytest.mark.parametrize(("waited_s", "passes"), [(0, True), (30, False)])
def test_a_small_turn_fills_the_room_that_a_large_one_waits_for_but_not_for_long(waited_s, passes):
    rig = Rig(offload=1000)
    for name, blocks in (("large", 50), ("small", 10), ("flood", 62)):
        cached(rig, name, 0, blocks)
    rig.add("busy", 20 * BLOCK, output=100)
    for _ in range(4):
        rig.step()
    large = turn(rig, "large", 1, 50)
    rig.step(waited_s)
    small = turn(rig, "small", 1, 10)
    for _ in range(10):
        rig.step()
    assert small.is_finished() == passes and not large.is_finished()


def test_a_load_gets_the_blocks_that_are_reserved_for_a_prefill_from_leases():
    rig = Rig(offload=1000, step_tokens=32, long_prefill_token_threshold=16)
    cached(rig, "stored", 0, 15)
    cached(rig, "flood", 0, 62)
    prefill = rig.add("long", 30 * BLOCK)
    rig.step()
    loaded = turn(rig, "stored", 1, 15)
    for _ in range(8):
        rig.step()
    assert loaded.is_finished() and not prefill.is_finished()


def test_a_reset_of_the_cache_empties_the_tier():
    rig = Rig(offload=1000)
    rig.serve("agent", 400)
    assert rig.scheduler.reset_prefix_cache() and rig.serve("agent", 400) == 0


def test_the_gpu_keeps_the_paused_turns_that_ram_has_given_up():
    """The four take turns, and neither level holds their 80 blocks."""
    rig = Rig(offload=50)
    hits = [cached(rig, name, number, 20) for number in range(4) for name in "abcd"]
    assert hits[4:] == [20] * 12
