"""The order of eviction in the RAM tier, as a `CachePolicy` of vLLM's offloading connector."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from vllm.v1.kv_offload.cpu.policies.base import CachePolicy


class RamPolicy(CachePolicy):
    """The chunks in RAM. Those under no lease go first, oldest first, and then those that `spare` names."""

    def __init__(self, cache_capacity: int) -> None:
        super().__init__(cache_capacity)
        self.chunks: dict[bytes, Any] = {}
        self.leased: Counter[bytes] = Counter()
        self.spare: Iterator[bytes] = iter(())  # each eviction goes on where the last one stopped
        self._unleased: OrderedDict[bytes, None] = OrderedDict()  # may still list some that got a lease
        self._found: set[bytes] | None = None  # by the look-up that is running

    def get(self, key: bytes) -> Any:
        if self._found is not None:
            self._found.add(key)
        return self.chunks.get(key)

    def sparing(self, look_up: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs a look-up, whose loads from disk must not evict what it has found: vLLM 0.32 would die."""
        self._found = set()
        try:
            return look_up(*args, **kwargs)
        finally:
            self._found = None

    def insert(self, key: bytes, chunk: Any, *_: Any) -> None:
        self.chunks[key] = chunk
        self.touch([key])

    def remove(self, key: bytes) -> None:
        del self.chunks[key]
        self._unleased.pop(key, None)

    def clear(self) -> None:
        self.chunks.clear()
        self._unleased.clear()

    def touch(self, keys: Iterable[bytes], *_: Any) -> None:
        """In the order in which they should be evicted."""
        for key in keys:
            if key in self.chunks and key not in self.leased:
                self._unleased[key] = None
                self._unleased.move_to_end(key)

    def on_request_finished(self, key_groups: Sequence[Sequence[bytes]], *_: Any) -> None:
        """A block is of no use without those before it, so the tail goes first."""
        for keys in key_groups:
            self.touch(reversed(keys))

    def evict(self, n: int, protected: set[bytes]) -> list[tuple[bytes, Any]] | None:
        victims: dict[bytes, Any] = {}
        for key in chain(self._oldest_unleased(n, protected), self.spare, self.chunks):
            if self._is_free(key, protected):
                victims[key] = self.chunks[key]
                if len(victims) == n:
                    break
        else:
            return None
        for key in victims:
            self.remove(key)
        return list(victims.items())

    def _oldest_unleased(self, most: int, protected: set[bytes]) -> list[bytes]:
        found, leased = [], []
        for key in self._unleased:
            if key in self.leased:
                leased.append(key)
            elif self._is_free(key, protected):
                found.append(key)
                if len(found) == most:
                    break
        for key in leased:
            del self._unleased[key]
        return found

    def _is_free(self, key: bytes, protected: set[bytes]) -> bool:
        """A chunk that is being copied has a count other than 0."""
        is_needed = key in protected or key in (self._found or ())
        return key in self.chunks and self.chunks[key].ref_cnt == 0 and not is_needed
