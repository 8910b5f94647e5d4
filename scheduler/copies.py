"""Copies blocks to the RAM tier and back on a CPU, for vLLM 0.32, whose own worker needs a GPU."""

import time
from itertools import accumulate, pairwise
from typing import Any

import torch
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult


class HostWorker(OffloadingWorker):
    """The worker's half of the connector. A copy is over when it has been submitted."""

    def __init__(self, caches: Any, chunks: int, region: Any = None) -> None:
        """`region` is the shared memory, if the scheduler needs to see it."""
        self._groups, self._region = caches.group_data_refs, region
        sizes = [one.page_size_bytes for one in caches.tensors]
        self._device = [one.tensor.view(torch.int8).view(-1, one.page_size_bytes) for one in caches.tensors]
        self._ram = [
            region.create_next_worker_view(size) if region else torch.empty(chunks, size, dtype=torch.int8)
            for size in sizes
        ]
        self._finished: list[Any] = []

    def submit_store(self, job_id: int, blocks: Any, chunks: Any) -> bool:
        return self._copy(job_id, blocks.group_sizes, (self._device, blocks), (self._ram, chunks))

    def submit_load(self, job_id: int, chunks: Any, blocks: Any) -> bool:
        return self._copy(job_id, blocks.group_sizes, (self._ram, chunks), (self._device, blocks))

    def _copy(self, job_id: int, counts: list[int], source: tuple[Any, Any], target: tuple[Any, Any]) -> bool:
        """Each side is its tensors, and the job's rows in them. `counts` are the rows of each group."""
        began, size = time.monotonic(), 0
        for layers, (start, end) in zip(self._groups, pairwise(accumulate(counts, initial=0)), strict=True):
            read, written = (torch.tensor(rows.block_ids[start:end]).long() for _, rows in (source, target))
            for layer in layers:
                at, used = layer.tensor_idx, layer.page_size_bytes
                target[0][at][written, :used] = source[0][at][read, :used]
                size += used * (end - start)
        self._finished.append(TransferResult(job_id, True, size, time.monotonic() - began))
        return True

    def get_finished(self) -> list[Any]:
        finished, self._finished = self._finished, []
        return finished

    def wait(self, job_ids: set[int]) -> None:
        """Nothing is ever under way."""
