"""Our scheduler on vLLM's real classes, stepped by hand."""

from collections import deque
from functools import partial
from itertools import count
from types import SimpleNamespace

from warmline.scheduler.hints import Hints
from warmline.scheduler.settings import Settings

BLOCK, BLOCKS = 16, 64


def with_cpu_tier(kind, vllm_config, kv_cache_config, **options):
    """The scheduler's half of vLLM's offloading. The worker's half needs a GPU; `transferred` plays it."""
    from vllm.config import KVTransferConfig

    vllm_config.kv_transfer_config = KVTransferConfig(
        kv_connector="OffloadingConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"cpu_bytes_to_use": 1 << 22},
    )
    kv_cache_config.kv_cache_tensors = [SimpleNamespace(size=4096 * kv_cache_config.num_blocks)]
    # The same for vLLM 0.36.
    kv_cache_config.pipeline_stages = [SimpleNamespace(bytes_per_block=4096, layers=["layer0"])]
    kv_cache_config.global_kv_cache_groups = kv_cache_config.kv_cache_groups
    return kind(vllm_config=vllm_config, kv_cache_config=kv_cache_config, **options)


def transferred(jobs):
    from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
    from vllm.v1.outputs import KVConnectorOutput

    done = OffloadingWorkerMetadata(dict.fromkeys([*jobs.load_jobs, *jobs.store_jobs], 1))
    loaded = {job.req_id for job in jobs.load_jobs.values()}
    return KVConnectorOutput(finished_recving=loaded, kv_connector_worker_meta=done)


def layers():
    import torch
    from vllm.v1 import kv_cache_interface as specs
    from vllm.v1.core.single_type_kv_cache_manager import MambaManager, SlidingWindowManager

    from warmline.benchmarks.weightless import attention
    from warmline.scheduler import versions

    state = {"block_size": BLOCK, "shapes": ((1, 1),), "dtypes": (torch.float32,)}
    if versions.HAS_CACHE_SPECS:
        sliding = attention(BLOCK, specs.SlidingWindowSpec, sliding_window=48)
        mamba = specs.MambaSpec(**state, mamba_cache_mode="align")
    else:
        sliding = SlidingWindowManager.layer_config(attention(BLOCK).spec, sliding_window=48)
        mamba = MambaManager.layer_config(specs.MambaSpec(**state), enable_prefix_caching=True)
    return {"full": attention(BLOCK), "sliding": sliding, "mamba": mamba}


class Rig:
    """An asynchronous scheduler plans a step before the last one's result is in."""

    def __init__(
        self,
        spec="full",
        is_async=False,
        blocks=BLOCKS,
        step_tokens=128,
        offload=False,
        settings=(),
        **options,
    ):
        from warmline.benchmarks import weightless
        from warmline.scheduler.adapter import WarmlineScheduler

        kinds = layers()
        self.weightless, self.now, self.is_async = weightless, 0.0, is_async
        kind = partial(WarmlineScheduler, settings=Settings(**dict(settings)), clock=lambda: self.now)
        kind = partial(with_cpu_tier, kind) if offload else kind
        specs = [kinds[name] for name in spec.split(" and ")]
        self.scheduler = weightless.make_scheduler(
            kind, specs, blocks, step_tokens, async_scheduling=is_async, **options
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
        output.kv_connector_output = step.kv_connector_metadata and transferred(step.kv_connector_metadata)
        self.flying.append((step, output))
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
