"""Remembers the window that stands for the beginning of a client's history, so that cuts are replayed.

client:  U A R A R A R | A R         a splice is found by a hash of the messages that it covers
window:  U A r A r A R | A R         the rest of the history follows as it is
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import xxhash
from pydantic import TypeAdapter

from warmline.server.context.store import Store, Text
from warmline.server.planner.values import timeless
from warmline.server.turn import Message, Turn, digest

_ISSUED = re.compile(r"call_[0-9a-f]{24}")


@dataclass(frozen=True)
class Splice:
    """Part of the store's format."""

    before: str  # the reference of a splice whose window this one extends, if any
    messages: tuple[Message, ...]


_SPLICE = TypeAdapter(Splice)


class Journal:
    """Of one request."""

    def __init__(self, store: Store, turn: Turn, cuts: bool) -> None:
        """A request that allows no `cuts` finds only windows that have none."""
        self._store, self._turn = store, turn
        self._chain = _Chain(turn, cuts)
        self._labels = [self._chain.add(message) for message in turn.history]
        self.reference, self._window = "", tuple[Message, ...]()

    def load(self) -> tuple[tuple[Message, ...], int]:
        """The latest window, and how many of the client's messages it covers."""
        tenant, splices = self._turn.tenant, []
        covers, latest = self._store.last_labelled(tenant, self._labels)
        reference = latest
        while reference:
            try:
                splices.append(_SPLICE.validate_json(self._store.get(tenant, reference) or ""))
            except ValueError:  # it expired just now, or a call's arguments nest too deeply
                return (), 0
            reference = splices[-1].before
        self.reference = latest
        self._window = tuple(message for splice in reversed(splices) for message in splice.messages)
        return self._window, covers

    def save(self, window: Sequence[Message], texts: Sequence[Text], reply: Message | None = None) -> None:
        """`window` stands for the whole history, and for the `reply` if that is given, which comes last."""
        label = self._chain.add(reply) if reply else self._labels[-1]
        known = len(self._window) if tuple(window[: len(self._window)]) == self._window else 0
        splice = Splice(self.reference if known else "", tuple(window[known:]))
        text = Text(_SPLICE.dump_json(splice, exclude_defaults=True).decode(), label=label)
        self._store.put(self._turn.tenant, [*texts, text])
        self.reference, self._window = text.reference, tuple(window)


class _Chain:
    """Labels for a history as it grows. They are part of the store's format.

    They ignore what clients change in a reply: its reasoning, its spacing, and how it is split.
    """

    def __init__(self, turn: Turn, cuts: bool) -> None:
        scope = [turn.tenant, turn.model, str(turn.sampling.get("cache_salt"))]
        if turn.briefing.workspace or not cuts:
            scope += [turn.briefing.workspace, str(cuts)]
        self._state = xxhash.xxh3_128(digest(*scope))
        self._role = ""
        # The model wrote summaries and steps under these instructions. They go to no one with other
        # instructions, unless an id proves that it is the same conversation.
        lines = (line for message in turn.head for line in message.text.splitlines())
        self._owner = digest(turn.conversation) if turn.conversation else digest(*map(_undated, lines))

    def add(self, message: Message) -> bytes:
        if message.role != "assistant":
            self._state.update(b"\0" + message.identity + digest(repr(message.media)))
        else:
            self._state.update(b"" if self._role == "assistant" else b"\1")
            self._state.update("".join(message.text.split()).encode())
            for call in message.calls:
                self._state.update(b"\2" + replace(message, parts=(), reasoning="", calls=(call,)).identity)
                self._owner = b"" if _ISSUED.fullmatch(call.id) else self._owner
        self._role = message.role
        return digest(self._state.digest(), self._owner)


def _undated(line: str) -> str:
    return timeless(line) if re.search(r"\d", line) else line
