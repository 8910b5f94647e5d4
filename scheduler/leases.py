"""Leases: blocks kept for a request that is expected, and the order in which they are given up."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

TURN_SECONDS = 600.0  # how long a conversation's last turn is leased, if nothing needs the room
MAX_LEASES = 4096


class Pool(Protocol):
    """The engine's blocks, by number. A pinned block can't be evicted; pins are counted."""

    size: int

    def free(self) -> int: ...

    def pin(self, blocks: Sequence[int]) -> None: ...

    def unpin(self, blocks: Sequence[int]) -> None:
        """In the order in which they should be evicted."""


class Rank(IntEnum):
    """Lower ranks are given up first. Blocks under no lease go before all of them."""

    DOUBTFUL = 0  # the conversation seems to have left this line
    IDLE = 1  # a turn that ended in a reply to the user
    EXCESS = 2  # a breakpoint beyond its tenant's budget
    LATE = 3  # a turn that ended in a call, whose result is not expected soon
    MARKED = 4  # a breakpoint
    DUE = 5  # a turn whose successor is expected soon
    CLAIMED = 6  # the history of a request that is waiting


@dataclass(eq=False)
class Lease:
    tenant: str
    blocks: list[int]  # in the order of their tokens
    rank: Rank  # once it is no longer due
    expires: float
    due_until: float = -math.inf


class Leases:
    def __init__(self, pool: Pool, breakpoint_share: float) -> None:
        self._pool, self._share = pool, breakpoint_share
        self._leases: dict[Hashable, Lease] = {}
        self._holders: Counter[int] = Counter()
        self._marked: defaultdict[str, Counter[int]] = defaultdict(Counter)
        self._order: list[tuple[Rank, Hashable]] = []
        self._stale_at = -math.inf  # when `_order` must be made again
        self.given_up = 0

    def __len__(self) -> int:
        return len(self._leases)

    @property
    def blocks(self) -> int:
        """Shared blocks count once."""
        return len(self._holders)

    def get(self, key: Hashable) -> Lease | None:
        return self._leases.get(key)

    def grant(self, key: Hashable, lease: Lease) -> None:
        """Replaces any lease under `key`."""
        self._pool.pin(lease.blocks)  # before the old one lets go of the blocks that they share
        self.release(
            key if key in self._leases or len(self._leases) < MAX_LEASES else next(iter(self._leases))
        )
        if lease.blocks:
            self._leases[key] = lease
            self._holders.update(lease.blocks)
            if lease.rank == Rank.MARKED:
                self._marked[lease.tenant].update(lease.blocks)
            self._stale_at = -math.inf

    def release(self, key: Hashable) -> None:
        if lease := self._leases.get(key):
            self._trim(key, len(lease.blocks))

    def clear(self) -> None:
        for key in list(self._leases):
            self.release(key)

    def doubt(self, key: Hashable) -> None:
        if lease := self._leases.get(key):
            lease.rank, lease.due_until, self._stale_at = Rank.DOUBTFUL, -math.inf, -math.inf

    def expire(self, now: float) -> None:
        if now >= self._stale_at:
            for key in [key for key, lease in self._leases.items() if lease.expires <= now]:
                self.release(key)
            # Within a rank, what was used longest ago goes first: the dict is in the order of granting.
            self._order = sorted(self._ranked(now), key=lambda entry: entry[0])
            moments = (time for lease in self._leases.values() for time in (lease.expires, lease.due_until))
            self._stale_at = min((time for time in moments if time > now), default=math.inf)

    def reclaim(self, wanted: int, reach: Rank, now: float) -> bool:
        """Give up leases of at most `reach`, each from its tail, until `wanted` blocks are free."""
        if self._pool.free() >= wanted:
            return True
        self.expire(now)
        for rank, key in self._order:
            if rank > reach:
                break
            while (lease := self._leases.get(key)) and (count := wanted - self._pool.free()) > 0:
                if rank == Rank.EXCESS and (count := min(count, self._excess(lease.tenant))) <= 0:
                    break
                # Blocks that others hold too free nothing, so each round takes a part of the lease at least.
                count = min(max(count, len(lease.blocks) // 256), len(lease.blocks))
                self.given_up += count
                self._trim(key, count)
            if self._pool.free() >= wanted:
                return True
        return False

    def _ranked(self, now: float) -> Iterator[tuple[Rank, Hashable]]:
        for key, lease in self._leases.items():
            if lease.rank == Rank.MARKED and self._excess(lease.tenant) > 0:
                yield Rank.EXCESS, key
            yield Rank.DUE if now < lease.due_until else lease.rank, key

    def _excess(self, tenant: str) -> int:
        return len(self._marked[tenant]) - int(self._share * self._pool.size / len(self._marked))

    def _trim(self, key: Hashable, count: int) -> None:
        lease = self._leases[key]
        tail = lease.blocks[-count:][::-1]
        del lease.blocks[-count:]
        self._pool.unpin(tail)
        _subtract(self._holders, tail)
        if lease.rank == Rank.MARKED:
            _subtract(self._marked[lease.tenant], tail)
            if not self._marked[lease.tenant]:
                del self._marked[lease.tenant]
        if not lease.blocks:
            del self._leases[key]
            self._stale_at = -math.inf


def _subtract(counts: Counter[int], blocks: Sequence[int]) -> None:
    for block in blocks:
        if (count := counts.pop(block)) > 1:
            counts[block] = count - 1
