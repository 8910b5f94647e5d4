"""Our scheduler on vLLM's real classes and block pool."""

import gc
import weakref

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test
from support.rig import BLOCK, BLOCKS, Rig

from warmline.scheduler.hints import INTERRUPTED, Hints
from warmline.scheduler.waiting import Lane

pytestmark = pytest.mark.slow

SPECS = ["full", "sliding", "full and sliding", "full and mamba"]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("spec", "offload", "block"),
    [
        *((spec, 0, BLOCK) for spec in SPECS),
        *[("full", 40, BLOCK), ("full and sliding", 200, BLOCK)],
        *[("full and mamba", 0, 96), ("full and mamba", 20, 96)],
    ],
)
def test_no_block_leaks_and_every_request_ends(spec, offload, block, is_async):
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.request import RequestStatus

    preemptions, blocks = [], BLOCKS // 2 if spec == "sliding" else BLOCKS  # a window takes little room
    blocks = blocks if block == BLOCK else 14

    class Traffic(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.rig = Rig(spec, is_async, blocks, offload=offload, block=block, policy="priority")
            self.requests, self.last = [], {}
            assert isinstance(self.rig.scheduler, AsyncScheduler) == is_async

        @rule(
            text=st.integers(0, 5),
            tokens=st.integers(1, 300),
            output=st.sampled_from([1, 5, 150]),
            marks=st.lists(st.tuples(st.integers(0, 400), st.sampled_from([5, 3600])), max_size=2),
            priority=st.integers(0, 1),
            may_return=st.booleans(),
            copies=st.integers(1, 4),
        )
        def arrive(self, text, tokens, output, marks, priority, may_return, copies):
            for name in range(text, text + copies):
                continues, history = self.last.get(name, ("", 0))
                self.last[name] = f"lease{len(self.requests)}", tokens
                hints = {"continues": continues, "history_tokens": history, "lease": self.last[name][0]}
                hints |= {"tenant": str(name % 2), "breakpoints": marks, "may_return": may_return}
                hints |= {"checkpoints": [place // 2 for place, _ in marks]}
                self.requests.append(self.rig.add(name, tokens, output, priority=priority, **hints))

        @rule(steps=st.sampled_from([1, 3, 40]), seconds=st.sampled_from([0.01, 10, 400]))
        def run(self, steps, seconds):
            for _ in range(steps):
                self.rig.step(seconds)

        @rule(pick=st.integers(0, 50))
        def abort(self, pick):
            if live := [request.request_id for request in self.requests if not request.is_finished()]:
                self.rig.scheduler.finish_requests(live[pick % len(live)], RequestStatus.FINISHED_ABORTED)

        @rule()
        def reset(self):
            if offload:  # vLLM can't reset during a load
                self.rig.drain()
            self.rig.land()
            assert self.rig.scheduler.reset_prefix_cache(reset_running_requests=True)

        def teardown(self):
            self.rig.drain()
            self.rig.step(4000)
            self.rig.land()
            preemptions.extend(request.num_preemptions for request in self.requests)
            assert all(request.is_finished() for request in self.requests)
            assert self.rig.scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == blocks
            admission = self.rig.scheduler.admission
            assert len(admission.leases) == len(admission.kept) == len(admission.queue) == 0

    brief = settings(
        max_examples=25, stateful_step_count=25, phases=[Phase.generate]
    )  # shrinking takes minutes
    run_state_machine_as_test(Traffic, settings=brief)
    assert any(preemptions)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("marked", [False, True])
def test_a_breakpoint_in_mid_prompt_survives_a_flood_on_any_model(spec, is_async, marked):
    rig = Rig(spec, is_async)
    rig.serve("head", 400, shared=165, breakpoints=[(165, 300)] * marked)
    for number in range(20):
        rig.serve(number, 300)
    assert rig.serve("head", 400, shared=165) == 160 * marked


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("step_tokens", [700, 8192])
def test_every_breakpoint_holds_though_one_step_could_pass_them_all(spec, is_async, step_tokens):
    rig, marks = Rig(spec, is_async, blocks=2048, step_tokens=step_tokens), (1000, 2000, 2990)
    rig.serve("head", 3200, breakpoints=[(mark, 3600) for mark in marks])
    for number in range(15):
        rig.serve(number, 3000)
    assert [rig.serve("head", 3200, shared=mark) for mark in marks] == [992, 2000, 2976]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("spec", SPECS)
def test_the_next_turn_reuses_the_generated_tokens_on_any_model(spec, is_async):
    rig = Rig(spec, is_async)
    rig.serve("agent", 100, output=100, lease="a", may_return=True)
    for number in range(10):
        rig.serve(number, 300)
    assert rig.serve("agent", 250, continues="a", history_tokens=100) == 192


def test_a_request_that_has_ended_is_not_kept_in_memory():
    rig, requests = Rig(), weakref.WeakSet()
    for turn in range(5):
        hints = {"lease": f"turn{turn}", "continues": f"turn{turn - 1}", "breakpoints": [(50, 3600)]}
        requests.add(rig.add("agent", 120 + 20 * turn, history_tokens=100, may_return=True, **hints))
        rig.drain()
    gc.collect()
    assert rig.scheduler.admission.leases and not list(requests)


def test_a_warm_conversation_keeps_moving_beside_a_huge_cold_prompt():
    rig = Rig(blocks=4096, step_tokens=8192)
    rig.serve("agent", 500, lease="first", may_return=True)
    cold = rig.add("huge", 60_000)
    rig.step()
    warm = rig.add("agent", 600, 20, continues="first", history_tokens=500, may_return=True)
    sizes = []
    while not warm.is_finished():
        sizes.append(rig.step().total_num_scheduled_tokens)
    assert len(sizes) <= 21 and max(sizes) < 2500 and not cold.is_finished()


def test_a_retry_after_a_timeout_keeps_what_was_computed():
    from vllm.v1.request import RequestStatus

    rig = Rig()
    request = rig.add("long", 800, may_return=True, lease="a")
    for _ in range(3):
        rig.step()
    rig.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
    assert len(rig.scheduler.admission.leases) == 0 and rig.serve("long", 800) == 384


@pytest.mark.parametrize("is_async", [False, True])
def test_a_reply_that_is_stopped_to_steer_keeps_its_blocks_from_cold_requests(is_async):
    from vllm.v1.request import RequestStatus

    rig = Rig(is_async=is_async)
    request, _ = rig.add("steered", 500, output=100, lease="a"), rig.add("busy", 100, output=60)
    cold = rig.add("cold", 800, may_return=True)
    for _ in range(10):
        rig.step()
    for name in (INTERRUPTED + "a", request.request_id):
        rig.scheduler.finish_requests([name], RequestStatus.FINISHED_ABORTED)
    for _ in range(10):
        rig.step()
    assert rig.serve("steered", 540, continues="a", history_tokens=500) == 496 and cold.is_finished()


def test_a_history_loaded_from_the_cpu_tier_is_not_held_and_a_breakpoint_that_makes_way_is_in_ram():
    rig = Rig(offload=1024)
    rig.serve("old", 400)
    for number in range(5):
        rig.serve(number, 300)
    rig.serve("agent", 400, lease="agent", may_return=True, breakpoints=[(400, 3600)])
    loaded, one_off = rig.add("old", 400), rig.add("other", 400)
    rig.drain()
    assert rig.cached[loaded.request_id] == 399 and one_off.is_finished()
    assert rig.serve("agent", 401) == 400


def test_a_turn_whose_history_is_in_the_cpu_tier_goes_before_cold_ones():
    rig = Rig(offload=1024, max_num_seqs=1)
    rig.serve("agent", 400)
    for number in range(5):
        rig.serve(number, 300)
    rig.add("busy", 32, output=5)
    rig.step()
    lost = rig.add("lost", 420, continues="lost", history_tokens=400)
    stored = rig.add("agent", 420, continues="agent", history_tokens=400)
    rig.step()
    assert rig.scheduler.waiting.peek_request() is stored
    rig.drain()
    assert rig.cached[stored.request_id] == 400 and rig.cached[lost.request_id] == 0


def test_a_tier_is_asked_only_within_a_step_and_again_if_it_needs_time(monkeypatch):
    """On vLLM 0.36 a look-up takes a lock, which only the step's end gives back."""
    rig = Rig(offload=1024, max_num_seqs=1)
    rig.add("busy", 32, output=50)
    rig.step()
    answers = [(400, True), (None, False)]
    monkeypatch.setattr(rig.scheduler.connector, "get_num_new_matched_tokens", lambda *_: answers.pop())
    rig.add("agent", 420, continues="agent", history_tokens=400)
    assert len(answers) == 2
    rig.step()
    rig.step()
    assert not answers and rig.scheduler.admission.queue.lanes[Lane.WARM] == 1


def test_a_turn_that_waits_for_its_turn_to_load_runs_once():
    """With this limit vLLM 0.36 holds it in a queue of its own."""
    rig = Rig(offload=1024, max_num_inflight_kv_loads=1)
    rig.serve("agent", 400)
    for number in range(5):
        rig.serve(number, 300)
    assert rig.serve("agent", 420, continues="agent", history_tokens=400) == 400
    assert not rig.scheduler.waiting


def test_a_preempted_request_may_end_on_the_token_that_was_in_flight():
    rig = Rig(is_async=True, blocks=4)
    rig.add("first", 32, output=20)
    second = rig.add("second", 32, output=1)
    rig.add("third", 32)
    rig.step()
    rig.scheduler.running.remove(second)
    rig.scheduler._preempt_request(second, rig.now)
    rig.land()
    assert second.is_finished() and len(rig.scheduler.waiting) == 1
    rig.drain()


def beside_a_warm_turn(**options):
    """A rig whose steps take as long as an 8B model's, and a function that counts a prompt's steps."""
    rig = Rig(blocks=8192, step_tokens=8192, **options)

    def steps_until(request):
        steps = 0
        while not request.num_output_tokens:
            rig.step(0, took=lambda tokens: 0.007 + 3e-5 * tokens)
            steps += 1
            assert steps < 200
        return steps

    steps_until(rig.add("agent", 4000, 1, lease="a", may_return=True))
    steps_until(rig.add("agent", 4010, 100_000, continues="a", history_tokens=4000, may_return=True))
    steps_until(rig.add("other", 1))
    return rig, steps_until


def test_a_prefill_beside_a_warm_turn_takes_few_steps_and_a_short_prompt_passes_it():
    rig, steps_until = beside_a_warm_turn()
    assert 2 < steps_until(rig.add("result", 8000)) <= 6
    long, held, short = rig.add("long", 20_000), rig.add("held", 20_000), rig.add("short", 50)
    assert steps_until(short) <= 2 and not held.num_computed_tokens
    assert steps_until(long) <= 12


def test_a_chunk_is_never_smaller_than_an_image_that_must_stay_whole():
    from types import SimpleNamespace

    rig, _ = beside_a_warm_turn(settings={"prefill_chunk": 256}, disable_chunked_mm_input=True)
    scheduler, request = rig.scheduler, rig.weightless.make_request("image", 900, 1, (), 16, Hints())
    scheduler.num_prefill_lookahead = 3
    assert scheduler._pacing.begin_step(True, False) == 256
    request.mm_features = [SimpleNamespace(mm_position=SimpleNamespace(length=280))]
    scheduler.add_request(request)
    assert scheduler._pacing.begin_step(True, False) >= 283


@pytest.mark.parametrize("is_async", [False, True])
def test_the_measurings_requests_wear_no_clients_blocks_out_of_the_cache(is_async):
    cached = []
    for leaves_no_cache in (True, False):
        rig = Rig(is_async=is_async)
        rig.serve("chat", 20 * BLOCK + 1)
        for number in range(10):
            rig.serve(f"case {number}", 20 * BLOCK, leaves_no_cache=leaves_no_cache)
        cached.append(rig.serve("chat", 20 * BLOCK + 1))
    assert cached == [20 * BLOCK, 0]


@pytest.mark.parametrize(
    ("token_s", "asked", "wait_s"), [(2e-5, None, 120), (5e-5, None, 200), (1e-3, None, 300), (1e-3, 7, 7)]
)
def test_the_longest_wait_follows_the_models_speed_unless_it_is_set(token_s, asked, wait_s):
    rig = Rig(step_tokens=200, settings={"max_wait_s": asked})
    rig.add("long", 900)
    for _ in range(4):
        rig.step(0, took=lambda tokens: token_s * (tokens - 1))  # a step has one anyway
    assert rig.scheduler.admission.queue.max_wait_s == pytest.approx(wait_s)


@pytest.mark.parametrize("gone", ["a", "b"])
def test_the_lease_of_a_conversation_whose_client_has_gone_gives_way_first(gone):
    from vllm.v1.request import RequestStatus

    rig = Rig()
    for name in "ab":
        rig.serve(name, 400, tenant="t", conversation=name, lease=name, may_return=True)
    rig.scheduler.finish_requests([f"warmline.doubt:t:{gone}"], RequestStatus.FINISHED_ABORTED)
    rig.serve("flood", 500)
    assert rig.serve("b" if gone == "a" else "a", 400) >= 384 > rig.serve(gone, 400)
