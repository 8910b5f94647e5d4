"""Admission by conversation.

A warm turn goes ahead and may take room from conversations that are pausing. A cold one gets only
room that no conversation is about to come back for, so the ones that are in stay in.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass

from warmline.scheduler.hints import Hints
from warmline.scheduler.leases import TURN_SECONDS, Lease, Leases, Pool, Rank
from warmline.scheduler.lineup import Lane, Lineup, Ticket
from warmline.scheduler.returns import Returns
from warmline.scheduler.settings import Settings

_WARM_SHARE = 0.75  # of the turn before, still cached. With less, half-evicted turns rob each other in turn
_RESUME_S = 10.0


@dataclass(frozen=True)
class Prefix:
    """The cached beginning of a request."""

    tokens: int
    blocks: list[int]


def _is_warm(ticket: Ticket, hints: Hints, tokens: int) -> bool:
    return bool(hints.continues) and tokens >= _WARM_SHARE * min(hints.history_tokens, ticket.tokens)


class Policy:
    def __init__(self, pool: Pool, block_tokens: int, settings: Settings) -> None:
        self._pool, self._block_tokens, self._settings = pool, block_tokens, settings
        self.leases = Leases(pool, settings.breakpoint_share)
        self.lineup = Lineup(settings.max_wait_s)
        self.returns = Returns(TURN_SECONDS)
        self._admitted = self._overdue = 0
        self._waited = 0.0

    @property
    def has_begun(self) -> bool:
        """Whether a client's request has run. The self-test's steps are slow, and say nothing of speed."""
        return self._admitted > 0

    def arrive(self, ticket: Ticket, hints: Hints, cached: Prefix, now: float) -> None:
        """Sets the ticket's lane. The caller adds it to the lineup."""
        self.returns.resumed(hints.continues, now)
        self.leases.release(hints.supersedes)
        self.leases.doubt(hints.rival)
        if _is_warm(ticket, hints, cached.tokens):
            ticket.lane = Lane.WARM
            self.leases.grant(ticket, Lease(ticket.tenant, cached.blocks, Rank.CLAIMED, math.inf))
            self.leases.release(hints.continues)
        elif (
            2 * min(cached.tokens, max((tokens for tokens, _ in hints.breakpoints), default=0))
            >= ticket.tokens
        ):
            ticket.lane = Lane.MARKED

    def offloaded(self, ticket: Ticket, hints: Hints, tokens: int) -> None:
        """A waiting turn is warm too if a CPU tier has its history. It needs no lease: it can load."""
        if _is_warm(ticket, hints, tokens):
            is_ours = ticket in self.lineup  # vLLM may hold it in a queue of its own, to limit loads
            self.lineup.remove(ticket)
            ticket.lane = Lane.WARM
            if is_ours:
                self.lineup.add(ticket)

    def make_room(self, ticket: Ticket, hints: Hints, blocks: int, idle: bool, now: float) -> bool:
        """Whether a waiting request that needs `blocks` free ones may start. Gives up leases to that end."""
        if idle:  # an engine with nothing to run holds nobody
            self.leases.reclaim(blocks, Rank.CLAIMED, now)
            return True
        if blocks > self._pool.size:  # vLLM's way to put a request off for a step; no lease is to blame
            return False
        if ticket.lane == Lane.RESUMING or self.lineup.is_overdue(ticket, now):
            return self.leases.reclaim(blocks, Rank.CLAIMED, now)
        if ticket.lane == Lane.WARM:
            return self.leases.reclaim(blocks, Rank.DUE, now)
        if hints.continues:
            reach = Rank.MARKED
        elif hints.may_return or self.leases.blocks > self._settings.breakpoint_share * self._pool.size:
            reach = Rank.LATE
        else:
            reach = Rank.EXCESS
        headroom = int(self._settings.headroom * self._pool.size) if self.leases or hints.may_return else 0
        return self.leases.reclaim(blocks + headroom, reach, now)

    def grow(self, blocks: int, now: float) -> bool:
        """Running work wins over every lease."""
        return self.leases.reclaim(blocks, Rank.CLAIMED, now)

    def admitted(self, ticket: Ticket, hints: Hints, now: float) -> None:
        self.leases.release(ticket)
        self.leases.release(hints.continues)
        if ticket.lane != Lane.RESUMING and not hints.is_probe:
            self.lineup.served(ticket)
            self._admitted += 1
            self._overdue += self.lineup.is_overdue(ticket, now)
            self._waited += now - ticket.arrived

    def leave(self, ticket: Ticket) -> None:
        """A request can end while it waits: by an abort, or by a token in flight when it was preempted."""
        self.lineup.remove(ticket)
        self.leases.release(ticket)

    def mark(self, key: Hashable, hints: Hints, prefix: Prefix, ttl_s: float, now: float) -> None:
        """`key` stands for the prefix, so marking it again renews one lease."""
        known = self.leases.get(key)
        expires = max(now + ttl_s, known.expires if known else now)
        owner = "" if known and known.conversation != hints.conversation else hints.conversation
        self.leases.grant(key, Lease(hints.tenant, prefix.blocks, Rank.MARKED, expires, conversation=owner))

    def finished(self, hints: Hints, prefix: Prefix, tool: str, now: float) -> None:
        """`tool` is the one that the reply called, or empty."""
        self.returns.paused(hints.lease, hints.tenant, tool, now)
        hold = self.returns.hold_s(hints.tenant, tool, self._pool.size * self._block_tokens)
        self._lease_turn(hints, prefix, Rank.LATE if tool else Rank.IDLE, now, hold)

    def interrupted(self, hints: Hints, prefix: Prefix, now: float) -> None:
        """The front end has stopped a reply to steer it, and sends the next run at once."""
        self._lease_turn(hints, prefix, Rank.IDLE, now, _RESUME_S)

    def _lease_turn(self, hints: Hints, prefix: Prefix, rank: Rank, now: float, hold_s: float) -> None:
        lease = Lease(hints.tenant, prefix.blocks, rank, now + TURN_SECONDS, now + hold_s, hints.conversation)
        self.leases.grant(hints.lease, lease)

    def leases_of(self, tenant: str, conversation: str) -> list[Hashable]:
        """A breakpoint that another conversation has marked too belongs to neither."""
        return [
            key
            for key, one in self.leases.items()
            if (one.tenant, one.conversation) == (tenant, conversation)
        ]

    def forget(self, tenant: str, conversation: str) -> None:
        for key in self.leases_of(tenant, conversation):
            self.leases.release(key)

    def figures(self) -> dict[str, float]:
        warm = self.lineup.lanes[Lane.WARM]
        return {
            "pool_blocks": self._pool.size,
            "free_blocks": self._pool.free(),
            "leases": len(self.leases),
            "leased_blocks": self.leases.blocks,
            "lease_blocks_given_up_total": self.leases.given_up,
            "waiting_warm": warm,
            "waiting_cold": len(self.lineup) - warm,
            "admitted_total": self._admitted,
            "admitted_overdue_total": self._overdue,
            "wait_seconds_total": self._waited,
        }
