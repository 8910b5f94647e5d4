"""How much room this server has for a new conversation, by which a router places one."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from cachetools import TTLCache

from warmline.scheduler.hints import Hints
from warmline.scheduler.leases import MAX_LEASES, TURN_SECONDS

HALF_LIFE_S = 120.0  # of a pausing conversation's claim, since it may be over


class _Paused(NamedTuple):
    tenant: str
    conversation: str
    tokens: int
    since: float


class Room:
    """The tokens of the requests that are running or waiting, and of those that are expected back.

    The scheduler's leases can't tell: they fill whatever room there is, and an idle engine doesn't age them.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._running = clock, 0
        self._paused: TTLCache[str, _Paused] = TTLCache(MAX_LEASES, TURN_SECONDS, clock)  # by lease

    @contextmanager
    def running(self, hints: Hints, tokens: int) -> Iterator[None]:
        for lease in (hints.continues, hints.rival):
            self._paused.pop(lease, None)
        self._running += tokens
        try:
            yield
        finally:
            self._running -= tokens
        if hints.may_return or hints.breakpoints:
            self._paused[hints.lease] = _Paused(hints.tenant, hints.conversation, tokens, self._clock())

    def forget(self, tenant: str, conversation: str) -> None:
        for lease in [lease for lease, one in self._paused.items() if one[:2] == (tenant, conversation)]:
            self._paused.pop(lease, None)

    def share(self, gpu_tokens: int, ram_tokens: int) -> float:
        """From 0 to 1. Running requests need the GPU's cache, and the others may be in RAM."""
        now = self._clock()
        paused = sum(one.tokens * 0.5 ** ((now - one.since) / HALF_LIFE_S) for one in self._paused.values())
        return max(
            1 - max(self._running / gpu_tokens, (self._running + paused) / (gpu_tokens + ram_tokens)), 0
        )
