"""The order of waiting requests: warm before cold, fair between tenants, and nobody past the longest wait."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import count
from typing import Any

_PASSED_S = 20.0  # for which smaller turns may pass one that waits for room to be loaded into


class Lane(IntEnum):
    """The class of a waiting request. Lower ones go first."""

    RESUMING = 0  # was preempted
    WARM = 1  # continues a history that is cached, or has room in the RAM tier
    MARKED = 2  # mostly lies under a breakpoint
    COLD = 3


@dataclass(eq=False)
class QueueEntry:
    """A request's place in the waiting queue."""

    request: Any
    tenant: str
    tokens: int
    priority: int
    lane: Lane
    arrived: float
    fair_start: float | None = None  # its place in the fair order; kept if it is put back
    is_short: bool = False  # it has little to prefill, so it may pass a request that is held
    pace_s: float = 0  # of its conversation's recent pauses
    checkpoints: Sequence[int] = ()  # tokens at which it keeps a sliding window or a recurrent state


class WaitingQueue:
    """The requests that wait for admission, in our order."""

    def __init__(self, max_wait_s: float) -> None:
        self.max_wait_s = max_wait_s
        self._waiting: dict[QueueEntry, int] = {}  # the number of its live items in the heaps
        self._by_order: list[tuple[int, Lane, float, int, QueueEntry]] = []
        self._by_age: list[tuple[float, int, QueueEntry]] = []
        self._cold: list[tuple[int, Lane, float, int, QueueEntry]] = []
        self._short: list[tuple[int, Lane, float, int, QueueEntry]] = []
        self._numbers = count()
        # Start-time fair queueing, in tokens: a tenant's next request starts after the work of its last.
        self._round = 0.0
        self._next_start: dict[str, float] = {}
        self.lanes: Counter[Lane] = Counter()

    def __len__(self) -> int:
        return len(self._waiting)

    def __iter__(self) -> Iterator[QueueEntry]:
        return iter(self._waiting)

    def __contains__(self, entry: QueueEntry) -> bool:
        return entry in self._waiting

    def add(self, entry: QueueEntry) -> None:
        if entry.fair_start is None:
            entry.fair_start = max(self._round, self._next_start.get(entry.tenant, 0))
            if entry.lane >= Lane.MARKED:
                self._next_start[entry.tenant] = entry.fair_start + entry.tokens
        number = self._waiting[entry] = next(self._numbers)
        order = entry.fair_start if entry.lane >= Lane.MARKED else entry.arrived
        heapq.heappush(self._by_order, item := (entry.priority, entry.lane, order, number, entry))
        if entry.lane >= Lane.MARKED:
            heapq.heappush(self._cold, item)
            if entry.is_short:
                heapq.heappush(self._short, item)
        heapq.heappush(self._by_age, (entry.arrived, number, entry))
        self.lanes[entry.lane] += 1

    def remove(self, entry: QueueEntry) -> None:
        if self._waiting.pop(entry, None) is not None:
            self.lanes[entry.lane] -= 1
            if len(self._by_order) + len(self._by_age) > 4 * len(self._waiting):  # let go of dead items
                heaps: list[list[Any]] = [self._by_order, self._by_age, self._cold, self._short]
                for heap in heaps:
                    heap[:] = sorted(filter(self._is_live, heap))

    def make_warm(self, entry: QueueEntry) -> None:
        is_here = entry in self  # vLLM may hold it in a queue of its own, to limit loads
        self.remove(entry)
        entry.lane = Lane.WARM
        if is_here:
            self.add(entry)

    def served(self, entry: QueueEntry) -> None:
        self._round = max(self._round, entry.fair_start or 0)

    def is_overdue(self, entry: QueueEntry, now: float) -> bool:
        return now - entry.arrived >= self.max_wait_s

    def first(self, now: float, short_first: bool = False) -> QueueEntry:
        """With `short_first`, a short prompt passes the cold requests of its priority."""
        oldest, best = self._top(self._by_age), self._top(self._by_order)
        assert oldest and best
        if self.is_overdue(oldest, now):
            return oldest
        short = self._top(self._short) if short_first and best.lane >= Lane.MARKED else None
        return short if short and short.priority == best.priority else best

    def filling(self, room: int, now: float) -> QueueEntry | None:
        """The largest warm turn that fits in so many tokens, if the first in line doesn't and can wait."""
        first = self.first(now) if self.lanes[Lane.WARM] > 1 else None
        if not first or first.lane != Lane.WARM or first.tokens <= room:
            return None
        if now - first.arrived >= min(_PASSED_S, self.max_wait_s):
            return None
        fitting = (
            one
            for one in self
            if (one.lane, one.priority) == (Lane.WARM, first.priority) and one.tokens <= room
        )
        return max(fitting, key=lambda one: one.tokens, default=None)

    def first_cold(self) -> QueueEntry | None:
        return self._top(self._cold)

    def _top(self, heap: list[Any]) -> QueueEntry | None:
        while heap and not self._is_live(heap[0]):
            heapq.heappop(heap)
        return heap[0][-1] if heap else None

    def _is_live(self, item: tuple[Any, ...]) -> bool:
        return self._waiting.get(item[-1]) == item[-2]
