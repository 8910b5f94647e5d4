"""The lineup in the shape of vLLM's queue of waiting requests."""

from collections.abc import Iterable, Iterator
from typing import Any

from vllm.v1.core.sched.request_queue import RequestQueue

from warmline.scheduler.lineup import Lane, Lineup, Ticket


class LineupQueue(RequestQueue):
    def __init__(self, lineup: Lineup, tickets: dict[str, Ticket]) -> None:
        self._lineup, self._tickets = lineup, tickets
        self.now = 0.0  # fixed for a step, so that `pop_request` gives what `peek_request` showed

    def add_request(self, request: Any) -> None:
        ticket = self._tickets[request.request_id]
        if request.num_preemptions:
            ticket.lane = Lane.RESUMING
        self._lineup.add(ticket)

    def prepend_request(self, request: Any) -> None:
        self.add_request(request)  # a ticket keeps its place

    def prepend_requests(self, requests: Iterable[Any]) -> None:
        for request in requests:
            self.add_request(request)

    def peek_request(self) -> Any:
        return self._lineup.first(self.now).request

    def pop_request(self) -> Any:
        ticket = self._lineup.first(self.now)
        self._lineup.remove(ticket)
        return ticket.request

    def remove_request(self, request: Any) -> None:
        if ticket := self._tickets.get(request.request_id):  # one that ended has left with its ticket
            self._lineup.remove(ticket)

    def remove_requests(self, requests: Iterable[Any]) -> None:
        for request in requests:
            self.remove_request(request)

    def __bool__(self) -> bool:
        return len(self._lineup) > 0

    def __len__(self) -> int:
        return len(self._lineup)

    def __iter__(self) -> Iterator[Any]:
        return (ticket.request for ticket in list(self._lineup))
