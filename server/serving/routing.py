"""Which backend does what. A conversation stays where it began, since its cache is there."""

import logging
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from cachetools import LRUCache

from warmline.server.backends.backend import Backend
from warmline.server.backends.remote import RemoteBackend
from warmline.server.changes import Change, ChangeKind
from warmline.server.config import Config
from warmline.server.context.store import Store, Text
from warmline.server.database import StoreError
from warmline.server.turn import Message, Turn, digest

_UNWRITTEN = 100_000

logger = logging.getLogger("vllm.warmline")


class Router:
    """The choice of a backend for each turn, summary and fork."""

    def __init__(self, config: Config, local: Backend, store: Store) -> None:
        self._routes, self._local, self._store = config.routes, local, store
        self._remotes = {
            name: RemoteBackend(name, own, local.longest) for name, own in config.backends.items()
        }
        self.has_aliases = bool(config.routes.models)
        self._writer, self._lock = ThreadPoolExecutor(1), threading.Lock()
        self._unwritten: LRUCache[bytes, tuple[str, str]] = LRUCache(_UNWRITTEN)  # a label's tenant and model

    def backend(self, turn: Turn) -> Backend:
        return self._remotes.get(self._place(turn.model)) or self._local

    def for_summaries(self, turn: Turn) -> Backend:
        return self._remotes.get(self._routes.summaries) or self.backend(turn)

    def for_forks(self, turn: Turn) -> Backend:
        return self._remotes.get(self._routes.forks) or self.backend(turn)

    def settled(self, turn: Turn) -> Turn:
        """The turn with the model that its conversation began on. For the store's thread."""
        replies = [index for index, message in enumerate(turn.messages) if message.role == "assistant"]
        if not replies[: len(replies) - turn.prefill]:
            return turn
        # The last label that is found wins: a reply before an id alone, and in a tie the place asked for.
        asked = self._place(turn.model)
        places = [*({"", *self._routes.models.values()} - {asked}), asked]
        marks = [*_id_marks(turn), *(_reply_mark(turn, at, turn.messages[at]) for at in replies[-8:])]
        labels = [digest(mark, place) for mark in marks for place in places]
        with self._lock:
            waiting = {
                at: self._unwritten[one][1] for at, one in enumerate(labels, 1) if one in self._unwritten
            }
        try:
            found, reference = self._store.last_labelled(turn.tenant, labels)
            found = max([found, *waiting])
            place = places[(found - 1) % len(places)]  # with none found, the one asked for
            stored = None if place == asked or found in waiting else self._store.get(turn.tenant, reference)
        except StoreError as error:
            logger.warning("A conversation's route was not read: %s", error)
            return turn
        model = waiting.get(found) or (stored or "").partition("\n")[2]
        if place == asked or self._place(model) != place:  # the config has changed since
            return turn
        return replace(turn, model=model, changes=(*turn.changes, Change(ChangeKind.ROUTE_KEPT, "model")))

    def remember(self, turn: Turn, reply: Message) -> "Future[None]":
        """It holds at once, and is written behind, so that no reply waits for the store."""
        marks = [*_id_marks(turn), _reply_mark(turn, len(turn.messages), reply)]
        labels = [digest(mark, self._place(turn.model)) for mark in marks]
        with self._lock:
            self._unwritten.update(dict.fromkeys(labels, (turn.tenant, turn.model)))
        return self._writer.submit(self._write, turn.tenant)

    def _write(self, tenant: str) -> None:
        """What fails is tried again with the tenant's next."""
        with self._lock:
            own = {label: model for label, (whose, model) in self._unwritten.items() if whose == tenant}
        try:
            if own:
                self._store.put(tenant, [Text(f"{one.hex()}\n{own[one]}", label=one) for one in own])
        except StoreError as error:
            logger.warning("A conversation's route was not stored: %s", error)
            return
        with self._lock:
            for label in own:
                self._unwritten.pop(label, None)

    def _place(self, model: str) -> str:
        return self._routes.models.get(model, "")


def _id_marks(turn: Turn) -> list[bytes]:
    """A side request says nothing of its conversation's place."""
    return [] if turn.is_side else [digest("route", turn.tenant, turn.conversation.id)]


def _reply_mark(turn: Turn, place: int, reply: Message) -> bytes:
    """A reply with the message before it, by which a conversation with no name is found after a restart."""
    before = turn.messages[place - 1].meaning if place else b""
    own = reply.calls[0].id + reply.calls[0].name if reply.calls else "".join(reply.text.split())
    return digest("route", turn.tenant, turn.name, before, own)
