"""The gain over stock vLLM: the prompt tokens that it would have computed, less those that we computed.

Stock is taken to have the same cache on the GPU, and no tier. Each turn's plain prompt goes through a model
of that cache, and our own prompt through another. What the two differ by is the planner's, and what we
really computed less than the second is the scheduler's and the tiers'.
"""

import sys
import threading
import time
from array import array
from bisect import bisect
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import islice
from weakref import WeakSet

from cachetools import LRUCache

from warmline.server.context.sizes import Sizes
from warmline.server.inspector.shadow import Blocks, ShadowCache, blocks_of
from warmline.server.planner.plan import Limits
from warmline.server.planner.stock import StockPrompt
from warmline.server.reply import Gain, Report, Usage

_REMEMBERED = 4096  # conversations
_MOST_MISSED = 64
ESTIMATED = (
    "stock's evictions, from a model of its cache with no tier, which is rough while agents queue",
    "stock's prompt where ours was rewritten, from its beginning and our history",
    "the seconds, from the speed of this server's own prefills",
)
OF_STATES = "stock's hits on this model, as if it kept a state at every block. It keeps fewer"


@dataclass(eq=False)
class Visit:
    """One run, in the model. Each pair is for stock's prompt and for ours."""

    conversation: Hashable
    salt: int
    tokens: "tuple[array[int], array[int]]"
    blocks: list[Blocks]
    computed: tuple[int, int] = (0, 0)
    began: float = 0
    used: float = 0  # when its blocks last were
    # The other conversations that took turns while it was open: when each began, and the last one's blocks.
    passed_by: dict[Hashable, tuple[list[float], list[Blocks]]] = field(default_factory=dict)


@dataclass(frozen=True)
class _Pause:
    """A conversation between two turns. `missed` has the others' turns that went by while we held it back."""

    since: float
    # By conversation: how many, less those that it missed of this one's; and its blocks.
    missed: dict[Hashable, tuple[int, list[Blocks]]]


class Baseline:
    """Stock vLLM, as it would be after the same requests. It is safe for several threads.

    Stock holds no conversation back, so there they would have taken turns about. The model therefore lets
    a request that is open use the cache between any other's turns, and later does the same for those others.
    """

    def __init__(
        self, limits: Limits, sizes: Sizes | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._block, self._sizes, self._clock, self._lock = limits.block, sizes, clock, threading.Lock()
        self._caches = [ShadowCache(limits.gpu // limits.block or sys.maxsize) for _ in range(2)]
        self._open: WeakSet[Visit] = WeakSet()
        self._pauses: LRUCache[Hashable, _Pause] = LRUCache(_REMEMBERED)
        self.estimated = [*ESTIMATED, *[OF_STATES] * limits.has_states]

    def arrive(self, stock: StockPrompt, conversation: Hashable, salt: int) -> Visit:
        tokens = stock.tokens, stock.ours
        visit = Visit(conversation, salt, tokens, self._blocks(tokens, array("I"), salt))
        with self._lock:
            visit.began = visit.used = self._clock()
            if pause := self._pauses.get(conversation):
                self._take_turns_about(visit, pause)
            found = self._serve(visit.blocks)
            self._open.add(visit)
        theirs, ours = (
            min(hit, (len(own) - 1) // self._block) * self._block
            for hit, own in zip(found, tokens, strict=True)
        )
        opening = sum(len(one.tokens) for one in stock.opening.pieces) if stock.opening else 0
        added = stock.newly_added if theirs > opening else stock.added
        notes = self._sizes.total(added) if added and self._sizes else 0
        visit.computed = max(len(stock.tokens) - theirs - notes, 1), len(stock.ours) - ours
        return visit

    def leave(self, visit: Visit, reply: "array[int]", queue_s: float) -> None:
        """`queue_s` is how long we held it back."""
        blocks = self._blocks(visit.tokens, reply[:-1], visit.salt)  # the last token is never read
        with self._lock:
            self._open.discard(visit)
            self._serve(blocks)
            before = self._pauses.get(visit.conversation)
            missed = dict(before.missed) if before else {}
            for other, (times, own) in visit.passed_by.items():
                if turns := bisect(times, visit.began + queue_s):
                    missed[other] = turns + missed.get(other, (0,))[0], own
                    if theirs := self._pauses.get(other):
                        theirs.missed[visit.conversation] = -missed[other][0], blocks
            self._pauses[visit.conversation] = _Pause(
                self._clock(), dict(islice(missed.items(), _MOST_MISSED))
            )

    def _take_turns_about(self, visit: Visit, pause: _Pause) -> None:
        for other in self._open:
            if other.began < pause.since:
                times, _ = other.passed_by.get(visit.conversation, ([], []))
                times.append(visit.began)
                other.passed_by[visit.conversation] = times, visit.blocks
            if other.used < pause.since:
                other.used = visit.began
                self._serve(other.blocks)
        running = {other.conversation for other in self._open}
        for name, (turns, blocks) in list(pause.missed.items()):
            has_stopped = name not in running and self._pauses.get(name, pause).since <= pause.since
            if turns > 0 and has_stopped:
                self._serve(blocks)
                pause.missed[name] = turns - 1, blocks
                if turns == 1:
                    del pause.missed[name]

    def _serve(self, blocks: list[Blocks]) -> list[int]:
        return [cache.serve(own) for cache, own in zip(self._caches, blocks, strict=True)]

    def _blocks(
        self, tokens: "tuple[array[int], array[int]]", reply: "array[int]", salt: int
    ) -> list[Blocks]:
        theirs = blocks_of(tokens[0] + reply if reply else tokens[0], self._block, salt)
        return [theirs, theirs if tokens[0] is tokens[1] else blocks_of(tokens[1] + reply, self._block, salt)]


def gain_of(modelled: tuple[int, int], usage: Usage, report: Report) -> Gain:
    """`modelled` is a visit's `computed`. The model has the miss of a cut for both, but it is ours alone."""
    (theirs, ours), computed, miss = modelled, usage.prompt - usage.cached, report.miss
    cut = min(miss.tokens, computed) if miss and miss.cause == "reduced" else 0
    tiers = min(report.cached_in.ram + report.cached_in.disk, usage.cached) if report.cached_in else 0
    return Gain(theirs - ours - cut, ours - computed - tiers, tiers)
