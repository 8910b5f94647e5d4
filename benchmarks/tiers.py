"""vLLM's offloading connector with no memory behind it. What it keeps is real; its copies only take time."""

import heapq
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.v1.outputs import KVConnectorOutput

from warmline.scheduler.offloading import connector_settings

_CHUNK_BYTES = 4096  # the least that vLLM gives a block


def with_tiers(
    kind: Callable[..., Any],
    ram_blocks: int,
    is_ours: bool,
    vllm_config: Any,
    kv_cache_config: Any,
    **rest: Any,
) -> Any:
    """Makes a scheduler of that `kind`. Stock's tier is that of `--kv-offloading-size`."""
    size = ram_blocks * _CHUNK_BYTES
    stock = {"kv_connector_extra_config": {"cpu_bytes_to_use": size}}
    vllm_config.kv_transfer_config = KVTransferConfig(**connector_settings(size) | ({} if is_ours else stock))
    layers = [name for group in kv_cache_config.kv_cache_groups for name in group.layer_names]
    kv_cache_config.kv_cache_tensors = [SimpleNamespace(size=_CHUNK_BYTES * kv_cache_config.num_blocks)]
    # The same for vLLM 0.36.
    kv_cache_config.pipeline_stages = [SimpleNamespace(bytes_per_block=_CHUNK_BYTES, layers=layers)]
    kv_cache_config.global_kv_cache_groups = kv_cache_config.kv_cache_groups
    return kind(vllm_config=vllm_config, kv_cache_config=kv_cache_config, **rest)


class Link:
    """The worker's half of the connector. Each direction copies one job at a time, beside the steps."""

    def __init__(self, block_s: float) -> None:
        self._block_s, self.loaded_blocks = block_s, 0
        self._free_at = {True: 0.0, False: 0.0}  # for loads, and for stores
        self.jobs: list[tuple[float, int, str]] = []  # a heap: its end, its id, and the request if it loads

    def submit(self, step: Any, now: float) -> float:
        """When the step can begin: it must wait for the stores of blocks that it overwrites."""
        if not (work := step.kv_connector_metadata):
            return now
        for is_load, jobs in ((True, work.load_jobs), (False, work.store_jobs)):
            for number, job in jobs.items():
                blocks = len(job.dst_spec.block_ids)
                self._free_at[is_load] = end = max(self._free_at[is_load], now) + blocks * self._block_s
                heapq.heappush(self.jobs, (end, number, job.req_id if is_load else ""))
                self.loaded_blocks += blocks * is_load
        return max([now, *(end for end, number, _ in self.jobs if number in (work.jobs_to_flush or ()))])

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
