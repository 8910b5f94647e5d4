"""Admission by conversation.

A warm turn goes ahead and may take room from conversations that are pausing. A cold one gets only
room that no conversation is about to come back for, so the ones that are in stay in.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass

from warmline.scheduler.hints import Hints
from warmline.scheduler.leases import TURN_SECONDS, Lease, LeasePriority, Leases, Pool
from warmline.scheduler.returns import ReturnEstimator
from warmline.scheduler.settings import Settings
from warmline.scheduler.waiting import Lane, QueueEntry, WaitingQueue

_WARM_SHARE = 0.75  # of the turn before, still cached. With less, half-evicted turns rob each other in turn
_RESUME_S = 10.0
_SHORT = 256  # tokens to prefill
_FULL_S = 30.0  # for which the pool counts as full, after a request has waited for room


@dataclass(frozen=True)
class CachedPrefix:
    """The cached beginning of a request."""

    tokens: int
    blocks: list[int]


def _is_warm(entry: QueueEntry, hints: Hints, tokens: int) -> bool:
    return bool(hints.continues) and tokens >= _WARM_SHARE * min(hints.history_tokens, entry.tokens)


class Policy:
    """The decisions on which request starts and which lease gives way."""

    def __init__(self, pool: Pool, block_tokens: int, settings: Settings) -> None:
        self._pool, self._block_tokens, self._settings = pool, block_tokens, settings
        self.leases = Leases(pool, settings.breakpoint_share)
        self.queue = WaitingQueue(settings.max_wait_s)
        self.returns = ReturnEstimator(TURN_SECONDS)
        self._admitted = self._overdue = 0
        self._waited, self._refused_at = 0.0, -math.inf

    @property
    def has_begun(self) -> bool:
        """Whether a client's request has run. The self-test's steps are slow, and say nothing of speed."""
        return self._admitted > 0

    def arrive(self, entry: QueueEntry, hints: Hints, cached: CachedPrefix, now: float) -> None:
        """Sets the entry's lane. The caller adds it to the queue."""
        entry.is_short = entry.tokens - cached.tokens <= _SHORT
        entry.pace_s = self.returns.resumed(hints.continues, now)
        self.leases.release(hints.supersedes)
        self.leases.doubt(hints.rival)
        if _is_warm(entry, hints, cached.tokens):
            entry.lane = Lane.WARM
            self.leases.grant(entry, Lease(entry.tenant, cached.blocks, LeasePriority.CLAIMED, math.inf))
            self.leases.release(hints.continues)
        elif (
            2 * min(cached.tokens, max((tokens for tokens, _ in hints.breakpoints), default=0))
            >= entry.tokens
        ):
            entry.lane = Lane.MARKED

    def offloaded(self, entry: QueueEntry, hints: Hints, tokens: int) -> None:
        """A waiting turn is warm too if a CPU tier has its history. It needs no lease: it can load."""
        if _is_warm(entry, hints, tokens):
            is_ours = entry in self.queue  # vLLM may hold it in a queue of its own, to limit loads
            self.queue.remove(entry)
            entry.lane = Lane.WARM
            if is_ours:
                self.queue.add(entry)

    def is_full(self, now: float) -> bool:
        return now - self._refused_at < _FULL_S

    def make_room(self, entry: QueueEntry, hints: Hints, blocks: int, idle: bool, now: float) -> bool:
        """Whether a waiting request that needs `blocks` free ones may start. Gives up leases to that end."""
        if not (has_room := self._make_room(entry, hints, blocks, idle, now)):
            self._refused_at = now
        return has_room

    def _make_room(self, entry: QueueEntry, hints: Hints, blocks: int, idle: bool, now: float) -> bool:
        if idle:  # an engine with nothing to run holds nobody
            self.leases.reclaim(blocks, LeasePriority.CLAIMED, now)
            return True
        if blocks > self._pool.size:  # vLLM's way to put a request off for a step; no lease is to blame
            return False
        if entry.lane == Lane.RESUMING or self.queue.is_overdue(entry, now):
            return self.leases.reclaim(blocks, LeasePriority.CLAIMED, now)
        if entry.lane == Lane.WARM:
            return self.leases.reclaim(blocks, LeasePriority.DUE, now)
        if hints.continues:
            reach = LeasePriority.MARKED
        elif hints.may_return or self.leases.blocks > self._settings.breakpoint_share * self._pool.size:
            reach = LeasePriority.LATE
        else:
            reach = LeasePriority.EXCESS
        headroom = int(self._settings.headroom * self._pool.size) if self.leases or hints.may_return else 0
        return self.leases.reclaim(blocks + headroom, reach, now)

    def grow(self, blocks: int, now: float) -> bool:
        """Running work wins over every lease."""
        return self.leases.reclaim(blocks, LeasePriority.CLAIMED, now)

    def admitted(self, entry: QueueEntry, hints: Hints, now: float) -> None:
        self.leases.release(entry)
        self.leases.release(hints.continues)
        if entry.lane != Lane.RESUMING and not hints.is_probe:
            self.queue.served(entry)
            self._admitted += 1
            self._overdue += self.queue.is_overdue(entry, now)
            self._waited += now - entry.arrived

    def leave(self, entry: QueueEntry) -> None:
        """A request can end while it waits: by an abort, or by a token in flight when it was preempted."""
        self.queue.remove(entry)
        self.leases.release(entry)

    def mark(self, key: Hashable, hints: Hints, prefix: CachedPrefix, ttl_s: float, now: float) -> None:
        """`key` stands for the prefix, so a tenant that marks it again renews its one lease."""
        known = self.leases.get(key := (hints.tenant, key))
        expires = max(now + ttl_s, known.expires if known else now)
        owner = "" if known and known.conversation != hints.conversation else hints.conversation
        self.leases.grant(
            key, Lease(hints.tenant, prefix.blocks, LeasePriority.MARKED, expires, conversation=owner)
        )

    def finished(self, hints: Hints, prefix: CachedPrefix, tool: str, now: float, pace_s: float = 0) -> None:
        """`tool` is the one that the reply called, or empty."""
        self.returns.paused(hints.lease, hints.tenant, tool, now, pace_s)
        hold = self.returns.hold_s(
            hints.tenant, tool, self._pool.size * self._block_tokens, prefix.tokens, pace_s
        )
        self._lease_turn(hints, prefix, LeasePriority.LATE if tool else LeasePriority.IDLE, now, hold)

    def interrupted(self, hints: Hints, prefix: CachedPrefix, now: float) -> None:
        """The front end has stopped a reply to steer it, and sends the next run at once."""
        self._lease_turn(hints, prefix, LeasePriority.IDLE, now, _RESUME_S)

    def _lease_turn(
        self, hints: Hints, prefix: CachedPrefix, priority: LeasePriority, now: float, hold_s: float
    ) -> None:
        lease = Lease(
            hints.tenant, prefix.blocks, priority, now + TURN_SECONDS, now + hold_s, hints.conversation
        )
        self.leases.grant(hints.lease, lease)

    def leases_of(self, tenant: str, conversation: str) -> list[Hashable]:
        """A breakpoint that another conversation has marked too belongs to neither."""
        owner = tenant, conversation
        return [key for key, one in self.leases.items() if (one.tenant, one.conversation) == owner]

    def forget(self, tenant: str, conversation: str) -> None:
        for key in self.leases_of(tenant, conversation):
            self.leases.release(key)

    def figures(self) -> dict[str, float]:
        warm = self.queue.lanes[Lane.WARM]
        return {
            "pool_blocks": self._pool.size,
            "free_blocks": self._pool.free(),
            "leases": len(self.leases),
            "leased_blocks": self.leases.blocks,
            "lease_blocks_given_up_total": self.leases.given_up,
            "waiting_warm": warm,
            "waiting_cold": len(self.queue) - warm,
            "admitted_total": self._admitted,
            "admitted_overdue_total": self._overdue,
            "wait_seconds_total": self._waited,
        }
