"""Finds the conversation that a request belongs to, and the turn that it continues, by hashes alone.

Each served turn is filed under several keys, since clients change their requests in several ways:

    exact      the whole history, to the letter
    outline    the history without the users' words, where clients keep a clock or other state
    ends       the first and the last line of the newest message, which outlast a trimmed history
    ids, name  what we issued in the reply, and what the client calls the conversation
"""

import threading
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from heapq import nlargest
from itertools import accumulate
from weakref import WeakValueDictionary

from xxhash import xxh3_128_digest

from warmline.server.turn import Conversation, EarlierTurn, Message, Turn, begins_reply, digest, hashed

_KEYS = 400  # that a tenant may have for each MB of the ledger. A turn takes about 13
_LINES = 24  # of a head, the longest, by which a turn is told from other agents'
_END = 200  # characters of a first or last line
_TOOL = 200  # characters of text that a tool counts for


@dataclass(frozen=True, eq=False)
class Signature:
    """A head as hashes: the weight of each line and each tool."""

    weights: dict[int, int]

    @classmethod
    def of(cls, system: Sequence[Message], tools: Collection[str]) -> "Signature":
        lines = (line.strip() for message in system for line in message.text.splitlines())
        return cls(
            {hashed(line): len(line) for line in lines} | {hashed("tool", name): _TOOL for name in tools}
        )

    @property
    def size(self) -> int:
        return sum(self.weights.values())

    def heaviest(self, most: int) -> "Signature":
        return Signature(dict(nlargest(most, self.weights.items(), key=lambda pair: pair[::-1])))

    def shared(self, other: "Signature") -> int:
        return sum(weight for key, weight in self.weights.items() if key in other.weights)

    def resembles(self, other: "Signature") -> bool:
        """Whether the two may be one agent's."""
        return self is other or 2 * self.shared(other) >= min(self.size, other.size)


@dataclass(frozen=True, eq=False)
class _Served:
    """A turn that was served. It holds no text."""

    run: EarlierTurn
    conversation: str
    secret: str
    name: str
    session: str
    head: bytes
    signature: Signature
    tools: bytes  # empty for none
    length: int  # of its history
    exact: bytes
    outline: bytes
    stem: bytes  # as `Hashes.stem`
    correlation: bytes
    has_reply: bool  # in its history
    replies: frozenset[bytes]  # their meanings
    ids: frozenset[str]  # that we issued in its reply
    proof: frozenset[str]  # the ids by which its own request proved whose it was


@dataclass(frozen=True)
class Filed:
    """A served turn under its keys."""

    served: _Served
    keys: dict[bytes, bool]  # whether each has been that conversation's alone


class Hashes:
    """A request as hashes. `exact[n]` and `outline[n]` stand for its first n messages."""

    def __init__(self, turn: Turn) -> None:
        self.turn, self.history = turn, turn.history
        self.scope = digest(turn.tenant, turn.user, str(turn.sampling.get("cache_salt")))
        self.tools = digest(*sorted(tool.meaning for tool in turn.tools)) if turn.tools else b""
        self.head = digest(*(one.text for one in turn.head), self.tools)
        self.exact = _chained(self.scope, [message.exact for message in self.history])
        self.outline = _chained(digest(self.scope), [message.outline for message in self.history])
        self.ids = [*[call.proof for message in self.history for call in message.calls], *turn.cited]
        self.last_reply = next(
            (at for at in range(len(self.history) - 1, 0, -1) if begins_reply(self.history, at)), 0
        )

    def key(self, kind: str, *parts: str | bytes) -> bytes:
        return digest(self.scope, kind, *parts)

    def id_key(self, issued: str) -> bytes:
        """Cheaper than `key`, since a long history has many ids."""
        return xxh3_128_digest(b"id" + self.scope + issued.encode())

    def keys(self, length: int, reply: bytes) -> list[bytes]:
        """Of a turn with so many messages and this reply. Many begin alike, so each difference has a key."""
        exact, outline, name = self.exact[length], self.outline[length], self.turn.name
        text, before = self.history[length - 1].text.strip(), self.history[max(length - 2, 0) : length - 1]
        ends = text[:_END].partition("\n")[0], text[-_END:].rpartition("\n")[2]
        return [
            exact,
            self.key("head", exact, self.head),
            *(self.key("name", mark, name) for mark in (exact, outline) if name),
            *(self.key("end", end, *(message.outline for message in before)) for end in ends),
            *(self.key("reply", mark, reply) for mark in (exact + self.head, exact, outline, *ends)),
        ]

    def stem(self, length: int) -> bytes:
        """Stands for so many messages, whatever becomes of the last. A lone one must keep its beginning."""
        if not 0 < length <= len(self.history):
            return b""
        return self.exact[length - 1] if length > 1 else self.key("stem", self.history[0].text[:_END])

    def reply_at(self, length: int) -> bytes:
        return self.history[length].meaning if length < len(self.history) else b""


