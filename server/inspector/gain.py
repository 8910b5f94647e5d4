"""The gain over stock vLLM: the prompt tokens that it would have computed, less those that we computed.

Stock is taken to have the same cache on the GPU, and no tier. Each turn's plain prompt goes through a model
of that cache. A far larger one tells what a change would have cost stock from what an eviction would.
"""

import threading
from array import array

from warmline.server.context.sizes import Sizes
from warmline.server.inspector.shadow import ShadowCache, blocks_of
from warmline.server.planner.plan import Limits
from warmline.server.planner.stock import StockPrompt
from warmline.server.reply import Gain, Report, Usage

_LARGER = 16
ESTIMATED = (
    "stock's evictions, from a model of its cache with the same size and no tier",
    "stock's prompt where ours was rewritten, from its beginning and our history",
    "the seconds, from the speed of this server's own prefills",
)
OF_STATES = "stock's hits on this model, as if it kept a state at every block. It keeps fewer"


class Baseline:
    """Stock vLLM, as it would be after the same requests. It is safe for several threads."""

    def __init__(self, limits: Limits) -> None:
        self._block, self._lock = limits.block, threading.Lock()
        sizes = [limits.gpu // limits.block, _LARGER * limits.gpu // limits.block] if limits.gpu else []
        self._caches = [ShadowCache(size) for size in sizes] or [ShadowCache()]
        self.estimated = [*ESTIMATED, *[OF_STATES] * limits.has_states]

    def serve(
        self, stock: StockPrompt, reply: "array[int]", salt: int, sizes: Sizes | None
    ) -> tuple[int, int]:
        """The tokens that stock would compute for a turn: with its own cache, and with room for all."""
        blocks = blocks_of(stock.tokens + reply[:-1], self._block, salt)  # the last token is never read
        with self._lock:
            found = [one.serve(blocks) for one in self._caches]
        opening = sum(len(one.tokens) for one in stock.opening.pieces) if stock.opening else 0

        def computed(hit_blocks: int) -> int:
            hit = min(hit_blocks, (len(stock.tokens) - 1) // self._block) * self._block
            added = stock.newly_added if hit > opening else stock.added
            return max(len(stock.tokens) - hit - (sizes.total(added) if added and sizes else 0), 1)

        return computed(found[0]), computed(max(found))


def gain_of(stock: int, with_room: int, usage: Usage, report: Report) -> Gain:
    """`stock` and `with_room` are from `Baseline.serve`. The miss of a cut is our own doing."""
    computed, miss = usage.prompt - usage.cached, report.miss
    evicted, cut = (
        min(miss.tokens, computed) if miss and miss.cause == one else 0 for one in ("evicted", "reduced")
    )
    tiers = min(report.cached_in.ram + report.cached_in.disk, usage.cached) if report.cached_in else 0
    planner = with_room - (computed - evicted) - cut
    return Gain(planner, stock - with_room - evicted - tiers, tiers)
