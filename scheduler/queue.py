"""Our waiting queue in the shape of vLLM's queue of waiting requests."""

from collections.abc import Iterable, Iterator
from typing import Any

from vllm.v1.core.sched.request_queue import RequestQueue

from warmline.scheduler.waiting import Lane, QueueEntry, WaitingQueue


class QueueAdapter(RequestQueue):
    """A `WaitingQueue` in the shape of vLLM's queue."""

    def __init__(self, queue: WaitingQueue, entries: dict[str, QueueEntry]) -> None:
        self._queue, self._entries = queue, entries
        self.now, self._short_first = 0.0, False
        self._filling: QueueEntry | None = None
        self.is_held = False  # the first in line was made to wait in this step

    def begin_step(self, now: float, room: int | None = None) -> None:
        """The order is fixed for a step, so that `pop_request` gives what `peek_request` showed.

        `room` is the tokens that a turn from the RAM tier could have.
        """
        self._filling = None if room is None else self._queue.filling(room, now)
        self.now, self._short_first, self.is_held = now, self.is_held, False

    def add_request(self, request: Any) -> None:
        entry = self._entries[request.request_id]
        if request.num_preemptions:
            entry.lane = Lane.RESUMING
        self._queue.add(entry)

    def prepend_request(self, request: Any) -> None:
        self.add_request(request)  # an entry keeps its place

    def prepend_requests(self, requests: Iterable[Any]) -> None:
        for request in requests:
            self.add_request(request)

    def peek_request(self) -> Any:
        return self._first().request

    def pop_request(self) -> Any:
        self._queue.remove(entry := self._first())
        return entry.request

    def _first(self) -> QueueEntry:
        if self._filling and self._filling in self._queue:
            return self._filling
        return self._queue.first(self.now, self._short_first)

    def remove_request(self, request: Any) -> None:
        if entry := self._entries.get(request.request_id):  # one that ended has left with its entry
            self._queue.remove(entry)

    def remove_requests(self, requests: Iterable[Any]) -> None:
        for request in requests:
            self.remove_request(request)

    def __bool__(self) -> bool:
        return len(self._queue) > 0

    def __len__(self) -> int:
        return len(self._queue)

    def __iter__(self) -> Iterator[Any]:
        return (entry.request for entry in list(self._queue))
