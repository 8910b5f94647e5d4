"""Leases: blocks kept for a request that is expected, and the order in which they are given up."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import count
from typing import Any, Protocol

TURN_SECONDS = 600.0  # how long a conversation's last turn is leased, if nothing needs the room
MAX_LEASES = 4096


class Pool(Protocol):
    """The engine's blocks, by number or by hash. A pinned block can't be evicted; pins are counted."""

    size: int

    def free(self) -> int: ...

    def pin(self, blocks: Sequence[Any]) -> None: ...

    def unpin(self, blocks: Sequence[Any]) -> None:
        """In the order in which they should be evicted."""


class LeasePriority(IntEnum):
    """The order in which leases are given up, lowest first. Blocks under no lease go before all."""

    DOUBTFUL = 0  # the conversation seems to have left this line
    IDLE = 1  # a turn that ended in a reply to the user
    EXCESS = 2  # a breakpoint beyond its tenant's budget
    LATE = 3  # a turn that ended in a call, whose result is not expected soon
    MARKED = 4  # a breakpoint
    DUE = 5  # a turn whose successor is expected soon
    CLAIMED = 6  # the history of a request that is waiting


@dataclass(eq=False)
class Lease:
    """Blocks that are kept for a request that is expected."""

    tenant: str
    blocks: list[Any]  # in the order of their tokens
    priority: LeasePriority  # once it is no longer due
    expires: float
    due_until: float | None = None
    conversation: str = ""  # if it is of one alone
    cuts: Sequence[int] | None = None  # the only lengths to which it can shrink and still give a hit

    @property
    def standing(self) -> LeasePriority:
        return self.priority if self.due_until is None else LeasePriority.DUE


class Leases:
    """All leases on one pool."""

    def __init__(self, pool: Pool, breakpoint_share: float) -> None:
        self._pool, self._share = pool, breakpoint_share
        self._leases: dict[Hashable, Lease] = {}
        self._by_priority: list[dict[Hashable, Lease]] = [{} for _ in LeasePriority]  # each oldest first
        self._alarms: list[tuple[float, int, Hashable]] = []  # a heap: when a lease may sink or expire
        self._numbers = count()
        self._holders: Counter[int] = Counter()
        self._counts: Counter[str] = Counter()  # of leases, by tenant
        self._marked: defaultdict[str, Counter[int]] = defaultdict(Counter)
        self.given_up = 0

    def __len__(self) -> int:
        return len(self._leases)

    @property
    def blocks(self) -> int:
        """Shared blocks count once."""
        return len(self._holders)

    def shared(self, pins: Callable[[int], int]) -> int:
        """The leased blocks that a request holds too. `pins` counts a block's holders of both kinds."""
        return sum(pins(block) > holders for block, holders in self._holders.items())

    def get(self, key: Hashable) -> Lease | None:
        return self._leases.get(key)

    def items(self) -> list[tuple[Hashable, Lease]]:
        return list(self._leases.items())

    def weakest_first(self, reach: LeasePriority) -> list[tuple[Hashable, Lease]]:
        return [pair for leases in self._by_priority[: reach + 1] for pair in leases.items()]

    def grant(self, key: Hashable, lease: Lease) -> None:
        """Replaces any lease under `key`."""
        self._pool.pin(lease.blocks)  # before the old one lets go of the blocks that they share
        has_room = key in self._leases or len(self._leases) < MAX_LEASES
        self.release(key if has_room else self._most_spare())
        if lease.blocks:
            self._leases[key] = self._by_priority[lease.standing][key] = lease
            self._holders.update(lease.blocks)
            self._counts[lease.tenant] += 1
            if lease.priority == LeasePriority.MARKED:
                self._marked[lease.tenant].update(lease.blocks)
            self._set_alarm(key)
            if len(self._alarms) > 4 * MAX_LEASES:  # most are of leases that are gone
                self._alarms.clear()
                for live in self._leases:
                    self._set_alarm(live)

    def _most_spare(self) -> Hashable:
        """The weakest lease of the tenant that has most. Its turns go before its breakpoints, even if due."""
        ((tenant, _),) = self._counts.most_common(1)
        order = sorted(LeasePriority, key=lambda one: one in (LeasePriority.MARKED, LeasePriority.CLAIMED))
        return next(key for at in order for key, one in self._by_priority[at].items() if one.tenant == tenant)

    def release(self, key: Hashable) -> None:
        if lease := self._leases.get(key):
            self._trim(key, len(lease.blocks))

    def clear(self) -> None:
        for key in list(self._leases):
            self.release(key)

    def doubt(self, key: Hashable) -> None:
        if key in self._leases:
            self._sink(key, LeasePriority.DOUBTFUL)

    def hold(self, key: Hashable) -> None:
        """It counts as due for as long as it lasts."""
        if lease := self._leases.get(key):
            self._by_priority[LeasePriority.DUE][key] = self._by_priority[lease.standing].pop(key)
            lease.due_until = lease.expires

    def expire(self, now: float) -> None:
        while self._alarms and self._alarms[0][0] <= now:
            key = heapq.heappop(self._alarms)[-1]
            if (lease := self._leases.get(key)) and lease.expires <= now:
                self.release(key)
            elif lease and lease.due_until is not None and lease.due_until <= now:
                self._sink(key, lease.priority)

    def reclaim(self, wanted: int, reach: LeasePriority, now: float) -> bool:
        """Give up leases of at most `reach`, each from its tail, until `wanted` blocks are free."""
        if self._pool.free() >= wanted:
            return True
        self.expire(now)
        for is_excess, key, lease in self._to_give_up(reach):
            while lease.blocks and (short := wanted - self._pool.free()) > 0:
                if is_excess and (short := min(short, self._excess(lease.tenant))) <= 0:
                    break
                # Blocks that others hold too free nothing, so each round takes a part of the lease at least.
                part = min(max(short, len(lease.blocks) // 256), len(lease.blocks))
                if lease.cuts is not None:
                    rest = len(lease.blocks) - part
                    part += rest - max((cut for cut in lease.cuts if cut <= rest), default=0)
                self.given_up += part
                self._trim(key, part)
            if self._pool.free() >= wanted:
                return True
        return False

    def _to_give_up(self, reach: LeasePriority) -> Iterator[tuple[bool, Hashable, Lease]]:
        """Breakpoints come twice: first for the part that is beyond their tenant's budget."""
        for priority in range(reach + 1):
            is_excess = priority == LeasePriority.EXCESS
            leases = self._by_priority[LeasePriority.MARKED if is_excess else priority]
            for key in list(leases):
                yield is_excess, key, leases[key]

    def _set_alarm(self, key: Hashable) -> None:
        """A claim gets none: it would never ring, and its key would keep a whole request in memory."""
        lease = self._leases[key]
        when = lease.expires if lease.due_until is None else min(lease.due_until, lease.expires)
        if when < math.inf:
            heapq.heappush(self._alarms, (when, next(self._numbers), key))

    def _sink(self, key: Hashable, priority: LeasePriority) -> None:
        lease = self._by_priority[priority][key] = self._by_priority[self._leases[key].standing].pop(key)
        lease.priority, lease.due_until = priority, None
        self._set_alarm(key)

    def _excess(self, tenant: str) -> int:
        return len(self._marked[tenant]) - int(self._share * self._pool.size / len(self._marked))

    def _trim(self, key: Hashable, part: int) -> None:
        lease = self._leases[key]
        tail = lease.blocks[-part:][::-1]
        del lease.blocks[-part:]
        self._pool.unpin(tail)
        _subtract(self._holders, tail)
        if lease.priority == LeasePriority.MARKED:
            _subtract(self._marked[lease.tenant], tail)
            if not self._marked[lease.tenant]:
                del self._marked[lease.tenant]
        if not lease.blocks:
            del self._leases[key], self._by_priority[lease.standing][key]
            self._counts[lease.tenant] -= 1


def _subtract(counts: Counter[int], blocks: Sequence[int]) -> None:
    for block in blocks:
        if (holders := counts.pop(block)) > 1:
            counts[block] = holders - 1
