"""The `warmline` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import yaml

from warmline.server.config import load_config

# Each command's module is imported only when it runs: most of them load torch.
_COMMANDS = {
    "serve": (__name__, "serve a model"),
    "workspace": ("warmline.server.commands.workspace", "copy a folder to a workspace, or back"),
    "spec": ("warmline.server.commands.spec", "draft a workspace's requirements, design and tasks"),
    "bench": ("warmline.benchmarks.cli", "replay agent traffic against Warmline and stock vLLM"),
    "check": ("warmline.server.commands.check", "test what Warmline can do for a model, with no weights"),
    "explain": ("warmline.server.commands.explain", "show where and why recorded requests miss the cache"),
    "simulate": (
        "warmline.benchmarks.simulate",
        "find how many agents fit on a card, or compare schedulers",
    ),
}


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="warmline", description="An inference server for agents.")
    parser.add_argument("--version", action="version", version=version("warmline"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1]).command
    try:
        import_module(_COMMANDS[command][0]).run(argv[1:])
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def run(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="warmline serve",
        usage="%(prog)s [MODEL] [options] [vLLM's flags]",
        description="Serve a model on 127.0.0.1:8000. Other flags go to vLLM; --vllm-help lists them.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--prefix", choices=["off", "exact", "auto", "stable"], help="how far prompts may be changed (auto)"
    )
    parser.add_argument(
        "--speculate", choices=["auto", "on", "off"], help="draft tokens; auto, where that refuses no request"
    )
    parser.add_argument(
        "--config",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="Warmline's settings (TOML), or vLLM's flags (.yaml); give it twice for both",
    )
    parser.add_argument(
        "--data-dir",
        type=Path,
        metavar="DIR",
        help="for responses, workspaces, offloaded text, verdicts, the disk tier and compiled code",
    )
    parser.add_argument(
        "--kv-disk-size",
        type=float,
        metavar="GIB",
        help="a tier of the cache on disk, which outlasts a restart (0). --kv-offloading-size is that in RAM",
    )
    parser.add_argument(
        "--record", type=Path, metavar="FILE.jsonl", help="add each served request, for explain and bench"
    )
    parser.add_argument(
        "--allowed-hosts",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="further names by which a server with no keys may be addressed",
    )
    parser.add_argument("--vllm-help", action="store_true", help="list vLLM's flags")
    args, rest = parser.parse_known_args(argv)
    vllms = [path for path in args.config if path.suffix.lower() in (".yaml", ".yml")]
    own = next((path for path in reversed(args.config) if path not in vllms), None)
    try:
        config = load_config(own)
        for path in vllms[-1:]:
            _check_yaml(path)
            rest += ["--config", str(path)]
        for name, backend in config.backends.items():
            if backend.api_key_env and not os.environ.get(backend.api_key_env):
                raise ValueError(f"{own}: backends.{name}.api_key_env: that variable is not set")
        if args.kv_disk_size is not None:
            if not 0 <= args.kv_disk_size < 1 << 20:
                raise ValueError(f"--kv-disk-size: {args.kv_disk_size:g} is not a size in GiB")
            disk = config.disk.model_copy(update={"size_gib": args.kv_disk_size})
            config = config.model_copy(update={"disk": disk})
        if args.data_dir:
            args.data_dir.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        raise SystemExit(f"warmline: {error}") from None

    from warmline.server.engine.launch import serve

    hosts = [*config.server.allowed_hosts, *args.allowed_hosts]
    given = {"prefix": args.prefix or config.prefix, "speculate": args.speculate or config.speculate}
    config = config.model_copy(
        update=given | {"server": config.server.model_copy(update={"allowed_hosts": hosts})}
    )
    serve(["--help=all"] if args.vllm_help else rest, config, args.data_dir, args.record)


def _check_yaml(path: Path) -> None:
    """vLLM answers a bad file with a traceback."""
    try:
        flags = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise ValueError(f"{path}: {error}") from None
    if not isinstance(flags, dict):
        raise ValueError(f"{path}: it must map vLLM's flags to their values")
    if not path.suffix.islower():
        raise ValueError(f"{path}: vLLM reads only a file whose name ends in .yaml or .yml, in lower case")


if __name__ == "__main__":
    main()
