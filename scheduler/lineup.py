"""The order of waiting requests: warm before cold, fair between tenants, and nobody past the longest wait."""

import heapq
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from itertools import count
from typing import Any


class Lane(IntEnum):
    RESUMING = 0  # was preempted
    WARM = 1  # continues a history that is cached
    MARKED = 2  # mostly lies under a breakpoint
    COLD = 3


@dataclass(eq=False)
class Ticket:
    request: Any
    tenant: str
    tokens: int
    priority: int
    lane: Lane
    arrived: float
    turn: float | None = None  # its place in the fair order; kept if it is put back


class Lineup:
    def __init__(self, max_wait_s: float) -> None:
        self._max_wait = max_wait_s
        self._waiting: dict[Ticket, int] = {}  # the number of its live entries in the heaps
        self._by_turn: list[tuple[int, Lane, float, int, Ticket]] = []
        self._by_age: list[tuple[float, int, Ticket]] = []
        self._numbers = count()
        # Start-time fair queueing, in tokens: a tenant's next turn comes after the work of its last.
        self._round = 0.0
        self._next_turn: dict[str, float] = {}
        self.lanes: Counter[Lane] = Counter()

    def __len__(self) -> int:
        return len(self._waiting)

    def __iter__(self) -> Iterator[Ticket]:
        return iter(self._waiting)

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self._waiting

    def add(self, ticket: Ticket) -> None:
        if ticket.turn is None:
            ticket.turn = max(self._round, self._next_turn.get(ticket.tenant, 0))
            if ticket.lane >= Lane.MARKED:
                self._next_turn[ticket.tenant] = ticket.turn + ticket.tokens
        number = self._waiting[ticket] = next(self._numbers)
        order = ticket.turn if ticket.lane >= Lane.MARKED else ticket.arrived
        heapq.heappush(self._by_turn, (ticket.priority, ticket.lane, order, number, ticket))
        heapq.heappush(self._by_age, (ticket.arrived, number, ticket))
        self.lanes[ticket.lane] += 1

    def remove(self, ticket: Ticket) -> None:
        if self._waiting.pop(ticket, None) is not None:
            self.lanes[ticket.lane] -= 1
            if len(self._by_turn) + len(self._by_age) > 4 * len(self._waiting):  # let go of dead entries
                self._by_turn = sorted(entry for entry in self._by_turn if self._is_live(entry))
                self._by_age = sorted(entry for entry in self._by_age if self._is_live(entry))

    def served(self, ticket: Ticket) -> None:
        self._round = max(self._round, ticket.turn or 0)

    def is_overdue(self, ticket: Ticket, now: float) -> bool:
        return now - ticket.arrived >= self._max_wait

    def first(self, now: float) -> Ticket:
        oldest = self._top(self._by_age)
        return oldest if self.is_overdue(oldest, now) else self._top(self._by_turn)

    def _top(self, heap: list[Any]) -> Ticket:
        while not self._is_live(heap[0]):
            heapq.heappop(heap)
        ticket: Ticket = heap[0][-1]
        return ticket

    def _is_live(self, entry: tuple[Any, ...]) -> bool:
        return self._waiting.get(entry[-1]) == entry[-2]
