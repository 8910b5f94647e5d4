"""`warmline bench`."""

import argparse
import asyncio
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

import httpx
from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress

from warmline.benchmarks import report, workloads
from warmline.benchmarks.arguments import (
    add_server_options,
    positive,
    seconds,
    servers,
)
from warmline.benchmarks.replay import Load, connect, replay
from warmline.benchmarks.servers import gained
from warmline.benchmarks.workloads import EVENTS, Conversation

_SUITES = (
    "traces",
    "chat",
    "quality",
    "context",
    "scheduler",
    "front",
    "drafts",
    "planner",
    "masks",
    "steps",
)


def run(argv: Sequence[str]) -> None:
    if argv and argv[0] in _SUITES:
        return import_module(f"warmline.benchmarks.{argv[0].replace('traces', 'agent_traces')}").run(argv[1:])
    parser = _parser()
    args, flags = parser.parse_known_args(argv)
    results: dict[str, dict[str, report.Figures]] = {}
    console = Console(stderr=True, markup=False, highlight=False)
    try:
        work = _workloads(args)
        args.out.mkdir(parents=True, exist_ok=True)
        for server, context in servers(parser, args, flags):
            console.print(f"Waiting for {server}")
            with (
                context as url,
                Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console) as bar,
            ):
                for name, figures in asyncio.run(_measure(url, server, work, args, bar)).items():
                    results.setdefault(name, {})[server] = figures
    except (OSError, ValueError, RuntimeError) as error:
        raise SystemExit(f"warmline: {error}") from None
    except httpx.HTTPError as error:
        raise SystemExit(f"warmline: {error.request.url}: {error}") from None

    report.publish(results, args.out)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="warmline bench",
        description="Replay agent traffic against stock vLLM and Warmline, and compare.",
        epilog=f"Other benchmarks: warmline bench {{{','.join(_SUITES)}}} --help",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--workload", nargs="*", choices=list(EVENTS), help="generated traffic (all, without --replay)")
    add("--replay", nargs="+", type=Path, default=[], metavar="PATH", help="recordings, or tau-bench's runs")
    add("--replay-with", nargs="+", choices=list(EVENTS), default=["clean"], help="events to add to a replay")
    add("--conversations", type=positive, help="in each workload (2 generated; all of a replay)")
    add("--turns", type=positive, help="in each conversation (4 generated; all of a replay)")
    add("--concurrency", type=positive, default=2, help="conversations at once (2)")
    add("--history", type=positive, default=4000, help="tokens in a generated first turn (4000)")
    add("--result-tokens", type=positive, default=50, help="in a generated tool result (50)")
    add("--output-tokens", type=positive, default=16, help="in each reply (16)")
    add("--pause", type=seconds, default=0.0, help="seconds between a reply and the next turn (0)")
    add("--tier", type=float, metavar="GIB", help="run Warmline with no RAM tier, and with one of this size")
    add("--out", type=Path, default=Path("bench-results"), metavar="DIR", help="for the JSON and the plot")
    add_server_options(parser)
    return parser


def _workloads(args: argparse.Namespace) -> dict[str, list[Conversation]]:
    work = {}
    for event in args.workload or ([] if args.replay else EVENTS):
        made = workloads.generated(
            args.conversations or 2, args.turns or 4, args.history, args.result_tokens, event
        )
        work[event] = workloads.disturbed(made, event)
    for path in args.replay:
        read = [steps[: args.turns] for steps in workloads.replayed(path)[: args.conversations]]
        for event in args.replay_with:
            name = path.name if event == "clean" else f"{path.name} + {event}"
            try:
                work[str(path) if name in work else name] = workloads.disturbed(read, event)
            except (LookupError, TypeError, ZeroDivisionError):
                raise ValueError(f"{path}: the event {event!r} needs Chat requests with tools") from None
    return work


async def _measure(
    url: str, server: str, work: dict[str, list[Conversation]], args: argparse.Namespace, bar: Progress
) -> dict[str, report.Figures]:
    load, results = Load(args.concurrency, args.output_tokens, args.pause), {}
    async with connect(url, args.api_key) as client:
        await replay(client, workloads.generated(1, 2, 0, 10, "warm-up"), Load(1, 4), lambda: None)
        for name, conversations in work.items():
            task = bar.add_task(escape(f"{server}: {name}"), total=sum(map(len, conversations)))
            before = gained(url, args.api_key)
            figures = report.summarise(*await replay(client, conversations, load, partial(bar.advance, task)))
            results[name] = replace(figures, gained_tokens=gained(url, args.api_key, before))
            problem = f", {figures.errors} errors, the first: {figures.first_error}" if figures.errors else ""
            bar.console.print(f"{server}: {name}: {figures.turns} turns{problem}")
    return results
