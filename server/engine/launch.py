"""Starts vLLM's own server, with Warmline in it or, for comparison, without."""

import atexit
import logging
import os
import sys
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

from warmline.scheduler.settings import Settings
from warmline.server.api.recorder import Recorder
from warmline.server.api.responses_store import ResponseStore
from warmline.server.config import Config, SpeculateMode, data_folder
from warmline.server.context.store import Store
from warmline.server.context.workspace.files import Workspaces
from warmline.server.database import StoreError
from warmline.server.engine import signals
from warmline.server.engine.installation import gpu_problem, installation_problem, switching_to
from warmline.server.engine.reaper import reaping
from warmline.server.engine.restart import Suspect, restart, suspect_of, turned_off
from warmline.server.engine.summary import quieten
from warmline.server.tenants import Tenants

if TYPE_CHECKING:
    from warmline.server.engine.renderers import VllmRenderer
    from warmline.server.engine.selftest import SelfTestError

CPU_MODEL = "ibm-granite/granite-4.0-350m"
GPU_MODEL = "Qwen/Qwen3-8B"
CPU_CACHE_BYTES = 4 << 30
DRAIN_SECONDS = 25  # within the 30 s that Kubernetes gives
IDLE_SECONDS = 620  # for a connection, which must outlast the 600 s of the most patient balancers

logger = logging.getLogger("vllm.warmline")


def serve(
    argv: Sequence[str], config: Config | None, data_dir: Path | None = None, record: Path | None = None
) -> None:
    """`argv` is for vLLM. Without a config this is stock vLLM, with the same defaults."""
    if problem := installation_problem():
        raise SystemExit(f"warmline: {problem}")
    environment = dict(os.environ)
    if config and not {"-h", "--help"} & {flag.partition("=")[0] for flag in argv}:
        quieten(argv)
    if config and Suspect.TIERS in turned_off():
        config = config.model_copy(update={"disk": config.disk.model_copy(update={"size_gib": 0})})
        argv = [*argv, "--kv-offloading-size=0"]
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    if data_dir:
        os.environ.setdefault("VLLM_CACHE_ROOT", str(data_dir / "vllm"))
    if config:
        os.environ.setdefault("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", str(IDLE_SECONDS))
        # Naming one plugin turns the others off, so name those that vLLM would have loaded.
        groups = entry_points().groups - {"vllm.endpoint_plugins"}
        others = [
            point.name for group in groups if group.startswith("vllm.") for point in entry_points(group=group)
        ]
        os.environ["VLLM_PLUGINS"] = os.environ.get("VLLM_PLUGINS", ",".join(others)) + ",warmline"

    import uvloop

    from warmline.scheduler import versions

    if config and (warning := versions.untested_warning()):
        logger.warning(warning)
    args = _arguments(argv, config.speculate if config else None)
    if config and not args.headless:
        args.warmline_data = data_folder(data_dir)
        args.warmline_files = _files(config, args.warmline_data, record)
        try:
            args.warmline_tenants = Tenants(config, api_keys(args))
        except ValueError as error:
            raise SystemExit(f"warmline: {error}") from None
    if config:
        from warmline.server.engine.speculation import speculation_flags, without_corpus

        args.warmline_speculates = bool(speculation_flags(args))
        without_corpus(args, bool(config.tenants or api_keys(args)))
        _add_tiers(args, config, data_folder(data_dir))
    engine_id = args.kv_transfer_config.engine_id if args.kv_transfer_config else ""
    with tempfile.TemporaryDirectory(prefix="warmline-") as folder, reaping(Path(folder), engine_id):
        if config:
            _install(args, config, Path(folder))
        if args.headless:  # engines or workers for a server on another node
            from vllm.entrypoints.cli.serve import run_headless

            return run_headless(args)
        failure = uvloop.run(_run(args, expect_plugin=config is not None))
    if failure:
        if suspect := suspect_of(failure.check, args):
            restart(suspect, failure.finding, environment)
        raise SystemExit(f"warmline: {failure}")
    if config and not args.warmline_drain.was_asked:
        raise SystemExit("warmline: the engine died. The log above has the cause.")


