"""With data parallelism each rank has its own cache, so a conversation stays on its rank."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

_REMEMBERED = 100_000
_SLACK = 8  # requests; moving costs a whole prefill, so a small imbalance is cheaper to bear


class Ranks:
    """The data-parallel rank of each conversation, and each rank's load."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._running = [0] * count
        self._placed = [0] * count
        self._homes: OrderedDict[Hashable, int] = OrderedDict()

    @contextmanager
    def place(self, conversation: Hashable) -> Iterator[int]:
        """The rank for a request, which counts as its load until the block ends."""
        running = self._running
        rank = self._homes.pop(conversation, None)
        if rank is None or running[rank] > 2 * min(running) + _SLACK:
            # Conversations that wait on a tool hold cache but aren't running, so ties go round.
            rank = min(range(len(running)), key=lambda other: (running[other], self._placed[other]))
            self._placed[rank] += 1
        self._homes[conversation] = rank
        if len(self._homes) > _REMEMBERED:
            self._homes.popitem(last=False)
        running[rank] += 1
        try:
            yield rank
        finally:
            running[rank] -= 1
