"""Our scheduler on vLLM's real classes and block pool."""

from collections import deque
from functools import partial
from itertools import count

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from warmline.scheduler.hints import Hints
from warmline.scheduler.settings import Settings

pytestmark = pytest.mark.slow

BLOCK, BLOCKS = 16, 64
SPECS = ["full", "sliding", "full and sliding", "full and mamba"]


class Rig:
    """An asynchronous scheduler plans a step before the last one's result is in."""

    def __init__(self, spec="full", is_async=False, blocks=BLOCKS, step_tokens=128, **options):
        import torch
        from vllm.v1.kv_cache_interface import MambaSpec, SlidingWindowSpec

        from warmline.benchmarks import weightless
        from warmline.scheduler.adapter import WarmlineScheduler

        kinds = {
            "full": weightless.attention(BLOCK),
            "sliding": weightless.attention(BLOCK, SlidingWindowSpec, sliding_window=48),
            "mamba": MambaSpec(
                block_size=BLOCK, shapes=((1, 1),), dtypes=(torch.float32,), mamba_cache_mode="align"
            ),
        }
        self.weightless, self.now, self.is_async = weightless, 0.0, is_async
        kind = partial(WarmlineScheduler, settings=Settings(), clock=lambda: self.now)
        specs = [kinds[name] for name in spec.split(" and ")]
        self.scheduler = weightless.make_scheduler(
            kind, specs, blocks, step_tokens, async_scheduling=is_async, **options
        )
        self.flying, self.names, self.cached = deque(), count(), {}

    def add(self, text, tokens, output=2, shared=1 << 20, priority=0, **hints):
        """Its first `shared` tokens are those of every request with the same `text`."""
        hashes = [f"{text} {at}".encode() for at in range(min(tokens, shared) // BLOCK)]
        request = self.weightless.make_request(
            str(next(self.names)), tokens, output, hashes, BLOCK, Hints(**hints), priority
        )
        self.scheduler.add_request(request)
        return request

    def step(self, seconds=0.05):
        self.now += seconds
        step = self.scheduler.schedule()
        self.cached |= {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
        self.flying.append((step, self.weightless.sampled(self.scheduler, step)))
        self.land(keep=self.is_async)
        return step

    def land(self, keep=0):
        while len(self.flying) > keep:
            self.scheduler.update_from_output(*self.flying.popleft())

    def drain(self):
        for _ in range(3000):
            self.step(1)
            if not self.scheduler.has_unfinished_requests():
                return self.land()
        raise AssertionError("a request never ends")

    def serve(self, *args, **options):
        request = self.add(*args, **options)
        self.drain()
        return self.cached[request.request_id]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("spec", SPECS)
def test_no_block_leaks_and_every_request_ends(spec, is_async):
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.request import RequestStatus

    preemptions = []

    class Traffic(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.rig, self.requests, self.last = Rig(spec, is_async, policy="priority"), [], {}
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
            self.rig.land()
            assert self.rig.scheduler.reset_prefix_cache(reset_running_requests=True)

        def teardown(self):
            self.rig.drain()
            self.rig.step(4000)
            self.rig.land()
            preemptions.extend(request.num_preemptions for request in self.requests)
            assert all(request.is_finished() for request in self.requests)
            assert self.rig.scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == BLOCKS
            assert len(self.rig.scheduler.admission.leases) == len(self.rig.scheduler.admission.lineup) == 0

    run_state_machine_as_test(Traffic, settings=settings(max_examples=25, stateful_step_count=25))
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
