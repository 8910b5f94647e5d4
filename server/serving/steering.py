"""Finds the running reply that a steering message is for. For the event loop alone."""

from collections.abc import Iterator
from contextlib import contextmanager

from warmline.server.backends.inbox import Inbox
from warmline.server.turn import Turn


class Inboxes:
    """The inboxes of all running replies, by the names that they answer to."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], list[Inbox]] = {}

    @contextmanager
    def open(self, turn: Turn, reply_id: str) -> Iterator[Inbox]:
        inbox = Inbox(turn, reply_id, self._names)
        inbox.answer_to(reply_id)
        inbox.answer_to(turn.conversation.id)
        try:
            yield inbox
        finally:
            inbox.close()

    def find(self, tenant: str, name: str) -> Inbox | None:
        """By the id of a conversation or of a reply."""
        running = self._names.get((tenant, name), [])
        return max(reversed(running), key=lambda inbox: inbox.weight, default=None)
