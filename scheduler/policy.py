"""Admission by conversation.

A warm turn goes ahead and may take room from conversations that are pausing. A cold one gets only
room that no conversation is about to come back for, so the ones that are in stay in.

With a RAM tier that rule is applied to the GPU and the RAM together. Losing the GPU's room then costs only a
load, so its leases hold nobody back.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from warmline.scheduler.hints import Hints
from warmline.scheduler.leases import TURN_SECONDS, Lease, LeasePriority, Leases, Pool
from warmline.scheduler.prefix import CachedPrefix
from warmline.scheduler.returns import ReturnEstimator
from warmline.scheduler.settings import Settings
from warmline.scheduler.waiting import Lane, QueueEntry, WaitingQueue

_WARM_SHARE = 0.75  # of the turn before, still cached. With less, half-evicted turns rob each other in turn
_RESUME_S = 10.0
_SAVING_S = 10.0  # the longest that a copy to RAM may keep blocks
_SHORT = 256  # tokens to prefill
# A slower model has longer queues. If most requests in one are overdue, they evict each other in turn.
_WAIT_TOKENS, _WAIT_S = 4_000_000, (120.0, 300.0)
_FULL_S = 30.0  # for which the pool counts as full, after a request has waited for room


class TierPool(Pool, Protocol):
    """The GPU and the RAM tier together."""

    block_tokens: float

    def claim(self, entry: QueueEntry, earlier: Sequence[bytes]) -> CachedPrefix: ...

    def blocks_to_start(self, request: Any) -> int: ...


def _is_warm(entry: QueueEntry, hints: Hints, tokens: int) -> bool:
    return bool(hints.continues) and tokens >= _WARM_SHARE * min(hints.history_tokens, entry.tokens)


def _of(terms: Lease, prefix: CachedPrefix) -> Lease:
    return replace(terms, blocks=list(prefix.blocks), cuts=prefix.cuts)


class Policy:
    """The decisions on which request starts and which lease gives way."""

    def __init__(
        self, pool: Pool, block_tokens: int, settings: Settings, tier: TierPool | None = None
    ) -> None:
        self._pool, self._settings, self._tier = pool, settings, tier
        self.leases = Leases(pool, settings.breakpoint_share)  # on the GPU
        self.kept = Leases(tier, settings.breakpoint_share) if tier else self.leases  # anywhere
        self.levels = [self.leases, self.kept] if tier else [self.leases]
        self._size = (tier or pool).size
        self._tokens = int(self._size * (tier.block_tokens if tier else block_tokens))
        self.queue = WaitingQueue(_WAIT_S[0] if settings.max_wait_s is None else settings.max_wait_s)
        self.returns = ReturnEstimator(TURN_SECONDS)
        self._admitted = self._overdue = 0
        self._waited, self._refused_at = 0.0, -math.inf

    @property
    def has_begun(self) -> bool:
        """Whether a client's request has run. The self-test's steps are slow, and say nothing of speed."""
        return self._admitted > 0

    def paced(self, token_s: float) -> None:
        """Sets the longest wait by the time that a token takes to prefill, unless the operator has set it."""
        if self._settings.max_wait_s is None:
            self.queue.max_wait_s = min(max(_WAIT_TOKENS * token_s, _WAIT_S[0]), _WAIT_S[1])

    def arrive(self, entry: QueueEntry, hints: Hints, cached: CachedPrefix, now: float) -> None:
        """Sets the entry's lane. The caller adds it to the queue."""
        entry.is_short = entry.tokens - cached.tokens <= _SHORT
        entry.pace_s = self.returns.resumed(hints.continues, now)
        for leases in self.levels:
            leases.release(hints.supersedes)
        self.leases.doubt(hints.rival)
        if _is_warm(entry, hints, cached.tokens):
            entry.lane = Lane.WARM
            priority = LeasePriority.LATE if self._tier else LeasePriority.CLAIMED
            self.leases.grant(entry, _of(Lease(entry.tenant, [], priority, math.inf), cached))
            self.leases.release(hints.continues)
            self._keep(entry, hints, now)
        elif (
            2 * min(cached.tokens, max((tokens for tokens, _ in hints.breakpoints), default=0))
            >= entry.tokens
        ):
            entry.lane = Lane.MARKED

    def offloaded(self, entry: QueueEntry, hints: Hints, tokens: int, now: float) -> None:
        """A waiting turn is warm too if a tier has so many `tokens` of its history."""
        if _is_warm(entry, hints, tokens):
            self.queue.make_warm(entry)
            self._keep(entry, hints, now)

    def let_in(self, entry: QueueEntry, hints: Hints, now: float) -> bool:
        """Moves a cold request in among the warm turns, if the tier has room: no hold would save any time."""
        if self._tier and self._may_enter(entry, hints, self._tier.blocks_to_start(entry.request), now):
            self.queue.make_warm(entry)
            self._keep(entry, hints, now)
        return entry.lane == Lane.WARM

    def _keep(self, entry: QueueEntry, hints: Hints, now: float) -> None:
        """Gives a request its room in the tier, until it ends."""
        if self._tier and not self.kept.get(entry):
            earlier = self.kept.get(hints.continues)
            claim = self._tier.claim(entry, earlier.blocks if earlier else ())
            self.kept.grant(entry, _of(Lease(entry.tenant, [], LeasePriority.CLAIMED, math.inf), claim))
            self.kept.release(hints.continues)
            self.kept.reclaim(0, LeasePriority.DUE, now)

    def is_full(self, now: float) -> bool:
        return now - self._refused_at < _FULL_S

    def make_room(self, entry: QueueEntry, hints: Hints, blocks: int, idle: bool, now: float) -> bool:
        """Whether a waiting request that needs `blocks` free ones may start. Gives up leases to that end."""
        if idle:  # an engine with nothing to run holds nobody
            self.leases.reclaim(blocks, LeasePriority.CLAIMED, now)
            return True
        if blocks > self._pool.size:  # vLLM's way to put a request off for a step; no lease is to blame
            return False
        if entry.lane == Lane.RESUMING or self.queue.is_overdue(entry, now):
            reach = LeasePriority.DUE if self._tier else LeasePriority.CLAIMED
        elif entry.lane == Lane.WARM:
            reach = LeasePriority.DUE
        elif not self._tier:
            return self._may_enter(entry, hints, blocks, now)
        elif self._may_enter(entry, hints, self._tier.blocks_to_start(entry.request), now):
            reach = LeasePriority.DUE
        else:
            return False
        if not (has_room := self.leases.reclaim(blocks, reach, now)) and not self._tier:
            self._refused_at = now
        return has_room

    def _may_enter(self, entry: QueueEntry, hints: Hints, blocks: int, now: float) -> bool:
        """Whether a cold request gets so many `blocks` of the largest pool."""
        if hints.continues:
            reach = LeasePriority.MARKED
        elif hints.may_return or self.kept.blocks > self._settings.breakpoint_share * self._size:
            reach = LeasePriority.LATE
        else:
            reach = LeasePriority.EXCESS
        headroom = int(self._settings.headroom * self._size) if self.kept or hints.may_return else 0
        if not (has_room := self.kept.reclaim(blocks + headroom, reach, now)):
            self._refused_at = now
        return has_room

    def grow(self, blocks: int, now: float) -> bool:
        """Running work wins over every lease."""
        return self.leases.reclaim(blocks, LeasePriority.CLAIMED, now)

    def admitted(self, entry: QueueEntry, hints: Hints, now: float) -> None:
        self.leases.release(entry)
        self.leases.release(hints.continues)
        self._keep(entry, hints, now)
        if entry.lane != Lane.RESUMING and not hints.is_probe:
            self.queue.served(entry)
            self._admitted += 1
            self._overdue += self.queue.is_overdue(entry, now)
            self._waited += now - entry.arrived

    def leave(self, entry: QueueEntry) -> None:
        """A request can end while it waits: by an abort, or by a token in flight when it was preempted."""
        self.queue.remove(entry)
        for leases in self.levels:
            leases.release(entry)

    def mark(self, key: Hashable, hints: Hints, prefix: CachedPrefix, ttl_s: float, now: float) -> None:
        """`key` stands for the prefix, so a tenant that marks it again renews its one lease."""
        known = self.kept.get(key := (hints.tenant, key))
        expires = max(now + ttl_s, known.expires if known else now)
        owner = "" if known and known.conversation != hints.conversation else hints.conversation
        self._grant(key, Lease(hints.tenant, [], LeasePriority.MARKED, expires, conversation=owner), prefix)

    def finished(self, hints: Hints, prefix: CachedPrefix, tool: str, now: float, pace_s: float = 0) -> None:
        """`tool` is the one that the reply called, or empty."""
        self.returns.paused(hints.lease, hints.tenant, tool, now, pace_s)
        hold = self.returns.hold_s(hints.tenant, tool, self._tokens, prefix.tokens, pace_s)
        self._lease_turn(hints, prefix, LeasePriority.LATE if tool else LeasePriority.IDLE, now, hold)

    def interrupted(self, hints: Hints, prefix: CachedPrefix, now: float) -> None:
        """The front end has stopped a reply to steer it, and sends the next run at once."""
        self._lease_turn(hints, prefix, LeasePriority.IDLE, now, _RESUME_S)

    def _lease_turn(
        self, hints: Hints, prefix: CachedPrefix, priority: LeasePriority, now: float, hold_s: float
    ) -> None:
        lease = Lease(hints.tenant, [], priority, now + TURN_SECONDS, now + hold_s, hints.conversation)
        self._grant(hints.lease, lease, prefix)

    def _grant(self, key: Hashable, terms: Lease, prefix: CachedPrefix) -> None:
        """The tier keeps turns for minutes, after which their age says more than how they ended."""
        if prefix.in_tier:
            priority = max(terms.priority, LeasePriority.LATE)
            self.kept.grant(key, _of(replace(terms, priority=priority), prefix.in_tier))
            terms = replace(terms, due_until=None)
        self.leases.grant(key, _of(terms, prefix))

    def saving(self, key: Hashable, hints: Hints, prefix: CachedPrefix, now: float) -> None:
        """Keeps waiting requests out of blocks that are being copied to RAM. The caller releases `key`."""
        self.leases.grant(key, _of(Lease(hints.tenant, [], LeasePriority.CLAIMED, now + _SAVING_S), prefix))

    def leases_of(self, tenant: str, conversation: str) -> list[Hashable]:
        """A breakpoint that another conversation has marked too belongs to neither."""
        owner, found = (tenant, conversation), (pair for leases in self.levels for pair in leases.items())
        return [key for key, one in found if (one.tenant, one.conversation) == owner]

    def forget(self, tenant: str, conversation: str) -> None:
        for key in self.leases_of(tenant, conversation):
            for leases in self.levels:
                leases.release(key)

    def doubt(self, tenant: str, conversation: str) -> None:
        """It may be over. A breakpoint keeps the time that its client asked for."""
        for key in self.leases_of(tenant, conversation):
            for leases in self.levels:
                if (lease := leases.get(key)) and lease.priority != LeasePriority.MARKED:
                    leases.doubt(key)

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
