"""The scheduler's figures, in a small mapped file for each engine, which the front end adds up."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

SERIES = {
    "pool_blocks": "KV blocks in all",
    "free_blocks": "KV blocks that no request and no lease holds",
    "ram_tier_tokens": "Tokens that the RAM tier has room for",
    "disk_tier_tokens": "Tokens that the disk tier has room for",
    "leases": "Leases held",
    "leased_blocks": "Distinct KV blocks under a lease",
    "lease_blocks_given_up_total": "Blocks taken from leases to make room",
    "waiting_warm": "Waiting requests whose history is cached",
    "waiting_cold": "Waiting requests whose history must be computed",
    "admitted_total": "Requests admitted",
    "admitted_overdue_total": "Requests admitted because they had reached the longest wait",
    "wait_seconds_total": "Time that admitted requests waited",
}


class Gauges:
    """One scheduler's figures, in a file that the HTTP process reads."""

    def __init__(self, folder: Path) -> None:
        self._values = np.asarray(
            np.memmap(folder / f"{os.getpid()}.gauges", np.float64, "w+", shape=len(SERIES))
        )

    def write(self, values: Mapping[str, float]) -> None:
        self._values[:] = [values[name] for name in SERIES]


def read_gauges(folder: Path) -> dict[str, float]:
    engines = [np.fromfile(path) for path in folder.glob("*.gauges")]
    return dict(zip(SERIES, sum(engines, np.zeros(len(SERIES))).tolist(), strict=True))
