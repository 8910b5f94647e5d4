"""Sizes the cache's tiers in RAM and on disk, and turns them on in vLLM's arguments."""

import logging
import os
import platform
import shutil
from argparse import Namespace
from dataclasses import dataclass, fields
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import vllm
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.utils.cpu_resource_utils import get_cgroup_memory_limit

from warmline.scheduler.offloading import connector_settings
from warmline.server.config import DiskSettings
from warmline.server.turn import digest

GIB = 1 << 30
SHM = Path("/dev/shm")
_OWN = 8 * GIB  # that a worker needs of the host's memory besides
_SHM_OWN = GIB  # that vLLM's queues and NCCL need of /dev/shm
_LEAST, _MOST = 4 * GIB, 256 * GIB  # for a worker. Less isn't worth the copies, and more takes long to pin
# vLLM's flags that can't change what a block holds. Any other does, until it is known not to.
_HARMLESS = """served_model_name gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks_override
    max_num_seqs max_num_batched_tokens long_prefill_token_threshold scheduling_policy shutdown_timeout
    kv_offloading_size disable_log_stats enable_log_requests logging_config otlp_traces_endpoint hf_token
    allowed_media_domains allowed_local_media_path""".split()
_HARMLESS_VARIABLES = ("VLLM_LOGGING", "VLLM_API_KEY", "VLLM_HOST_IP", "VLLM_PORT", "VLLM_CACHE_ROOT")

logger = logging.getLogger("vllm.warmline")


@dataclass(frozen=True)
class Host:
    """What the machine allows, in bytes."""

    available: int
    cgroup: int | None
    shm: int
    gpus: int  # also those that this process can't use

    @classmethod
    def here(cls) -> "Host":
        shm = shutil.disk_usage(SHM).free if SHM.is_dir() else 0
        gpus = len(list(Path("/proc/driver/nvidia/gpus").glob("*")))
        return cls(psutil.virtual_memory().available, get_cgroup_memory_limit(), shm, gpus)

    def room(self, workers: int) -> tuple[int, str]:
        """For all tiers of this server, and what bounds that. The other GPUs' servers need theirs too."""
        share, own = min(workers / max(self.gpus, 1), 1), workers * _OWN
        memory = {"the host's free memory": share * self.available, "the cgroup's limit": self.cgroup}
        bounds = {name: min(size / 2, size - own) for name, size in memory.items() if size is not None}
        bounds |= {f"the size of {SHM}": self.shm - _SHM_OWN, "the most by default": workers * _MOST}
        name = min(bounds, key=bounds.__getitem__)
        return max(int(bounds[name]), 0), name


def add_tiers(args: Namespace, disk: DiskSettings, folder: Path, model: Any, is_on_one_host: bool) -> None:
    """`folder` is the disk tier's. `model` is vLLM's `ModelConfig`, if that could be read."""
    asked = args.kv_offloading_size
    if asked is not None and not 0 <= asked < 1 << 20:
        raise SystemExit(f"warmline: --kv-offloading-size: {asked:g} is not a size in GiB")
    if args.kv_transfer_config or args.kv_offloading_backend != "native":
        if disk.size_gib:
            raise SystemExit("warmline: --kv-disk-size can't be used beside a KV connector of your own")
        args.kv_offloading_size = asked or None
        return
    args.kv_offloading_size = None  # vLLM would put its own tier in place of ours
    try:
        ram = _ram_bytes(args, asked, bool(disk.size_gib), model, is_on_one_host)
    except _NoTier as reason:
        if asked or disk.size_gib:
            flag = "--kv-offloading-size" if asked else "--kv-disk-size needs a RAM tier"
            raise SystemExit(f"warmline: {flag}: {reason}") from None
        logger.info("There is no RAM tier, since %s.", reason)
        return
    on_disk = None
    if disk.size_gib:
        args.warmline_settings = _settings(args)
        on_disk = {
            "folder": str(folder / "blocks"),
            "limit_bytes": disk.block_bytes // _engines(args),
            "model": [args.model, args.download_dir, args.revision, args.load_format == "dummy"],
            "settings": args.warmline_settings,
        }
    args.kv_transfer_config = KVTransferConfig(**connector_settings(ram, on_disk))
    below = f", and {disk.size_gib:g} GiB on disk in {folder}" if disk.size_gib else ""
    logger.info("The cache has %.3g GiB in RAM for each engine%s.", ram / GIB, below)


