"""Lets the offloading worker of vLLM 0.36 run on a CPU: the copies that a GPU would make are `memmove`s."""

import ctypes
import time
from typing import Any

import numpy as np
from vllm.v1.kv_offload.cpu.engines.base import CopyBatch, CopyEngine, CopyStream
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities


class _Stream(CopyStream):
    """Copies that are over when they have been submitted, so there is nothing to wait for."""

    _seconds = 0.0

    def submit(self, batch: Any, num_ops: int) -> None:
        began, columns = time.monotonic(), (batch.dst_ptrs, batch.src_ptrs, batch.sizes)
        for arguments in zip(*(column[:num_ops].tolist() for column in columns), strict=True):
            ctypes.memmove(*arguments)
        self._seconds = time.monotonic() - began

    def done(self) -> bool:
        return True

    def elapsed_seconds(self) -> float:
        return self._seconds

    def wait_for(self, *_: Any) -> None:
        pass

    wait_for_compute = make_compute_wait = synchronize = abort = wait_for


class _Engine(CopyEngine):
    """One direction's streams."""

    def __init__(self, device_to_cpu: bool) -> None:
        self.device_to_cpu = device_to_cpu

    def new_stream(self) -> _Stream:
        return _Stream()

    def new_batch(self, num_ops: int) -> Any:
        return CopyBatch(*(np.empty(num_ops, kind) for kind in (np.uint64, np.uint64, np.int64)))


class HostRuntime(DeviceRuntime):
    """The CPU as a device to offload from."""

    capabilities = RuntimeCapabilities(cpu_offload=True, shared_region=True)

    def create_copy_engine(self, *, device_to_cpu: bool, **_: Any) -> _Engine:
        return _Engine(device_to_cpu)
