"""The tier on disk, below the RAM tier of vLLM's offloading connector.

vLLM's own has no bound and no checksum, and would load the blocks of other weights.
"""

import logging
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any

from vllm.v1.kv_offload.base import LookupResult, Medium, OffloadPolicy
from vllm.v1.kv_offload.tiering.base import JobResult, SecondaryTierManager

from warmline.scheduler import versions
from warmline.scheduler.files import Files
from warmline.scheduler.weights import model_files, samples

_READERS = 8
_BACKLOG = 0.25  # of the RAM tier, which may wait to be written. It can't be evicted meanwhile
_LOADABLE = 0.9  # of the RAM tier, through which a history must pass whole

logger = logging.getLogger("vllm.warmline")


@dataclass
class _Request:
    """A request whose blocks may be read and written."""

    owner: str  # empty once its conversation is deleted
    read: set[bytes] = field(default_factory=set)  # a second time would mean that RAM can't hold them


@dataclass
class _Job:
    """A copy that has been submitted."""

    keys: Sequence[bytes]
    tasks: list[Future[bool]]  # a load has one for each key, and a store one for all
    is_load: bool
    blocks: int  # that it copies
    began: float = field(default_factory=time.monotonic)


class DiskTier(SecondaryTierManager):
    """A file for each block, in the folder of the conversation that first wrote it."""

    medium = Medium.STORAGE

    def __init__(self, folder: str, limit_bytes: int, model: list[Any], settings: str, **vllms: Any) -> None:
        """`model` has the arguments of `model_files`, and `settings` stands for the flags and versions."""
        super().__init__(**vllms)
        config = self._offloading_spec.config
        self._rows = self._primary_kv_view.cast("B")
        self._chunks = len(self._primary_kv_view)
        self._prefix = _fingerprint(model, settings, config.groups, config.kv_cache_layout, len(self._row(0)))
        self._files = Files(Path(folder), limit_bytes, config.parallel.data_parallel_index)
        self.chunks = limit_bytes // self.block_size_bytes
        self.longest = 0  # tokens that fit in RAM, which `Tier` sets
        self._writer, self._readers = ThreadPoolExecutor(1), ThreadPoolExecutor(_READERS)
        self._requests: dict[str, _Request] = {}
        self._jobs: dict[int, _Job] = {}
        self._writing: set[bytes] = set()

    def add(self, request_id: str, owner: str) -> None:
        """Any other request passes the disk by."""
        self._requests[request_id] = _Request(owner)

    def forget(self, owner: str) -> None:
        for request in self._requests.values():
            request.owner = "" if request.owner == owner else request.owner
        self._writer.submit(self._files.forget, owner)

    def clear(self) -> None:
        self._writer.submit(lambda: self._files.drop(self._files.names())).result()

    def on_new_request(self, req_context: Any) -> Any:
        """Each turn offers all its blocks, so what was evicted, lost or passed over is written again."""
        return versions.tier_context(OffloadPolicy.REQUEST_LEVEL)

    def on_request_finished(self, req_context: Any) -> None:
        self._requests.pop(req_context.req_id, None)

    def lookup(self, key: bytes, req_context: Any) -> Any:
        request = self._requests.get(req_context.req_id)
        fits = (req_context.get_offload_key_position(key) or 0) <= _LOADABLE * self.longest
        is_hit = request and fits and key not in request.read and self._name(key) in self._files
        return LookupResult.HIT if is_hit else LookupResult.MISS

    def submit_store(self, job: Any) -> None:
        request, names = self._requests.get(job.req_context.req_id), [*map(self._name, job.keys)]
        self._files.touch(names)
        lacking = [
            (key, chunk)
            for key, name, chunk in zip(job.keys, names, job.chunk_ids, strict=True)
            if name not in self._files and key not in self._writing
        ]
        # From the head, since what a full disk or a kill cuts short is then still of use.
        new = dict(sorted(lacking, key=lambda pair: job.req_context.get_offload_key_position(pair[0]) or 0))
        if not (request and request.owner and new) or len(self._writing) > _BACKLOG * self._chunks:
            self._jobs[job.job_id] = _Job((), [], False, 0)
            return
        self._writing.update(new)
        task = self._writer.submit(self._write, request.owner, new)
        self._jobs[job.job_id] = _Job([*new], [task], False, len(new))

    def submit_load(self, job: Any) -> None:
        pairs = [*zip(job.keys, job.chunk_ids, strict=True)] if versions.materialized(job) else []
        if request := self._requests.get(job.req_context.req_id):
            request.read.update(key for key, _ in pairs)
        tasks = [self._readers.submit(self._read, *pair) for pair in pairs]
        self._jobs[job.job_id] = _Job([key for key, _ in pairs], tasks, True, len(pairs))

    def get_finished_jobs(self) -> Iterator[Any]:
        for number, job in list(self._jobs.items()):
            if not all(task.done() for task in reversed(job.tasks)):
                continue
            del self._jobs[number]
            done = [task.result() for task in job.tasks]
            if not job.is_load:
                self._writing.difference_update(job.keys)
            read = [key for key, is_read in zip(job.keys, done, strict=False) if job.is_load and is_read]
            seconds, size = time.monotonic() - job.began, job.blocks * self.block_size_bytes
            yield JobResult(number, all(done), None if all(done) else read or None, seconds, size or None)

    def drain_jobs(self) -> None:
        wait([task for job in self._jobs.values() for task in job.tasks])

    def shutdown(self) -> None:
        self._writer.shutdown()
        self._readers.shutdown()
        self._rows.release()
        self._files.close()

    def _write(self, owner: str, chunks: dict[bytes, int]) -> bool:
        return all(self._files.write(owner, self._name(key), self._row(at)) for key, at in chunks.items())

    def _read(self, key: bytes, chunk: int) -> bool:
        data = self._files.read(self._name(key))
        if data is None or len(data) != self.block_size_bytes:
            logger.warning("A block of the disk tier is damaged or gone, and will be computed again")
            return False
        self._row(chunk)[:] = data
        return True

    def _row(self, chunk: int) -> memoryview:
        return self._rows[int(chunk) * self.block_size_bytes :][: self.block_size_bytes]

    def _name(self, key: bytes) -> str:
        """So the blocks of another model are never looked up, and in time are evicted."""
        return self._prefix + key.hex()


def _fingerprint(model: list[Any], *settings: object) -> str:
    """The engine has its weights by now. A file's time tells of a change that its samples miss."""
    if not (files := model_files(*model)):
        raise ValueError(f"--kv-disk-size: the weights of {model[0]} aren't in files here to be told apart")
    state = sha256(repr([settings, [file.stat().st_mtime_ns for file in files]]).encode())
    for file in files:
        state.update(b"".join(samples(file)))
    return state.hexdigest()[:32]
