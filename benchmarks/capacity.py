"""How many agents of one kind a server holds within a first-token time, simulated."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from warmline.benchmarks.simulator import Simulation
from warmline.benchmarks.traces import BLOCK, MAX_AGENTS, Figures, Setup, Trace, TraceTurn, least_cache

_ROUNDS = 2  # conversations for each agent
_LEAST_TURNS = 200
_WITHIN = 1.05  # the search ends when its bounds are this close


class _TooSlow(Exception):
    """More turns are late than the percentile allows."""


class Crowd(Simulation):
    """Agents that each replay conversations, one after another. Copies share nothing but the head."""

    def __init__(self, traces: Sequence[Trace], setup: Setup, target_s: float, percentile: float) -> None:
        agents, cost, draw = setup.conversations, setup.hardware, random.Random(0)
        order = draw.sample(list(traces), len(traces))
        count = max(_ROUNDS * agents, round(_LEAST_TURNS * len(traces) / sum(map(len, traces))))
        copies = [order[number % len(order)] for number in range(count)]
        # Agents that began together would all be at their longest together.
        starts = [draw.uniform(0, self._duration(trace, setup)) for trace in copies[:agents]]
        left = setup.kv_tokens - round(agents * (cost.window_bytes + cost.state_bytes) / cost.token_bytes)
        if left < least_cache(traces):
            raise _TooSlow
        super().__init__(copies, replace(setup, kv_tokens=left))
        self._starts, self._target_s, self._percentile = starts, target_s, percentile
        self._may_be_late = (1 - percentile / 100) * sum(map(len, copies))

    @staticmethod
    def _duration(trace: Trace, setup: Setup) -> float:
        step_s = setup.hardware.step_s
        return sum(turn.pause_s + turn.output * step_s([(turn.prompt - 1, turn.prompt)]) for turn in trace)

    def run(self) -> Figures:
        figures = super().run()
        at = np.percentile(self._waits, self._percentile, method="inverted_cdf")
        return figures | {"ttft_s": round(float(at), 2)}

    def _start_of(self, number: int) -> float:
        return self._starts[number] if number < len(self._starts) else self.now

    def _hashes(self, number: int, turn: TraceTurn) -> list[bytes]:
        shared, own = turn.shared // BLOCK, b"%d " % number
        return turn.hashes[:shared] + [own + block for block in turn.hashes[shared:]]

    def _answered(self, request: Any, wait: float) -> None:
        super()._answered(request, wait)
        self._may_be_late -= wait > self._target_s
        if self._may_be_late < 0:
            raise _TooSlow


def capacity(traces: Sequence[Trace], setup: Setup, target_s: float, percentile: float) -> Figures:
    """The most `agents` that meet the target, with their figures; or 0, with those of one alone."""
    found: dict[int, Figures] = {}

    def fits(agents: int) -> bool:
        try:
            found[agents] = Crowd(traces, replace(setup, conversations=agents), target_s, percentile).run()
        except _TooSlow:
            return False
        return True

    if agents := _most(fits):
        return {"agents": agents} | found[agents]
    alone = replace(setup, conversations=1, hardware=replace(setup.hardware, window_bytes=0, state_bytes=0))
    return {"agents": 0} | Crowd(traces, alone, np.inf, percentile).run()


def _most(fits: Callable[[int], bool]) -> int:
    low, high = 0, 1
    while fits(high):
        if high == MAX_AGENTS:
            return high
        low, high = high, min(4 * high, MAX_AGENTS)
    while high > max(low + 1, low * _WITHIN):
        middle = max(int((low * high) ** 0.5), low + 1)
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low
