"""The latest response of each conversation, in memory, so that the next turn needn't read its history."""

import threading
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

from cachetools import LRUCache

from warmline.server.turn import Json


@dataclass(frozen=True)
class Stored:
    """A response, with the items that led to it."""

    response: Json
    items: list[Json]  # the whole conversation
    size: int  # of those, in bytes
    read: object = field(default=None, compare=False)  # what its protocol has made of the first of them


class Recent:
    """Responses by tenant and key. Each tenant has a budget of its own. It is safe for several threads."""

    def __init__(self, limit_bytes: int) -> None:
        self._lock = threading.Lock()
        self._held = defaultdict[str, LRUCache[str, tuple[Stored, int]]](
            lambda: LRUCache(limit_bytes, lambda pair: pair[1])
        )

    def get(self, tenant: str, key: str) -> Stored | None:
        with self._lock:
            return self._held[tenant].get(key, (None,))[0]

    def put(self, tenant: str, key: str, stored: Stored, size: int) -> None:
        """One that is larger than the budget is not held."""
        with self._lock, suppress(ValueError):
            self._held[tenant][key] = stored, size

    def drop(self, tenant: str, *keys: str) -> None:
        with self._lock:
            for key in keys:
                self._held[tenant].pop(key, None)
