"""Where a hybrid's states are kept, with blocks of 512 tokens, on vLLM's real managers and connector."""

from random import Random

import pytest
from support.rig import Rig

pytestmark = pytest.mark.slow

HYBRID = "full and mamba and mamba"


@pytest.fixture(params=["sync", "async"])
def is_async(request):
    return request.param == "async"


@pytest.fixture(params=["gpu", "ram"])
def rig(request, is_async):
    rig = Rig(HYBRID, is_async, 48, 2048, offload=80 * (request.param == "ram"), block=512)

    def flood():
        """Of both levels. With a tier, the GPU then loses even what is leased."""
        for number in range(30):
            rig.serve(f"flood {next(rig.names)} {number}", 2000)
        if request.param == "ram":
            rig.scheduler.admission.leases.clear()
            rig.scheduler._cache.empty()

    rig.flood = flood
    return rig


def turn(rig, number, tokens, output=2, before=0, **more):
    hints = {"lease": f"turn{number}", "continues": f"turn{number - 1}" if number else ""}
    return rig.serve("agent", tokens, output, history_tokens=before, may_return=True, **hints, **more)


def test_a_turn_goes_on_from_near_the_end_of_the_reply_before_it(rig):
    tokens, before, history = 1400, 0, 0
    for number, (output, result) in enumerate([(30, 100), (300, 700), (900, 40), (127, 3), (2, 2)]):
        assert 0 <= history - turn(rig, number, tokens, output, before) <= 64
        rig.flood()
        before, history, tokens = tokens, tokens + output, tokens + output + result


@pytest.mark.parametrize("shared", [700, 1030, 1900])
def test_a_turn_keeps_each_of_its_checkpoints_through_later_turns(rig, shared):
    checkpoints = [700, 1030, 1900]
    for number, tokens in enumerate((2000, 2100, 3500)):
        turn(rig, number, tokens, 200, tokens - 100, checkpoints=checkpoints)
    rig.flood()
    assert rig.serve("agent", 4000, shared=shared) == shared // 16 * 16


def test_a_breakpoint_is_found_within_its_block(rig):
    rig.serve("head", 3000, 600, breakpoints=[(900, 3600), (2990, 3600)])
    rig.flood()
    assert [rig.serve("head", 3300, shared=shared) for shared in (900, 2990)] == [896, 2976]


def test_a_head_that_nobody_marked_is_found_by_the_third_conversation(rig):
    for name in "ab":
        rig.serve("head", 3000, shared=1400, lease=name, may_return=True)
    rig.flood()
    assert rig.serve("head", 3000, shared=1400) == 1392


def test_a_breakpoint_does_not_cost_the_state_at_vllms_own_boundary(is_async):
    rig = Rig(HYBRID, is_async, 48, 8192, block=512)
    rig.serve("head", 4000, shared=1400)
    rig.serve("head", 4000, shared=1400, breakpoints=[(3000, 300)])
    assert rig.serve("head", 4000, shared=1100) == 1024


@pytest.mark.parametrize(("spec", "block"), [(HYBRID, 512), ("full and sliding", 16)])
def test_what_is_left_of_a_trimmed_lease_gives_a_hit(spec, block, is_async):
    rig = Rig(spec, is_async, 20_000 // block, 2048, block=block)
    turn(rig, 0, 3000, checkpoints=[1000, 2000])
    leases, pool = rig.scheduler.admission.leases, rig.scheduler.kv_cache_manager.block_pool
    hits = []
    while leases:
        rig.scheduler.admission.grow(pool.get_num_free_blocks() + 1, rig.now)
        pool.evict_blocks({block.block_id for block in pool.blocks if not block.ref_cnt})
        hits.append(rig.serve("agent", 3100, leaves_no_cache=True))
    assert hits == [2000, 992, 0]


def test_a_long_reply_wears_only_its_history_out_of_the_cache(is_async):
    rig = Rig(HYBRID, is_async, 24, 2048, block=512)
    rig.serve("chat", 2000)
    turn(rig, 0, 100, 2800)
    assert rig.serve("chat", 2100) == 1984


def test_a_conversation_keeps_few_states_in_ram(is_async):
    rig = Rig(HYBRID, is_async, 48, 2048, offload=500, block=512)
    for number in range(20):
        turn(rig, number, 300 * number + 300, 100, 300 * number)
    assert rig.scheduler.admission.kept.blocks <= 6100 // 512 + 5


def test_a_sliding_window_goes_through_ram_at_each_checkpoint_and_at_the_replys_end(is_async):
    rig = Rig("full and sliding", is_async, 400, 8192, offload=400)
    turn(rig, 0, 2000, 200, checkpoints=[500, 1000])
    for number in range(10):
        rig.serve(number, 2000)
    rig.scheduler.admission.leases.clear()
    rig.scheduler._cache.empty()
    assert [rig.serve("agent", 2300, shared=shared) for shared in (2300, 1000, 500)] == [2192, 992, 496]


def test_no_chunk_ends_in_an_image_that_must_stay_whole():
    from types import SimpleNamespace

    rig = Rig("full and sliding", disable_chunked_mm_input=True)
    images = [SimpleNamespace(mm_position=SimpleNamespace(offset=at, length=100)) for at in (40, 141)]
    request = SimpleNamespace(num_prompt_tokens=400, mm_features=images)
    assert [rig.scheduler._states.floor(request, tokens) for tokens in (39, 250, 260)] == [32, 32, 256]


@pytest.mark.parametrize("ram", [12, 20, 30])
def test_a_load_from_disk_never_evicts_what_its_own_look_up_has_found(ram, is_async):
    rig, draw = Rig(HYBRID, is_async, 24, 2048, offload=ram, disk=1000, block=512), Random(ram)
    for _ in range(150):
        tokens, checkpoints = draw.randrange(300, 2500, 350), [draw.randrange(300, 2500, 350)]
        rig.serve(draw.randrange(4), tokens, checkpoints=checkpoints)
    assert rig.link.loaded_blocks
