"""vLLM's two kinds of offloading, made to run on a CPU too and to leave nothing in /dev/shm."""

import logging
from pathlib import Path
from typing import Any

from vllm.platforms import current_platform
from vllm.v1.kv_offload.cpu.shared_offload_region import SharedOffloadRegion
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec

from warmline.scheduler import versions
from warmline.scheduler.copies import HostWorker

_HAS_OWN_WORKER = current_platform.is_cpu() and not versions.HAS_DEVICE_RUNTIMES

if current_platform.is_cpu() and versions.HAS_DEVICE_RUNTIMES:
    from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory

    DeviceRuntimeFactory.register(current_platform._enum, "warmline.scheduler.host_runtime", "HostRuntime")


class RamSpec(CPUOffloadingSpec):
    """A RAM tier alone. Its memory has no name, so it goes with the workers."""

    def get_worker(self, kv_caches: Any) -> Any:
        return HostWorker(kv_caches, self.num_chunks) if _HAS_OWN_WORKER else super().get_worker(kv_caches)


class DiskSpec(TieringOffloadingSpec):
    """A RAM tier that the scheduler maps too, to copy it to the disk."""

    def get_worker(self, kv_caches: Any) -> Any:
        # At its end a worker would complain that the name is gone.
        logging.getLogger(SharedOffloadRegion.__module__).addFilter(lambda one: "unlink" not in one.msg)
        if not _HAS_OWN_WORKER:
            return super().get_worker(kv_caches)
        rank = 0 if self.replicated_layout else self.config.parallel.rank
        sizes = self.kv_bytes_per_chunk, self.cpu_page_size_per_worker
        region = SharedOffloadRegion(self.config.engine_id, self.num_chunks, rank, *sizes)
        return HostWorker(kv_caches, self.num_chunks, region)

    def get_manager(self) -> Any:
        """The scheduler maps it last. With no name, the memory is freed however the server ends."""
        manager, region = super().get_manager(), Path(self._scheduler_mmap.mmap_path)
        for path in region.parent.glob(f"{region.name}*"):
            path.unlink(missing_ok=True)
        return manager
