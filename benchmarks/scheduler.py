"""`warmline bench scheduler`: the time of a scheduling step with 256 requests running and 1,000 waiting."""

import argparse
import random
import time
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
from rich import box
from rich.table import Table
from vllm.v1.core.sched.scheduler import Scheduler

from warmline.benchmarks.arguments import show
from warmline.benchmarks.weightless import attention, make_request, make_scheduler, sampled
from warmline.scheduler.adapter import WarmlineScheduler
from warmline.scheduler.hints import Hints

_BLOCK, _REQUESTS, _SETTLING, _TIMED = 16, 1256, 500, 3000


def run(argv: Sequence[str]) -> None:
    argparse.ArgumentParser(prog="warmline bench scheduler", description=__doc__).parse_args(argv)
    # Step by step in turn, so that both meet the same noise.
    both = zip(range(_SETTLING + _TIMED), _steps(Scheduler), _steps(WarmlineScheduler), strict=False)
    times = 1e6 * np.array([pair for _, *pair in both][_SETTLING:])
    grid = Table("step", "stock (us)", "Warmline (us)", "added", box=box.MARKDOWN)
    for name, (stock, ours) in {"median": np.median(times, 0), "mean": times.mean(0)}.items():
        grid.add_row(name, f"{stock:.0f}", f"{ours:.0f}", f"{ours / stock - 1:.1%}")
    show(grid)


def _steps(kind: Any) -> Iterator[float]:
    """A request that ends is replaced by a new one. Arrivals, admissions and leases are all timed."""
    scheduler, draw, numbers = make_scheduler(kind, [attention(_BLOCK)], 60_000), random.Random(0), count()
    while True:
        names = [str(next(numbers)) for _ in range(_REQUESTS - len(scheduler.requests))]
        new = [
            make_request(name, 2000, draw.randint(100, 600), (), _BLOCK, Hints(lease=name, may_return=True))
            for name in names
        ]
        began = time.perf_counter()
        for request in new:
            scheduler.add_request(request)
        step = scheduler.schedule()
        paused = time.perf_counter()
        output = sampled(scheduler, step)
        resumed = time.perf_counter()
        scheduler.update_from_output(step, output)
        yield time.perf_counter() - resumed + paused - began