@dataclass(frozen=True)
class _Match:
    """A request beside a turn that it may continue."""

    hashes: Hashes
    served: _Served
    position: int  # how many messages of the request's history stand for that turn's
    votes: int  # keys that lead to it
    is_unique: bool  # one of those has led to no other conversation

    @property
    def is_exact(self) -> bool:
        return self.served.exact in self.hashes.exact[self.served.length : self.served.length + 1]

    @property
    def has_outline(self) -> bool:
        return self.served.outline in self.hashes.outline[self.served.length : self.served.length + 1]

    @property
    def goes_on(self) -> bool:
        return self.position < len(self.hashes.history)

    @property
    def is_answered(self) -> bool:
        return self.hashes.reply_at(self.position) in self.served.replies

    @property
    def has_session(self) -> bool:
        return bool(self.served.session) and self.served.session == self.hashes.turn.session

    @property
    def revises_last(self) -> bool:
        """It has the same id as that turn and goes on from it, though the last message may have changed."""
        turn, served = self.hashes.turn, self.served
        has_id = self.has_session or (bool(served.correlation) and served.correlation == turn.correlation)
        return has_id and not turn.is_new and b"" != served.stem == self.hashes.stem(served.length)

    @property
    def is_extended(self) -> bool:
        """Unlike an edit of the last message, which may be a branch beside that turn."""
        return self.revises_last and len(self.hashes.history) > self.served.length

    @property
    def has_replies(self) -> bool:
        """The request has all that turn's replies and results, and no other conversation has had them."""
        return self.has_outline and self.is_unique and (self.is_answered or self.served.has_reply)

    @property
    def proof(self) -> frozenset[str]:
        """An id that the turn only brought along counts if the request follows that very turn."""
        inherited = self.served.proof if self.goes_on and self.has_replies else frozenset()
        return self.served.ids.intersection(self.hashes.ids) or inherited.intersection(self.hashes.ids)

    @property
    def is_proven(self) -> bool:
        return (self.has_session and self.is_exact) or bool(self.proof)

    def rank(self) -> tuple[int, ...]:
        """The latest is likeliest. What looks like a retry may as well follow a turn of its own."""
        same = self.served.name == self.hashes.turn.name, self.is_answered, self.is_exact
        has_head = self.served.head == self.hashes.head
        return self.position * self.goes_on, self.is_proven, *same, has_head, self.votes

    def is_plausible(self, signature: Signature) -> bool:
        turn, served = self.hashes.turn, self.served
        if turn.is_side and served.tools and not self.is_exact:
            return False
        if self.is_proven or (self.is_exact and self.is_answered):
            return True
        if turn.name and served.name and turn.name != served.name:
            return False
        if not self.goes_on and not (turn.name and served.name):  # many conversations begin alike
            return self.is_exact and served.head == self.hashes.head
        follows = self.goes_on and self.is_exact and served.tools == self.hashes.tools
        return follows or signature.resembles(served.signature)


