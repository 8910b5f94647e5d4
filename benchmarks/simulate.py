"""`warmline simulate`: traces through vLLM's scheduler, with and without our policy, on a virtual clock."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from rich.console import Console
from rich.progress import track
from rich.table import Table

from warmline.benchmarks import simulated
from warmline.benchmarks.arguments import NO_PLOT, can_plot, positive, seconds, show
from warmline.benchmarks.hardware import CARDS, Hardware, card_named, hardware_for
from warmline.benchmarks.inputs import files_in
from warmline.benchmarks.recorded_traces import traffic_of
from warmline.benchmarks.traces import BLOCK, Figures, Setup, Trace, Traffic, least_cache, read_traces
from warmline.scheduler.settings import Settings

POLICIES = (
    "stock",
    "fine_hits",
    "best_cap",
    "small_steps",
    "small_chunks",
    "longest_prefix",
    "cache_aware",
    "warmline",
    "unlimited",
)
_CAPS = (0.8, 1.1, 1.5, 2.0)  # times as many conversations as fit in the cache
_STEPS = (256, 512)  # for --max-num-batched-tokens
_CHUNKS = (512, 2048)  # for --long-prefill-token-threshold
_WINDOWS = (8, 32)  # waiting requests that vLLM's cache-aware admission sorts
_TARGET_S = 5.0


def run(argv: Sequence[str]) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    compares = args.conversations or args.policies or args.sweep
    if args.first_token is not None and compares:
        parser.error(
            "--first-token finds the number of agents, so it takes no --conversations, --policies or --sweep"
        )
    if bool(args.run) == bool(args.traces):
        parser.error("give either a PATH of traces or --run DIR")
    if args.run and (
        compares or args.first_token is not None or args.cpu_tokens or args.speculate or not args.gpu
    ):
        parser.error("--run needs --gpu, and takes only --model, --kv-tokens and --json besides")
    if args.disk_tokens and not args.cpu_tokens:
        parser.error("--disk-tokens needs --cpu-tokens: a load from the disk passes through RAM")
    if args.sweep and not can_plot():
        parser.error(NO_PLOT)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    try:
        results, table = _replayed(args) if args.run else _simulated(args, bool(compares))
    except (OSError, ValueError) as error:
        raise SystemExit(f"warmline: {error}") from None
    if args.json:
        print(json.dumps(results, indent=2))
    else:
        show(table)


def _replayed(args: argparse.Namespace) -> tuple[dict[str, Figures], Table]:
    with redirect_stdout(sys.stderr):
        from warmline.benchmarks.measured_run import MeasuredRun

        run = MeasuredRun.read(args.run)
        count = run.meta.engine_kwargs.tensor_parallel_size
        cost = hardware_for(args.model or run.model, card_named(args.gpu), count)
        results = run.compared(cost, args.kv_tokens or cost.kv_tokens)
    return results, simulated.beside_measured(results)


def _simulated(args: argparse.Namespace, compares: bool) -> tuple[dict[str, Figures], Table]:
    cost = Hardware()
    if args.model or args.gpu or args.gpus > 1:
        cost = hardware_for(args.model, card_named(args.gpu or "H100"), args.gpus)
    traces, size = _traces(args), args.kv_tokens or cost.kv_tokens
    settings = Settings(max_wait_s=args.max_wait)
    stock = Setup("stock", args.conversations or 32, size, settings=settings, hardware=cost)
    tiers = {"cpu_tokens": args.cpu_tokens or 0, "disk_tokens": args.disk_tokens}
    if args.first_token is not None or (traces.ours is not traces.stock and not compares):
        target = _TARGET_S if args.first_token is None else args.first_token
        stock = replace(stock, **tiers, speculates=args.speculate)
        results = _capacities(traces, stock, target, args.percentile)
        return results, simulated.capacities(results, stock, target, args.percentile)
    if args.sweep:
        runs = _sweep(traces.stock, replace(stock, **tiers, speculates=args.speculate))
    else:
        runs = _baselines(traces.stock, stock, args)
    results = _best(traces, runs)
    if args.sweep:
        simulated.plot(results, args.sweep)
    return results, simulated.comparison(results)


def _traces(args: argparse.Namespace) -> Traffic:
    half = {None: slice(None), "even": slice(0, None, 2), "odd": slice(1, None, 2)}[args.half]
    files = files_in(args.traces, ".json", ".jsonl")
    if all(file.suffix.lower() != ".json" for file in files):
        if not args.model:
            raise ValueError(f"{args.traces}: a recording needs --model, whose tokenizer reads it")
        traffic = Traffic(*(own[half] for own in traffic_of(files, args.model, args.config)))
    else:
        traffic = Traffic(traces := read_traces(args.traces)[half], traces)
    if not traffic.stock:
        raise ValueError(f"{args.traces}: that half holds no trace")
    return traffic


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="warmline simulate", description=__doc__)
    add = parser.add_argument
    add(
        "traces",
        type=Path,
        nargs="?",
        metavar="PATH",
        help="a folder of traces (.json), or recordings (.jsonl)",
    )
    add("--run", type=Path, metavar="DIR", help="replay a measured run, and set the two side by side")
    add("--model", help="a name on Hugging Face, or a folder; no weights are loaded (an 8B model)")
    add("--gpu", metavar="NAME", help=f"{', '.join(CARDS)}, or GIB,TFLOPS,GB/S (H100)")
    add("--gpus", type=positive, default=1, help="that the model is split over (1)")
    add("--config", type=Path, metavar="FILE.toml", help="Warmline's settings, for planning a recording")
    add(
        "--first-token",
        type=seconds,
        metavar="S",
        help="find how many agents fit within it (5, for a recording)",
    )
    add("--percentile", type=int, choices=[50, 90, 95, 99, 100], default=95, help="of turns that must (95)")
    add("--conversations", type=positive, help="at once (32)")
    add("--kv-tokens", type=positive, help="in the cache (what the card has room for, or 430000)")
    add("--cpu-tokens", type=positive, help="also run each policy with a RAM tier of this size")
    add("--disk-tokens", type=positive, default=0, help="and with a disk tier of this size below it")
    add("--speculate", action="store_true", help="also run stock and Warmline with drafts")
    add(
        "--max-wait",
        type=seconds,
        help="Warmline's longest wait, in seconds (120 to 300, by the model's speed)",
    )
    add("--policies", nargs="+", choices=POLICIES, help="(all)")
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


def _baselines(traces: Sequence[Trace], stock: Setup, args: argparse.Namespace) -> list[tuple[str, Setup]]:
    at_once = min(stock.conversations, len(traces))
    fitting = at_once * stock.kv_tokens / _working_set(traces, at_once)
    caps = sorted({min(max(round(fitting * share), 1), at_once) for share in _CAPS})
    larger = max((args.cpu_tokens or 0) / stock.kv_tokens, 1)  # so a tier holds so many times as many
    blocks = {block for trace in traces for turn in trace for block in turn.hashes}
    spare = 2 * stock.hardware.page(BLOCK) * (1 + stock.hardware.state_groups)
    everything = BLOCK * len(blocks) + sum(turn.output + spare for trace in traces for turn in trace)
    tuned = replace(stock, fine_hits=True)
    setups = {
        "stock": [stock],
        "fine_hits": [tuned] if stock.hardware.state_groups else [],
        "best_cap": [replace(tuned, cap=cap) for cap in caps],
        "small_steps": [replace(tuned, step_tokens=tokens) for tokens in _STEPS],
        "small_chunks": [replace(tuned, chunk=tokens) for tokens in _CHUNKS],
        "longest_prefix": [replace(tuned, policy="longest_prefix")],
        "cache_aware": [replace(tuned, policy="cache_aware", window=window) for window in _WINDOWS],
        "warmline": [replace(tuned, policy="warmline")],
        "unlimited": [replace(tuned, kv_tokens=max(everything, stock.kv_tokens))],
    }
    runs = [(name, setup) for name in dict.fromkeys(args.policies or POLICIES) for setup in setups[name]]
    tiered = [
        (f"{name}+cpu", replace(setup, cpu_tokens=args.cpu_tokens, disk_tokens=args.disk_tokens, cap=cap))
        for name, setup in runs
        if name != "unlimited"
        for cap in [setup.cap and min(round(setup.cap * larger), at_once)]
    ]
    last = tiered if args.cpu_tokens else runs
    drafting = [
        (f"{name}+drafts", replace(setup, speculates=True))
        for name, setup in last
        if args.speculate and name.partition("+")[0] in ("stock", "warmline")
    ]
    return runs + (tiered if args.cpu_tokens else []) + drafting


def _sweep(traces: Sequence[Trace], stock: Setup) -> list[tuple[str, Setup]]:
    size = _working_set(traces, stock.conversations)
    return [
        (f"{policy}@{ratio:g}x", replace(stock, policy=policy, kv_tokens=round(size / ratio)))
        for ratio in simulated.SWEEP
        for policy in ("stock", "warmline")
    ]


def _best(traffic: Traffic, runs: list[tuple[str, Setup]]) -> dict[str, Figures]:
    """Of the runs that share a name, the one that ends first."""
    results: dict[str, Figures] = {}
    done = _in_parallel(_simulate, traffic, [setup for _, setup in runs])
    for (name, setup), figures in zip(runs, done, strict=True):
        if name not in results or figures["makespan_s"] < results[name]["makespan_s"]:
            results[name] = figures | ({"cap": setup.cap} if setup.cap else {})
    return results


def _capacities(traffic: Traffic, stock: Setup, target_s: float, percentile: int) -> dict[str, Figures]:
    setups = [stock, replace(stock, policy="warmline")]
    done = _in_parallel(partial(_capacity, target_s, percentile), traffic, setups)
    return {setup.policy: figures for setup, figures in zip(setups, done, strict=True)}


def _in_parallel(
    work: Callable[[Sequence[Trace], Setup], Figures], traffic: Traffic, setups: list[Setup]
) -> list[Figures]:
    cost = setups[0].hardware
    largest = max(map(least_cache, traffic)) + 4 * cost.state_groups * cost.page(BLOCK)
    if (smallest := min(setup.kv_tokens for setup in setups)) < largest:
        raise ValueError(
            f"a cache of {smallest:,} tokens can't hold the largest request, which needs {largest:,}"
        )
    traces = [traffic.ours if setup.policy == "warmline" else traffic.stock for setup in setups]
    with ProcessPoolExecutor(min(len(setups), len(os.sched_getaffinity(0))), get_context("spawn")) as pool:
        return list(
            track(pool.map(work, traces, setups), "Simulating", len(setups), console=Console(stderr=True))
        )


def _simulate(traces: Sequence[Trace], setup: Setup) -> Figures:
    with redirect_stdout(sys.stderr):
        from warmline.benchmarks.simulator import Simulation

        return Simulation(traces, setup).run()


def _capacity(target_s: float, percentile: int, traces: Sequence[Trace], setup: Setup) -> Figures:
    with redirect_stdout(sys.stderr):
        from warmline.benchmarks.capacity import capacity

        return capacity(traces, setup, target_s, percentile)