def _add_tiers(args: Namespace, config: Config, data: Path) -> None:
    """Our own connector talks to no other host and is no bar to speculation, so it is added last."""
    from warmline.server.engine.tiers import add_tiers

    folder = args.warmline_disk = config.disk.folder or data / "cache"
    if config.disk.size_gib:
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise SystemExit(f"warmline: --kv-disk-size: {folder}: {error.strerror}") from None
    add_tiers(args, config.disk, folder, vars(args).pop("warmline_model", None), is_on_one_host(args))


def api_keys(args: Namespace) -> list[str]:
    return [key for key in args.api_key or [os.environ.get("VLLM_API_KEY")] if key]


def _files(
    config: Config, folder: Path, record: Path | None
) -> tuple[Store, Workspaces, ResponseStore, Recorder | None]:
    """Opened before the model is loaded, so that a fault is found at once."""
    store, responses = Store(folder / "store.sqlite", config.store), ResponseStore(folder, config)
    for one in (store, responses):
        atexit.register(one.close)  # by then its threads have ended
        try:
            one.check()
        except StoreError as error:
            raise SystemExit(f"warmline: {one.path}: {error}") from None
    try:
        recorder = Recorder(record) if record else None
    except OSError as error:
        raise SystemExit(f"warmline: --record {record}: {error.strerror}") from None
    return store, Workspaces(folder / "workspaces", config.workspaces), responses, recorder