class TurnIndex:
    """One tenant's served turns, for any number of threads. Keys hold the end user, so no look-up crosses."""

    def __init__(self, ledger_mb: int) -> None:
        # Each key's latest turn, and whether it has been that conversation's alone.
        self._turns: OrderedDict[bytes, tuple[_Served, bool]] = OrderedDict()  # the least used first
        self._most = _KEYS * ledger_mb
        self._signatures: WeakValueDictionary[bytes, Signature] = WeakValueDictionary()
        self._lock = threading.Lock()  # never held for long, since the event loop takes it

    def resolved(self, turn: Turn) -> tuple[Turn, Hashes]:
        """The turn with its conversation, and the hashes that `add` will need."""
        hashes = Hashes(turn)
        hashes.turn = replace(turn, conversation=self._resolve(hashes))
        return hashes.turn, hashes

    def _resolve(self, hashes: Hashes) -> Conversation:
        turn, signature = hashes.turn, self._signature(hashes)
        issued = frozenset(one for one in hashes.ids if hashes.id_key(one) in self._turns)
        found = [one for one in self._matches(hashes, issued) if one.is_plausible(signature)]
        fresh = Conversation(turn.name or turn.conversation.id, issued=issued)
        if not found:
            return fresh
        found.sort(key=_Match.rank, reverse=True)
        previous, parent = found[0], next((one for one in found if one.is_proven), found[0])
        has_id = previous.has_session or previous.revises_last
        is_sure = previous.is_proven or has_id or (previous.goes_on and previous.is_unique)
        # Reuse an id only if this is surely its conversation: the id lets a caller fork that prompt.
        owner = parent if parent.is_proven else previous if is_sure and not previous.served.name else None
        conversation = turn.name or (owner.served.conversation if owner else fresh.id)
        continues = parent.served.conversation == conversation and (
            parent.is_exact or (parent.has_outline and parent.goes_on) or parent.is_extended
        )
        is_replaced = previous.served.conversation == conversation and not (previous is parent and continues)
        has_secret = parent.is_proven or (parent.has_session and parent.has_replies)
        return Conversation(
            id=conversation,
            parent=parent.served.run,
            is_proven=parent.is_proven,
            continues=continues,
            previous=previous.served.run,
            may_quote=is_sure,
            rival=previous.served.run.lease if is_replaced and not turn.is_side else "",
            secret=parent.served.secret if has_secret else fresh.secret,
            issued=issued,
        )

    def add(
        self,
        hashes: Hashes,
        after: Conversation,
        replies: Sequence[Message],
        ids: Collection[str],
    ) -> Filed:
        """`after` is as the turn's last run left it. `ids` were issued with the replies, and are proof."""
        turn, conversation, length = hashes.turn, hashes.turn.conversation, len(hashes.history)
        newest = [one for one in hashes.ids if one in conversation.issued][-1:]
        served = _Served(
            run=after.parent or EarlierTurn(),
            conversation=conversation.id,
            secret=conversation.secret,
            name=turn.name,
            session=turn.session,
            head=hashes.head,
            signature=self._signature(hashes),
            tools=hashes.tools,
            length=length,
            exact=hashes.exact[-1],
            outline=hashes.outline[-1],
            stem=hashes.stem(length),
            correlation=turn.correlation,
            has_reply=not turn.is_new,
            replies=frozenset(reply.meaning for reply in replies),
            ids=frozenset(ids),
            proof=frozenset(newest if conversation.is_proven else ()),
        )
        keys = {key for reply in served.replies if length for key in hashes.keys(length, reply)}
        keys.update(self._name_keys(hashes), map(hashes.id_key, ids))
        return self.file(Filed(served, dict.fromkeys(keys, True)))

    def file(self, new: Filed) -> Filed:
        """The same, less the keys' uniqueness where other conversations have had them."""
        keys = {}
        with self._lock:
            for key, is_unique in new.keys.items():
                before, was_unique = self._turns.pop(key, (new.served, True))
                keys[key] = is_unique and was_unique and _is_one_conversation(before, new.served)
                self._turns[key] = new.served, keys[key]
            while len(self._turns) > self._most:
                self._turns.popitem(last=False)
        return Filed(new.served, keys)

    def forget(self, conversation: str) -> bool:
        """False if no turn of it was known."""
        with self._lock:
            keys = [key for key, (served, _) in self._turns.items() if served.conversation == conversation]
            for key in keys:
                del self._turns[key]
        return bool(keys)

    def _matches(self, hashes: Hashes, issued: Collection[str]) -> Iterator[_Match]:
        size, name = len(hashes.history), hashes.turn.name
        shorter = range(size - 1, 0, -1)
        longest = next((at for at in shorter if hashes.exact[at] in self._turns), 0)
        named = (at for at in shorter if name and hashes.key("name", hashes.exact[at], name) in self._turns)
        positions = sorted({size, hashes.last_reply, longest, next(named, 0)} - {0})
        asked = [(key, at) for at in positions for key in hashes.keys(at, hashes.reply_at(at))]
        calls = [one for one in hashes.ids[: len(hashes.ids) - len(hashes.turn.cited)] if one in issued]
        asked += [(hashes.id_key(one), 0) for one in [*calls[-1:], *hashes.turn.cited[-1:]]]
        asked += [(key, 0) for key in self._name_keys(hashes)]

        votes, position, unique = Counter[_Served](), dict[_Served, int](), set[_Served]()
        for key, at in asked:
            if found := self._used(key):
                votes[found[0]] += 1
                position[found[0]] = max(position.get(found[0], 0), at)
                unique.update([found[0]] if found[1] and at else [])
        for served, count in votes.items():
            match = _Match(hashes, served, position[served], count, served in unique)
            if match.has_outline:
                match = replace(match, position=served.length)
            elif match.is_extended:
                match = replace(match, position=max(match.position, served.length - 1))
            yield match

    def _used(self, key: bytes) -> tuple[_Served, bool] | None:
        with self._lock:
            if found := self._turns.get(key):
                self._turns.move_to_end(key)
            return found

    def _name_keys(self, hashes: Hashes) -> list[bytes]:
        turn = hashes.turn
        heads = (hashes.head,) if turn.is_side else (hashes.head, b"")
        return [hashes.key("latest", name, head) for head in heads if (name := turn.name or turn.correlation)]

    def _signature(self, hashes: Hashes) -> Signature:
        turn = hashes.turn
        return self._signatures.get(hashes.head) or self._signatures.setdefault(
            hashes.head, Signature.of(turn.head, [tool.name for tool in turn.tools]).heaviest(_LINES)
        )


def _chained(first: bytes, marks: list[bytes]) -> list[bytes]:
    return list(accumulate(marks, lambda before, mark: xxh3_128_digest(before + mark), initial=first))


def _is_one_conversation(old: _Served, new: _Served) -> bool:
    """Users who share a name or a call can be told apart only by what else they send at the same point."""
    is_twin = old.outline == new.outline and (old.exact, old.head) != (new.exact, new.head)
    return old.conversation == new.conversation and not is_twin
