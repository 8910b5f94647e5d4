"""`warmline simulate`: traces through vLLM's scheduler, with and without our policy, on a virtual clock."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from warmline.benchmarks.arguments import positive, seconds, show
from warmline.benchmarks.traces import BLOCK, Setup, Trace, read_traces
from warmline.scheduler.settings import Settings

POLICIES = ("stock", "best_cap", "small_steps", "longest_prefix", "cache_aware", "warmline", "unlimited")
_CAPS = (0.8, 1.1, 1.5, 2.0)  # times as many conversations as fit in the cache
_STEPS = (256, 512)  # tokens: stock, too, can hide prefill behind decoding
_WINDOWS = (8, 32)  # waiting requests that vLLM's cache-aware admission sorts
_SWEEP = (0.5, 0.75, 1, 1.5, 2, 3, 4)

Figures = dict[str, float]


def run(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)
    try:
        traces = read_traces(args.traces)[
            {None: slice(None), "even": slice(0, None, 2), "odd": slice(1, None, 2)}[args.half]
        ]
        if not traces:
            raise ValueError(f"{args.traces}: that half holds no trace")
        runs = _sweep(traces, args) if args.sweep else _baselines(traces, args)
        largest = max(turn.prompt + turn.output for trace in traces for turn in trace) + BLOCK
        if (smallest := min(setup.kv_tokens for _, setup in runs)) < largest:
            raise ValueError(
                f"a cache of {smallest:,} tokens can't hold the largest request, which needs {largest:,}"
            )
        results = _best(traces, runs)
        if args.sweep:
            _plot(results, args.sweep)
    except (OSError, ValueError) as error:
        raise SystemExit(f"warmline: {error}") from None
    if args.json:
        print(json.dumps(results, indent=2))
    else:
        show(_table(results))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="warmline simulate", description=__doc__)
    add = parser.add_argument
    add("traces", type=Path, metavar="TRACE_DIR", help="a JSON file for each conversation")
    add("--conversations", type=positive, default=32, help="at once (32)")
    add("--kv-tokens", type=positive, default=430_000, help="in the cache (430000)")
    add("--cpu-tokens", type=positive, help="also run each policy with a CPU tier of this size")
    add(
        "--max-wait",
        type=seconds,
        default=Settings.max_wait_s,
        help="Warmline's longest wait, in seconds (300)",
    )
    add("--policies", nargs="+", choices=POLICIES, default=POLICIES, help="(all)")
    add("--half", choices=["even", "odd"], help="use every other trace, counting from 0")
    add(
        "--sweep",
        type=Path,
        metavar="FILE.png",
        help="plot the gain for working sets of 0.5 to 4 times the cache",
    )
    add("--json", action="store_true", help="print JSON in place of the table")
    return parser


def _working_set(traces: Sequence[Trace], conversations: int) -> float:
    """The tokens of so many conversations at their mean size, with the shared tools counted once."""
    turns = [turn for trace in traces for turn in trace]
    own = sum(turn.prompt - turn.shared for turn in turns) / len(turns)
    shared = max(turn.shared for turn in turns)
    return min(conversations, len(traces)) * own + shared


def _baselines(traces: Sequence[Trace], args: argparse.Namespace) -> list[tuple[str, Setup]]:
    stock = Setup("stock", args.conversations, args.kv_tokens, settings=Settings(max_wait_s=args.max_wait))
    at_once = min(args.conversations, len(traces))
    fitting = at_once * args.kv_tokens / _working_set(traces, at_once)
    caps = sorted({min(max(round(fitting * share), 1), at_once) for share in _CAPS})
    blocks = {block for trace in traces for turn in trace for block in turn.hashes}
    everything = BLOCK * len(blocks) + sum(turn.output + 2 * BLOCK for trace in traces for turn in trace)
    setups = {
        "stock": [stock],
        "best_cap": [replace(stock, cap=cap) for cap in caps],
        "small_steps": [replace(stock, step_tokens=tokens) for tokens in _STEPS],
        "longest_prefix": [replace(stock, policy="longest_prefix")],
        "cache_aware": [replace(stock, policy="cache_aware", window=window) for window in _WINDOWS],
        "warmline": [replace(stock, policy="warmline")],
        "unlimited": [replace(stock, kv_tokens=max(everything, args.kv_tokens))],
    }
    runs = [(name, setup) for name in dict.fromkeys(args.policies) for setup in setups[name]]
    tiered = [
        (f"{name}+cpu", replace(setup, cpu_tokens=args.cpu_tokens))
        for name, setup in runs
        if name != "unlimited"
    ]
    return runs + tiered if args.cpu_tokens else runs


def _sweep(traces: Sequence[Trace], args: argparse.Namespace) -> list[tuple[str, Setup]]:
    size, settings = _working_set(traces, args.conversations), Settings(max_wait_s=args.max_wait)
    return [
        (f"{policy}@{ratio:g}x", Setup(policy, args.conversations, round(size / ratio), settings=settings))
        for ratio in _SWEEP
        for policy in ("stock", "warmline")
    ]


def _best(traces: Sequence[Trace], runs: list[tuple[str, Setup]]) -> dict[str, Figures]:
    """Of the runs that share a name, the one that ends first."""
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    results: dict[str, Figures] = {}
    with ProcessPoolExecutor(min(len(runs), len(os.sched_getaffinity(0))), get_context("spawn")) as pool:
        done = pool.map(partial(_simulate, traces), [setup for _, setup in runs])
        for (name, setup), figures in zip(
            runs, track(done, "Simulating", len(runs), console=Console(stderr=True)), strict=True
        ):
            if name not in results or figures["makespan_s"] < results[name]["makespan_s"]:
                results[name] = figures | ({"cap": setup.cap} if setup.cap else {})
    return results


def _simulate(traces: Sequence[Trace], setup: Setup) -> Figures:
    with redirect_stdout(sys.stderr):
        from warmline.benchmarks.simulator import Simulation

        return Simulation(traces, setup).run()


def _table(results: dict[str, Figures]) -> Table:
    grid = Table(
        "simulated",
        "makespan (s)",
        "ratio",
        "turns an hour, all places full",
        "prefilled",
        "first token p50 / p99 / worst (s)",
        box=box.MARKDOWN,
    )
    for name, own in results.items():
        stock = results.get("stock" + "".join(name.partition("@")[1:]))
        grid.add_row(
            f"{name} ({own['cap']})" if "cap" in own else name,
            f"{own['makespan_s']:,.0f}",
            f"{stock['makespan_s'] / own['makespan_s']:.2f}x" if stock else "",
            f"{own['turns_an_hour']:,.0f}",
            f"{own['prefill_tokens'] / 1e6:.1f}M",
            f"{own['ttft_p50_s']:.1f} / {own['ttft_p99_s']:.0f} / {own['ttft_max_s']:.0f}",
        )
    return grid


def _plot(results: dict[str, Figures], path: Path) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    spans = {
        name: [results[f"{name}@{ratio:g}x"]["makespan_s"] for ratio in _SWEEP]
        for name in ("stock", "warmline")
    }
    for name, values in spans.items():
        left.plot(_SWEEP, values, "o-", label=name)
    gains = [stock / ours for stock, ours in zip(*spans.values(), strict=True)]
    right.plot(_SWEEP, gains, "o-", color="C1")
    for point in zip(_SWEEP, gains, strict=True):
        right.annotate(f"{point[1]:.2f}", point, xytext=(-8, 7), textcoords="offset points")
    left.legend()
    left.set(title="Makespan (s), simulated", xlabel="working set / cache", ylim=(0, None))
    right.set(title="Stock's makespan / Warmline's", xlabel="working set / cache", ymargin=0.15)
    figure.savefig(path, dpi=110)
