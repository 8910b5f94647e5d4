"""vLLM's offloading connector with no memory behind it. What it keeps is real; its copies only take time."""

import heapq
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.v1.kv_offload.base import LookupResult, Medium, OffloadPolicy
from vllm.v1.kv_offload.tiering.base import JobResult, SecondaryTierManager
from vllm.v1.outputs import KVConnectorOutput

from warmline.scheduler import versions
from warmline.scheduler.offloading import connector_settings

_CHUNK_BYTES = 4096  # the least that vLLM gives a block


def with_tiers(
    kind: Callable[..., Any], ram_blocks: int, is_ours: bool, disk: "Disk | None", **options: Any
) -> Any:
    """Makes a scheduler of that `kind`. Stock's RAM tier is that of `--kv-offloading-size`."""
    vllm_config, kv_cache_config = options["vllm_config"], options["kv_cache_config"]
    below = {"type": "SimulatedTier", "module_path": __name__, "disk": disk} if disk else None
    settings = connector_settings(ram_blocks * _CHUNK_BYTES, below)
    for ours in () if is_ours else ("offload_prompt_only", "eviction_policy", "cache_policy_module_path"):
        del settings["kv_connector_extra_config"][ours]
    vllm_config.kv_transfer_config = KVTransferConfig(**settings)
    layers = [name for group in kv_cache_config.kv_cache_groups for name in group.layer_names]
    kv_cache_config.kv_cache_tensors = [SimpleNamespace(size=_CHUNK_BYTES * kv_cache_config.num_blocks)]
    # The same for vLLM 0.36.
    kv_cache_config.pipeline_stages = [SimpleNamespace(bytes_per_block=_CHUNK_BYTES, layers=layers)]
    kv_cache_config.global_kv_cache_groups = kv_cache_config.kv_cache_groups
    return kind(**options)


class Link:
    """The worker's half of the connector. Each direction copies one job at a time, beside the steps."""

    def __init__(self, block_s: float) -> None:
        self._block_s, self.loaded_blocks = block_s, 0
        self._free_at = {True: 0.0, False: 0.0}  # for loads, and for stores
        self._deferred: dict[int, Any] = {}
        self.jobs: list[tuple[float, int, str]] = []  # a heap: its end, its id, and the request if it loads

    def begin(self, step: Any, now: float) -> float:
        """When the step can begin: it must wait for the stores of blocks that it overwrites.

        A block can be stored only once it is computed, so a step's stores begin with the next one.
        """
        if not (work := step.kv_connector_metadata):
            return now
        flushed = work.jobs_to_flush or ()
        stores = self._deferred | {
            number: job for number, job in work.store_jobs.items() if number in flushed
        }
        self._deferred = {number: job for number, job in work.store_jobs.items() if number not in flushed}
        for is_load, jobs in ((True, work.load_jobs), (False, stores)):
            for number, job in jobs.items():
                blocks = len(job.dst_spec.block_ids)
                self._free_at[is_load] = end = max(self._free_at[is_load], now) + blocks * self._block_s
                heapq.heappush(self.jobs, (end, number, job.req_id if is_load else ""))
                self.loaded_blocks += blocks * is_load
        return max([now, *(end for end, number, _ in self.jobs if number in flushed)])

    def finished(self, now: float) -> Any:
        done = []
        while self.jobs and self.jobs[0][0] <= now:
            done.append(heapq.heappop(self.jobs))
        if not done:
            return None
        jobs = OffloadingWorkerMetadata({number: 1 for _, number, _ in done})
        return KVConnectorOutput(
            finished_recving={name for *_, name in done if name}, kv_connector_worker_meta=jobs
        )


class Disk:
    """A drive that reads one job at a time. Its writes take no time."""

    def __init__(self, size: int, block_s: float, clock: Any) -> None:
        """`clock.now` is the time."""
        self.size, self.block_s, self.clock = size, block_s, clock
        self.blocks: OrderedDict[bytes, None] = OrderedDict()  # least recently used first
        self.jobs: deque[tuple[float, int]] = deque()  # each one's end, and its id


class SimulatedTier(SecondaryTierManager):
    """A `Disk` below the RAM tier."""

    medium = Medium.STORAGE

    def __init__(self, disk: Disk, **vllms: Any) -> None:
        super().__init__(**vllms)
        self._disk, self._read = disk, dict[str, set[bytes]]()

    def on_new_request(self, req_context: Any) -> Any:
        self._read[req_context.req_id] = set()
        return versions.tier_context(OffloadPolicy.REQUEST_LEVEL)

    def on_request_finished(self, req_context: Any) -> None:
        del self._read[req_context.req_id]

    def lookup(self, key: bytes, req_context: Any) -> Any:
        is_hit = key in self._disk.blocks and key not in self._read[req_context.req_id]
        return LookupResult.HIT if is_hit else LookupResult.MISS

    def submit_store(self, job: Any) -> None:
        disk = self._disk
        for key in job.keys:
            disk.blocks[key] = None
            disk.blocks.move_to_end(key)
        while len(disk.blocks) > disk.size:
            disk.blocks.popitem(last=False)
        disk.jobs.appendleft((disk.clock.now, job.job_id))

    def submit_load(self, job: Any) -> None:
        disk, keys = self._disk, job.keys if versions.materialized(job) else ()
        self._read[job.req_context.req_id].update(keys)
        begins = max(disk.clock.now, disk.jobs[-1][0] if disk.jobs else 0)
        disk.jobs.append((begins + len(keys) * disk.block_s, job.job_id))

    def get_finished_jobs(self) -> Iterator[Any]:
        while self._disk.jobs and self._disk.jobs[0][0] <= self._disk.clock.now:
            yield JobResult(self._disk.jobs.popleft()[1], True)

    def drain_jobs(self) -> None:
        """A simulation never resets its cache."""
