"""What a server says when it starts. vLLM's own lines are held back until then, unless they are asked for."""

import logging
import os
import re
import sys
from argparse import Namespace
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

_LEVEL = "VLLM_LOGGING_LEVEL"
_OF_LOGGING = (_LEVEL, "VLLM_LOGGING_CONFIG_PATH", "VLLM_CONFIGURE_LOGGING")
_HELD = "WARMLINE_QUIET_START"  # says that the level is ours, and not the operator's
# Of our own choices, or of what every CPU lacks.
_EXPECTED = re.compile(
    "Enforce eager|Inductor compilation was|Using custom scheduler|triton-cpu|V2 requires Triton"
)


def quieten(argv: Sequence[str]) -> None:
    """Before vLLM is imported. The engine's processes then show only warnings."""
    if not (
        os.environ.keys() & _OF_LOGGING or any(flag.startswith(("--log-level", "--logging")) for flag in argv)
    ):
        os.environ.update({_LEVEL: "WARNING", _HELD: "1"})
        print(
            f"Starting Warmline. A first start downloads the model. For vLLM's own lines, set {_LEVEL}=INFO.",
            file=sys.stderr,
        )


def hide_expected() -> None:
    """In each process, once vLLM has set up its logging."""
    for handler in logging.getLogger("vllm").handlers if _HELD in os.environ else ():
        handler.addFilter(
            lambda record: record.levelno > logging.WARNING or not _EXPECTED.search(str(record.msg))
        )


@asynccontextmanager
async def announcing(app: Any) -> AsyncIterator[None]:
    print(app.state.args.warmline_summary(), file=sys.stderr, flush=True)
    if _HELD in os.environ:
        (logger := logging.getLogger("vllm")).setLevel(logging.INFO)
        for handler in logger.handlers:
            handler.setLevel(logging.INFO)
    yield


def summary(args: Namespace, vllm_config: Any, state: Any, findings: Iterable[Any], self_test: str) -> str:
    from vllm import __version__ as vllm

    host = f"[{args.host}]" if ":" in (args.host or "") else args.host or "0.0.0.0"
    url = (
        f"unix:{args.uds}" if args.uds else f"{'https' if args.ssl_certfile else 'http'}://{host}:{args.port}"
    )
    model, drafts, gauges = vllm_config.model_config, vllm_config.speculative_config, state.read_gauges()
    sizes = {
        "the CPU"
        if vllm_config.device_config.device_type == "cpu"
        else "the GPU": vllm_config.cache_config.kv_cache_size_tokens,
        "the RAM tier": gauges["ram_tier_tokens"],
        "the disk tier": gauges["disk_tier_tokens"],
    }
    lacking = ", ".join(one.feature for one in findings if one.verdict == "wrong")
    rows = {
        "model": f"{args.model}, with a window of {model.max_model_len:,} tokens",
        "address": f"{url}/v1",
        "keys": _keys(state.tenants),
        "rewrites": _rewrites(args.warmline.prefix, state.measuring.json()),
        "speculation": f"{drafts.method}, up to {drafts.num_speculative_tokens} tokens a step"
        if drafts
        else "off",
        "cache": ", ".join(
            f"{f'{int(size):,} tokens' if size else 'none'} in {place}" for place, size in sizes.items()
        ),
        "self-test": self_test + (f". Turned off for this model: {lacking}" if lacking else ""),
        "data": str(args.warmline_data),
        "inspector": f"{url}/inspector",
    }
    lines = (f"  {name:<12} {words}" for name, words in rows.items())
    return "\n".join([f"Warmline {version('warmline')} on vLLM {vllm} is ready", *lines])


def _keys(tenants: Any) -> str:
    if not tenants.has_keys:
        return "none: whoever reaches this address can read every prompt. See --api-key"
    return f"required, for {len(tenants.names)} tenant{'s' * (len(tenants.names) > 1)}"


def _rewrites(mode: str, shown: Any) -> str:
    if mode != "auto":
        return f"{'all, unmeasured' if mode == 'stable' else 'none'} (--prefix {mode})"
    on = ", ".join(name for name, verdict in shown["verdicts"].items() if verdict["on"]) or "none"
    return f"{on}{' so far. They are measured while the server is idle' * shown['running']} (--prefix auto)"
