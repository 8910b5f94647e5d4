"""Remembers the window that stands for the beginning of a client's history, so that cuts are replayed.

client:  U A R A R A R | A R         a splice is found by a hash of the messages that it covers
window:  U A r A r A R | A R         the rest of the history follows as it is
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import xxhash
from pydantic import TypeAdapter

from warmline.server.context.store import Store, Text
from warmline.server.turn import Message, Turn, digest


@dataclass(frozen=True)
class Splice:
    """A saved window, or what one adds to an earlier one. It is part of the store's format."""

    before: str  # the reference of a splice whose window this one extends, if any
    messages: tuple[Message, ...]


_SPLICE = TypeAdapter(Splice)


class Journal:
    """The windows that were saved for one request's history.

    A window holds text that is not in the request: summaries, the server's steps, steering messages. So
    its label is a hash of the history and of an *owner*, which only a descendant can present.
    """

    def __init__(self, store: Store, turn: Turn, cuts: bool) -> None:
        """A request that allows no `cuts` finds only windows that have none."""
        self._store, self._turn = store, turn
        self._chain = _Chain(turn, cuts)
        self._links = [self._chain.add(message) for message in turn.history]
        self.reference, self._window = "", tuple[Message, ...]()

        head = [line for message in turn.head for line in message.text.splitlines()]
        same_words = digest(turn.cache_key, *head, *sorted(tool.meaning for tool in turn.tools))
        own = digest("session", turn.user, turn.session) if turn.session else digest(turn.user, same_words)
        # The links hold the calls' ids. This owner says that one of them was found to be ours.
        self._by_call = digest("call", turn.user)
        cited = {digest("reply", turn.user, reply): reply for reply in turn.cited[:1]}
        self._presented = [own, self._by_call, *cited]
        self._proven = {own, *(owner for owner, reply in cited.items() if reply in turn.issued)}
        self._note_calls(turn.history, turn.issued)
        # Read and never written: the owners of the first release that hold the same proof.
        self._former = [b"", digest(turn.session) if turn.session else digest(*head)]

    def load(self) -> tuple[tuple[Message, ...], int]:
        """The latest window, and how many of the client's messages it covers."""
        tenant, splices, owners = self._turn.tenant, [], [*self._former, *self._presented]
        labels = [digest(link, owner) for link in self._links for owner in owners]
        found, latest = self._store.last_labelled(tenant, labels)
        reference = latest
        while reference:
            try:
                splices.append(_SPLICE.validate_json(self._store.get(tenant, reference) or ""))
            except ValueError:  # it expired just now, or a call's arguments nest too deeply
                return (), 0
            reference = splices[-1].before
        if found and (owner := owners[(found - 1) % len(owners)]) in self._presented:
            self._proven.add(owner)  # so a proof outlasts a restart
        self.reference = latest
        self._window = tuple(message for splice in reversed(splices) for message in splice.messages)
        return self._window, -(-found // len(owners))

    def save(
        self,
        window: Sequence[Message],
        texts: Sequence[Text],
        reply: Message | None = None,
        issued: Collection[str] = (),
    ) -> None:
        """`window` stands for the whole history, and for the `reply` if that is given, which comes last."""
        link = self._chain.add(reply) if reply else self._links[-1]
        self._note_calls([reply] if reply else [], issued)
        known = len(self._window) if tuple(window[: len(self._window)]) == self._window else 0
        splice = Splice(self.reference if known else "", tuple(window[known:]))
        text = Text(_SPLICE.dump_json(splice, exclude_defaults=True).decode())
        labelled = [replace(text, label=digest(link, owner)) for owner in self._proven]
        self._store.put(self._turn.tenant, [*texts, *labelled])
        self.reference, self._window = text.reference, tuple(window)

    def _note_calls(self, messages: Sequence[Message], issued: Collection[str]) -> None:
        if any(call.proof in issued for message in messages for call in message.calls):
            self._proven.add(self._by_call)


class _Chain:
    """Links for a history as it grows. They are part of the store's format.

    They ignore what clients change in a reply: its reasoning, its spacing, and how it is split.
    """

    def __init__(self, turn: Turn, cuts: bool) -> None:
        scope = [turn.tenant, turn.model, str(turn.sampling.get("cache_salt"))]
        if turn.briefing.workspace or not cuts:
            scope += [turn.briefing.workspace, str(cuts)]
        self._state = xxhash.xxh3_128(digest(*scope))
        self._role = ""

    def add(self, message: Message) -> bytes:
        if message.role != "assistant":
            self._state.update(b"\0" + message.identity + digest(repr(message.media)))
        else:
            self._state.update(b"" if self._role == "assistant" else b"\1")
            self._state.update("".join(message.text.split()).encode())
            is_bare = len(message.calls) == 1 and not (message.parts or message.reasoning)
            for call in message.calls:
                alone = message if is_bare else replace(message, parts=(), reasoning="", calls=(call,))
                self._state.update(b"\2" + alone.identity)
        self._role = message.role
        return self._state.digest()
