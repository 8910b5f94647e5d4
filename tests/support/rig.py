"""Our scheduler on vLLM's real classes, stepped by hand."""

from collections import deque
from functools import partial
from itertools import count

from warmline.scheduler.hints import Hints
from warmline.scheduler.settings import Settings

BLOCK, BLOCKS = 16, 64


def layers(block):
    from vllm.v1 import kv_cache_interface as specs
    from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager

    from warmline.benchmarks.weightless import attention
    from warmline.scheduler import versions

    if versions.HAS_CACHE_SPECS:
        sliding = attention(block, specs.SlidingWindowSpec, sliding_window=48)
    else:
        sliding = SlidingWindowManager.layer_config(attention(block).spec, sliding_window=48)
    return {"full": attention(block), "sliding": sliding, "mamba": versions.recurrent_layer(block)}


class Rig:
    """An asynchronous scheduler plans a step before the last one's result is in.

    `offload` and `disk` are in blocks. With a larger `block`, hits still land on multiples of `BLOCK`.
    """

    def __init__(
        self,
        spec="full",
        is_async=False,
        blocks=BLOCKS,
        step_tokens=128,
        offload=0,
        disk=0,
        settings=(),
        block=BLOCK,
        **options,
    ):
        from warmline.benchmarks import weightless
        from warmline.benchmarks.tiers import Disk, Link, with_tiers
        from warmline.scheduler.adapter import WarmlineScheduler

        kinds = layers(block)
        self.weightless, self.now, self.is_async = weightless, 0.0, is_async
        kind = partial(WarmlineScheduler, settings=Settings(**dict(settings)), clock=lambda: self.now)
        kind = (
            partial(with_tiers, kind, offload, True, Disk(disk, 0, self) if disk else None)
            if offload
            else kind
        )
        self.link = Link(block_s=0)
        specs = [kinds[name] for name in spec.split(" and ")]
        self.scheduler = weightless.make_scheduler(
            kind, specs, blocks, step_tokens, BLOCK * (block > BLOCK), async_scheduling=is_async, **options
        )
        self.flying, self.names, self.cached = deque(), count(), {}

    def add(self, text, tokens, output=2, shared=1 << 20, priority=0, **hints):
        """Its first `shared` tokens are those of every request with the same `text`."""
        hashes = [f"{text} {at}".encode() for at in range(min(tokens + output, shared) // BLOCK)]
        request = self.weightless.make_request(
            str(next(self.names)), tokens, output, hashes, BLOCK, Hints(**hints), priority
        )
        self.scheduler.add_request(request)
        return request

    def step(self, seconds=0.05, took=lambda tokens: 0):
        """`seconds` pass before it."""
        self.now += seconds
        step = self.scheduler.schedule()
        self.now += took(step.total_num_scheduled_tokens)
        self.cached |= {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
        output = self.weightless.sampled(self.scheduler, step)
        output.kv_connector_output = self.link.finished(self.link.begin(step, self.now))
        self.flying.append((step, output))
        self.land(keep=self.is_async)
        return step

    def land(self, keep=0):
        while len(self.flying) > keep:
            self.scheduler.update_from_output(*self.flying.popleft())

    def drain(self):
        for _ in range(3000):
            self.step(1)
            if not self.scheduler.has_requests():
                return self.land()
        raise AssertionError("a request never ends")

    def serve(self, *args, **options):
        request = self.add(*args, **options)
        self.drain()
        return self.cached[request.request_id]
