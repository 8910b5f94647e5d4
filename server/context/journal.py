"""Remembers the window that stands for the beginning of a client's history, so that cuts are replayed.

client:  U A R A R A R | A R         a splice is found by a hash of the messages that it covers
window:  U A r A r A R | A R         the rest of the history follows as it is
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import xxhash
from pydantic import TypeAdapter

from warmline.server.context.refresh import Words, refreshed
from warmline.server.context.store import Store, Text
from warmline.server.turn import Message, Turn, digest


@dataclass(frozen=True)
class Splice:
    """A saved window, or what one adds to an earlier one. It is part of the store's format."""

    before: str  # the reference of a splice whose window this one extends, if any
    messages: tuple[Message, ...]
    words: Words | None = None


_SPLICE = TypeAdapter(Splice)


class Journal:
    """The windows that were saved for one request's history.

    A window holds text that is not in the request: summaries, the server's steps, steering messages. So
    its label is a hash of the history and of an *owner*, which only its own conversation can present.
    A second label leaves out the users' words, so that it outlasts a clock in them, and needs proof.
    """

    def __init__(self, store: Store, turn: Turn, cuts: bool) -> None:
        """A request that allows no `cuts` finds only windows that have none."""
        self._store, self._turn, issued = store, turn, turn.conversation.issued
        self._exact, self._outline = _Chain(turn, cuts, True), _Chain(turn, cuts, False)
        self.reference, self._saved = "", Splice("", ())

        head = [line for message in turn.head for line in message.text.splitlines()]
        same_words = digest(turn.cache_key, *head, *sorted(tool.meaning for tool in turn.tools))
        # Which end user's name has a suffix depends on who came first, and so on restarts.
        session = turn.session.removesuffix(turn.end_user.suffixed(""))
        self._own = digest("session", turn.user, session) if session else digest(turn.user, same_words)
        self._secret = digest("secret", turn.conversation.secret)
        # The links hold the calls' ids. This owner says that one of them was found to be ours.
        self._by_call = digest("call", turn.user)
        cited = {digest("reply", turn.user, reply): reply for reply in turn.cited[:1]}
        self._ids = [self._by_call, *cited]
        self._proven = {owner for owner, reply in cited.items() if reply in issued}
        self._note_calls(turn.history, issued)
        # Read and never written: the owners of earlier releases that hold the same proof.
        self._former = [b"", digest(turn.session) if turn.session else digest(*head)]
        if session:
            self._former.append(digest("session", turn.user, f"{session}~{digest(turn.user).hex()[:16]}"))

    def load(self) -> tuple[tuple[Message, ...], int]:
        """The latest window, and how many of the client's messages it covers."""
        covered, exact = self._latest(self._exact.links, [*self._former, self._own, *self._ids])
        more, outlined = self._latest(self._outline.links[covered:], [self._secret, *self._ids])
        if more and (splice := self._whole(outlined)) and splice.words:
            history = self._turn.history[: covered + more]
            if window := refreshed(splice.messages, splice.words, history):
                self.reference, self._saved = outlined, splice
                return tuple(window), len(history)
        if splice := self._whole(exact):
            self.reference, self._saved = exact, splice
        return self._saved.messages, covered if splice else 0

    def _latest(self, links: Sequence[bytes], owners: Sequence[bytes]) -> tuple[int, str]:
        """How many of the links the last saved window covers, and its reference."""
        labels = [digest(link, owner) for link in links for owner in owners]
        found, reference = self._store.last_labelled(self._turn.tenant, labels)
        if found and (owner := owners[(found - 1) % len(owners)]) in self._ids:
            self._proven.add(owner)  # so a proof outlasts a restart
        return -(-found // len(owners)), reference

    def _whole(self, reference: str) -> Splice | None:
        """A splice, joined to all that it extends."""
        splices = []
        while reference:
            try:
                splices.append(_SPLICE.validate_json(self._store.get(self._turn.tenant, reference) or ""))
            except ValueError:  # it expired just now, or a call's arguments nest too deeply
                return None
            reference = splices[-1].before
        messages = tuple(message for splice in reversed(splices) for message in splice.messages)
        words = None
        for splice in reversed(splices):
            words = splice.words and splice.words.after(words)
        return Splice("", messages, words) if splices else None

    def save(
        self,
        window: Sequence[Message],
        texts: Sequence[Text],
        reply: Message | None = None,
        issued: Collection[str] = (),
    ) -> None:
        """`window` stands for the whole history, and for the `reply` if that is given, which comes last."""
        self._note_calls([reply] if reply else [], issued)
        splice = whole = Splice("", tuple(window), words := Words.of(self._turn.history))
        if (known := self._saved.messages) and whole.messages[: len(known)] == known:
            splice = Splice(self.reference, whole.messages[len(known) :], words.since(self._saved.words))
        text = Text(_SPLICE.dump_json(splice, exclude_defaults=True).decode())
        labelled = []
        for chain, own in ((self._exact, self._own), (self._outline, self._secret)):
            link = chain.add(reply) if reply else chain.links[-1]
            labelled += [replace(text, label=digest(link, owner)) for owner in (own, *self._proven)]
        self._store.put(self._turn.tenant, [*texts, *labelled])
        self.reference, self._saved = text.reference, whole

    def _note_calls(self, messages: Sequence[Message], issued: Collection[str]) -> None:
        if any(call.proof in issued for message in messages for call in message.calls):
            self._proven.add(self._by_call)


class _Chain:
    """Links for a history as it grows. They are part of the store's format.

    They ignore what clients change in a reply: its reasoning, its spacing, and how it is split.
    """

    def __init__(self, turn: Turn, cuts: bool, is_exact: bool) -> None:
        scope = [turn.tenant, turn.model, str(turn.sampling.get("cache_salt"))]
        if turn.briefing.workspace or not cuts:
            scope += [turn.briefing.workspace, str(cuts)]
        self._state = xxhash.xxh3_128(digest(*scope))
        self._role, self._is_exact = "", is_exact
        self.links = [self.add(message) for message in turn.history]

    def add(self, message: Message) -> bytes:
        if message.role != "assistant":
            self._state.update(
                b"\0" + message.identity + digest(repr(message.media))
                if self._is_exact
                else b"\3" + message.outline
            )
        else:
            self._state.update(b"" if self._role == "assistant" else b"\1")
            self._state.update("".join(message.text.split()).encode())
            is_bare = len(message.calls) == 1 and not (message.parts or message.reasoning)
            for call in message.calls:
                alone = message if is_bare else replace(message, parts=(), reasoning="", calls=(call,))
                self._state.update(b"\2" + alone.identity)
        self._role = message.role
        return self._state.digest()