def _arguments(argv: Sequence[str], speculate: SpeculateMode | None = None) -> Namespace:
    from vllm.logger import configure_logging_from_args
    from vllm.platforms import current_platform
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from warmline.scheduler import versions

    if current_platform.is_unspecified():
        raise SystemExit(f"warmline: vLLM found no GPU. To serve on the CPU, {switching_to('cpu')}.")
    parser = versions.cli_args().make_arg_parser(FlexibleArgumentParser(prog="warmline serve"))
    parser.set_defaults(**versions.flag_defaults())
    parser.set_defaults(
        host="127.0.0.1", model=GPU_MODEL, enable_prompt_tokens_details=True, enable_prefix_caching=True
    )
    # By vLLM's defaults any web page may read from the server, and a signal drops the open requests.
    parser.set_defaults(allowed_origins=[], shutdown_timeout=DRAIN_SECONDS)
    if current_platform.is_cpu():
        parser.set_defaults(
            model=CPU_MODEL, enforce_eager=True, block_size=32, kv_cache_memory_bytes=CPU_CACHE_BYTES
        )
    args = parser.parse_args(list(argv))
    if current_platform.is_cuda() and (problem := gpu_problem()):
        raise SystemExit(f"warmline: {problem}")
    if current_platform.is_cpu():
        workers = args.data_parallel_size * args.tensor_parallel_size * args.pipeline_parallel_size
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        os.environ.setdefault("OMP_NUM_THREADS", str(max(len(os.sched_getaffinity(0)) // max(workers, 1), 1)))
    args.model = args.model_tag or args.model
    if (args.api_server_count or 1) > 1 or getattr(args, "grpc", False):
        raise SystemExit("warmline: the ledger lives in one HTTP process; drop --grpc and --api-server-count")
    args.api_server_count = 0 if args.headless else None
    if is_on_one_host(args):
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")  # the workers' own sockets stay on loopback too
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    configure_logging_from_args(args)
    _fit_to_model(args, speculate)
    versions.cli_args().validate_parsed_serve_args(args)
    return args


def is_on_one_host(args: Namespace) -> bool:
    """Whether no other host needs to reach the engine: no further node, connector or subscriber."""
    talks = any(
        value for name, value in vars(args).items() if name.endswith(("_transfer_config", "_events_config"))
    )
    launchers = {args.distributed_executor_backend, args.data_parallel_backend}
    has_peers = args.nnodes > 1 or args.headless or args.data_parallel_address
    return not (talks or has_peers or launchers & {"ray", "external_launcher"})


def _fit_to_model(args: Namespace, speculate: SpeculateMode | None) -> None:
    from vllm.platforms import current_platform

    from warmline.server.engine.parsers import choose_parsers
    from warmline.server.engine.renderers import without_weights

    try:
        renderer = without_weights(args)
    except (OSError, ValueError) as error:  # vLLM will report it in full
        logger.warning("Found no renderer to choose parsers by: %s", error)
        return
    choose_parsers(args, renderer)
    if speculate:
        args.warmline_model = renderer.inner.model_config
        _choose_speedups(args, speculate, renderer.inner.model_config)
    if current_platform.is_cpu() and args.dtype == "auto" and not renderer.inner.model_config.is_hybrid:
        args.dtype = _cpu_dtype()


def _choose_speedups(args: Namespace, speculate: SpeculateMode, model: Any) -> None:
    from warmline.server.engine.hybrid import fit_hybrid, room_on_gpu
    from warmline.server.engine.speculation import choose_speculation, speculation_flags

    room, off = room_on_gpu(args, model), turned_off()
    for suspect, finding in off.items():
        logger.warning("Serving without %s, since the self-test found that %s.", suspect, finding)
    if Suspect.SPECULATION in off:
        vars(args).update(dict.fromkeys(speculation_flags(args)))
    else:
        choose_speculation(args, speculate, model, room)
    fit_hybrid(args, model, room)
    if Suspect.FINE_HITS in off:
        args.prefix_match_unit = None


def _cpu_dtype() -> str:
    """bfloat16 is several times slower on a CPU that emulates it, but recurrent layers refuse float32."""
    import torch

    return (
        "auto"
        if any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)
        else "float32"
    )


def renderer_of(argv: Sequence[str]) -> "tuple[VllmRenderer, Namespace]":
    """For commands that start no server. `argv` is a model and vLLM's flags."""
    if problem := installation_problem():
        raise SystemExit(f"warmline: {problem}")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from warmline.scheduler import versions
    from warmline.server.engine.renderers import without_weights

    args = versions.cli_args().make_arg_parser(FlexibleArgumentParser(prog="warmline")).parse_args(argv)
    args.model = args.model_tag
    try:
        return without_weights(args), args
    except (OSError, ValueError) as error:
        raise SystemExit(f"warmline: {error}") from None


def _install(args: Namespace, config: Config, folder: Path) -> None:
    from vllm.platforms import current_platform

    from warmline.scheduler import versions
    from warmline.server.engine.drain import Drain

    if current_platform.is_cpu() and versions.HAS_RUNNER_V1 and args.worker_cls == "auto":
        args.worker_cls = "warmline.server.engine.cpu_worker.Worker"
    if args.scheduler_cls:
        raise SystemExit(
            "warmline: --scheduler-cls can't be used, since Warmline's scheduler enforces the masks"
        )
    args.warmline, args.warmline_gauges = config, folder
    args.warmline_drain = Drain(args.shutdown_timeout, signals.marker_in(folder))
    args.scheduler_cls = "warmline.scheduler.adapter.WarmlineScheduler"
    args.middleware = [*args.middleware, "warmline.server.api.middleware.AuthMiddleware"]
    if config.mask.on_device:
        processor = "warmline.scheduler.processor:MaskProcessor"
        args.logits_processors = [*(args.logits_processors or ()), processor]
    Settings(**config.scheduler.model_dump(), gauges=folder).to_environment()


async def _run(args: Namespace, expect_plugin: bool) -> "SelfTestError | None":
    from vllm.entrypoints.launchers.api_server.entry import run_server
    from vllm.plugins import load_endpoint_plugins

    from warmline.server.engine.connections import OPTIONS
    from warmline.server.engine.selftest import SelfTestError

    # vLLM logs a plugin that fails and goes on, which would leave a stock server that looks healthy.
    if expect_plugin and not any(
        plugin.name == "warmline" for plugin in load_endpoint_plugins(("generate",))
    ):
        raise SystemExit(
            "warmline: vLLM did not load Warmline's plugin. Is the package installed? See the log above."
        )
    try:
        await run_server(args, **(OPTIONS if expect_plugin else {}))
    except SelfTestError as error:
        return error
    return None


if __name__ == "__main__":
    serve(sys.argv[1:], None)
