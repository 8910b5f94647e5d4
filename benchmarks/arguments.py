"""What the benchmarks' command lines share."""

import argparse
import math
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from pathlib import Path

from rich.console import Console
from rich.table import Table

from warmline.benchmarks.servers import COMMANDS, running

NO_PLOT = "A plot needs matplotlib, which the extra `plot` installs."


def can_plot() -> bool:
    return find_spec("matplotlib") is not None


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def seconds(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a length of time")
    return float(text)


def _named_url(text: str) -> tuple[str, str]:
    name, _, url = text.partition("=") if "=" in text.partition("://")[0] else (text, "", text)
    if not url.startswith(("http://", "https://")):
        raise argparse.ArgumentTypeError(f"{url!r} does not start with http:// or https://")
    return name, url


def add_server_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "servers", "Without --url, each is started in turn, with any other flags."
    )
    group.add_argument(
        "--url", type=_named_url, action="append", metavar="[NAME=]URL", help="a running server"
    )
    group.add_argument("--api-key", default=os.environ.get("VLLM_API_KEY"), help="default: $VLLM_API_KEY")
    group.add_argument("--model", help="the model to start the servers with")
    group.add_argument("--config", type=Path, metavar="FILE.toml", help="Warmline's settings")
    group.add_argument("--stock-flags", default="", metavar="FLAGS", help="for stock vLLM alone")


def servers(
    parser: argparse.ArgumentParser, args: argparse.Namespace, flags: Sequence[str]
) -> Iterator[tuple[str, AbstractContextManager[str]]]:
    """Each server's name, and a context that gives its URL. `flags` are for vLLM."""
    if args.url:
        if flags or args.model or args.config or args.stock_flags or getattr(args, "tier", None):
            parser.error(f"{flags[0] if flags else 'an option to start servers'} can't be used with --url")
        if len(dict(args.url)) < len(args.url):
            parser.error("two servers have the same name")
        yield from ((name, nullcontext(url)) for name, url in args.url)
        return
    own = {
        "stock": shlex.split(args.stock_flags),
        "warmline": ["--config", str(args.config)] if args.config else [],
    }
    if tier := getattr(args, "tier", None):
        sized = [*own["warmline"], "--kv-offloading-size"]
        own |= {"warmline": [*sized, "0"], "warmline+tier": [*sized, str(tier)]}
    for name in own:
        given = [*COMMANDS[name.partition("+")[0]], *filter(None, [args.model]), *flags, *own[name]]
        yield name, running(given, args.out / f"{name}.log")


def show(table: Table) -> None:
    """Never wrapped, so that it can be pasted as Markdown."""
    Console(width=250, highlight=False).print(table)