class _NoTier(Exception):
    """Why there can't be one."""


def _ram_bytes(args: Namespace, asked: float | None, has_disk: bool, model: Any, is_on_one_host: bool) -> int:
    """For each data-parallel engine, as vLLM's flag counts it."""
    if asked == 0:
        raise _NoTier("--kv-offloading-size is 0")
    if obstacle := _obstacle(args, model):
        raise _NoTier(obstacle)
    host, engines = Host.here(), _engines(args)
    if asked:
        memory = min(host.available, host.cgroup or host.available)
        uses_shm = has_disk or not current_platform.is_cpu()
        for name, size in {"memory": memory, str(SHM): host.shm if uses_shm else memory}.items():
            if is_on_one_host and asked * GIB * engines > size:
                raise _NoTier(f"it needs {asked * engines:g} GiB, and {name} has {size / GIB:.1f} free")
        return int(asked * GIB)
    if not is_on_one_host:
        raise _NoTier("the other hosts' memory isn't known. --kv-offloading-size sets one")
    if not (has_disk or _has_own_memory()):
        raise _NoTier("the device may share the host's memory. --kv-offloading-size sets one")
    workers = engines * args.tensor_parallel_size * args.pipeline_parallel_size
    size, bound = host.room(workers)
    if current_platform.is_cpu():
        size = min(size, _LEAST * workers)  # it only leads to the disk
    elif size < _LEAST * workers and not has_disk:
        size = 0
    if not size:
        raise _NoTier(f"{bound} leaves no room for one. In Docker, raise --shm-size and --memory")
    logger.info("The RAM tier's size is bound by %s. --kv-offloading-size sets another.", bound)
    return size // engines


def _has_own_memory() -> bool:
    """To ask whether a GPU is integrated would start CUDA in this process. All such are beside ARM cores."""
    return bool(current_platform.is_cuda()) and platform.machine() == "x86_64"


def _engines(args: Namespace) -> int:
    return int(args.data_parallel_size_local or args.data_parallel_size)


def _obstacle(args: Namespace, model: Any) -> str:
    """With these vLLM refuses a connector, or the tier would have nothing to keep."""
    if not args.enable_prefix_caching:
        return "prefix caching is off"
    if model and (model.is_encoder_decoder or model.is_diffusion or model.runner_type != "generate"):
        return "the model is of a kind that has no use for one"
    if args.enable_sleep_mode or getattr(args.attention_config, "hisparse_config", None):
        return "sleep mode or HiSparse is on"
    is_expanding = "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
    if is_expanding and not getattr(args, "enable_cumem_allocator", False):
        return "PYTORCH_CUDA_ALLOC_CONF has expandable_segments, which needs --enable-cumem-allocator"
    return ""


def _settings(args: Namespace) -> str:
    """A hash of all but the weights that could change a block or a prompt's tokens."""
    names = sorted({one.name for one in fields(AsyncEngineArgs)}.difference(_HARMLESS))
    flags = [f"{name}={getattr(args, name, None)!r}" for name in names]
    variables = sorted(
        f"{name}={value}"
        for name, value in os.environ.items()
        if name.startswith("VLLM_") and not name.startswith(_HARMLESS_VARIABLES)
    )
    device = "cpu" if current_platform.is_cpu() else current_platform.get_device_name()
    versions = [vllm.__version__, *map(version, ("torch", "transformers", "warmline"))]
    return digest(*flags, *variables, device, *versions).hex()
