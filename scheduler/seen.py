"""How much of a prompt an earlier one has shared, whether or not that is cached."""

from bisect import bisect_left
from collections.abc import Sequence

_MOST = 1 << 18  # hashes in a generation: 25 MB


class SeenPrompts:
    """The block hashes of recent prompts. A tenant's salt is in each, and each stands for all before it."""

    def __init__(self) -> None:
        self._new, self._old = set[bytes](), set[bytes]()

    def add(self, hashes: Sequence[bytes]) -> int:
        """Returns how many of them were known."""
        known = bisect_left(hashes, True, key=lambda one: one not in self._new and one not in self._old)
        if len(self._new) > _MOST:
            self._new, self._old = set(), self._new
        self._new.update(hashes)
        return known
