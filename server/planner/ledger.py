"""The turns that were served, and which of them a request continues."""

from array import array
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from weakref import WeakValueDictionary

from warmline.kernels.lazy import cached_property
from warmline.server.planner.encoding import Piece
from warmline.server.planner.memory import Chain, Charge, Meter
from warmline.server.planner.view import Head, View
from warmline.server.turn import Image, Message, Tool, Turn, digest

_OPENING = 200  # characters of a first or last line, by which a text is told from most others


@dataclass(frozen=True, eq=False)
class Entry:
    """A turn that was served. It shares its history and its tokens with its parent."""

    id: str  # of the reply
    tenant: str
    lease: str
    conversation: str
    client_id: str  # the client's name for the conversation
    length: int  # messages in the history
    tokens: int  # in the prompt
    history: Chain[Message]
    pieces: Chain[Piece]
    view: View
    view_before: View  # without this turn's own notes: where a retry starts
    settled: int  # messages that the turn before had cached
    reply: Message
    generated: "array[int]"
    finished: bool  # by a stop token, so `generated` is the whole reply and ends with that token
    vouched: frozenset[str]  # the ids of an earlier reply, by which its request proved descent
    rival: str  # the lease of a line that this one replaces, if this one goes on
    written: int  # tokens that the engine had computed when it ended
    leased_until: float
    charge: Charge
    link: bytes = b""  # the hash of its history
    session: str = ""  # `client_id`, if that is proof
    ids: frozenset[str] = frozenset()  # that we issued in its reply
    # `history` and `view` hold what was rendered. These hold what the client sent, where that differs.
    sent: Mapping[int, Message] = field(default_factory=dict)
    head: Head | None = None

    @property
    def sent_head(self) -> Head:
        return self.head or self.view.told

    def issued(self, message: Message) -> bool:
        """Whether the message holds a call of this entry's reply."""
        return any(call.proof in self.ids for call in message.calls)


@dataclass(frozen=True)
class Lineage:
    """A request's history as a hash chain: `links[n]` stands for its first n messages."""

    turn: Turn
    head: Head
    history: tuple[Message, ...]
    links: list[bytes]

    @classmethod
    def of(cls, turn: Turn, head: Head, history: tuple[Message, ...]) -> "Lineage":
        salt = str(turn.sampling.get("cache_salt"))
        links = [digest(turn.tenant, turn.user, turn.model, turn.prefix, salt, turn.briefing.workspace)]
        for message in history:
            images = (turn.images[url].key for url in message.urls)
            layout = (part.get("text", "") for part in message.media)
            links.append(digest(links[-1], message.identity, *images, *layout))
        return cls(turn, head, history, links)

    @property
    def images(self) -> list[Image]:
        return [self.turn.images[url] for message in self.history for url in message.urls]

    @property
    def is_new(self) -> bool:
        return not any(message.role == "assistant" for message in self.history)

    @cached_property
    def last_reply(self) -> int:
        """The index at which it begins, or 0."""
        roles = [message.role == "assistant" for message in self.history]
        return max((at for at in range(1, len(roles)) if roles[at] and not roles[at - 1]), default=0)

    def following(self, entry: Entry) -> Message | None:
        """The message that stands where the entry's reply would."""
        return self.history[entry.length] if entry.length < len(self.history) else None

    def repeats(self, entry: Entry) -> bool:
        """Whether it has the entry's own history and no more, as a retry has."""
        return self.links[-1] == entry.link

    def vouched(self, entry: Entry | None) -> frozenset[str]:
        """The ids by which the request shows that it descends from the entry."""
        if entry is None:
            return frozenset()
        # A retry starts from the entry's own head if that was laid out afresh, and an older id predates it.
        inherited = frozenset() if self.repeats(entry) and not entry.settled else entry.vouched
        return entry.ids & self.turn.ids or inherited & self.turn.ids

    def proves(self, entry: Entry) -> bool:
        """Whether the request shows that it comes from whoever made the entry."""
        return bool(self.vouched(entry) or (entry.session and entry.session == self.turn.session))


class Ledger:
    """The turns that were served. Its keys start from the tenant and the end user, so no look-up crosses."""

    def __init__(self, limit_bytes: int) -> None:
        self.meter = Meter()
        self._limit = limit_bytes
        self._entries: OrderedDict[Entry, list[Hashable]] = OrderedDict()
        self._index: dict[Hashable, Entry] = {}
        self._shared: set[Hashable] = set()  # the keys that several conversations have had
        self._by_history: dict[Chain[Message], Entry] = {}
        self._heads: WeakValueDictionary[bytes, Head] = WeakValueDictionary()

    def head(self, tenant: str, system: tuple[Message, ...], tools: tuple[Tool, ...]) -> Head:
        spelled = repr((system, tools))
        key = digest(tenant, spelled)
        # Parsed schemas take several times the memory of their text.
        return self._heads.get(key) or self._heads.setdefault(
            key, Head(system, tools, Charge(self.meter, 4 * len(spelled)))
        )

    def add(self, entry: Entry, lineage: Lineage) -> None:
        turn = lineage.turn
        keys = [
            *_ancestor_keys(lineage, entry.length, entry.reply),
            *_trace_keys(lineage.links[0], [*lineage.history[-2:], entry.reply]),
            (turn.tenant, "reply", entry.id),
            (lineage.links[-1], entry.id),
            *((lineage.links[0], "issued", one) for one in entry.ids),
            *_near_keys(lineage, entry.length, entry.reply),
        ]
        if turn.conversation:
            keys += _conversation_keys(lineage)
        self._entries[entry], self._by_history[entry.history] = keys, entry
        others = (key for key in keys if not _is_one_line(self._index.get(key, entry), entry))
        self._shared.update(others)
        self._index.update(dict.fromkeys(keys, entry))
        self.trim(self._limit)

    def trim(self, limit_bytes: int) -> None:
        """The oldest turns go."""
        while self.meter.used > limit_bytes and self._entries:
            self._forget(next(iter(self._entries)))

    def forget_line(self, last: Entry, after: int) -> None:
        """Forgets the conversation's turns that led to `last` and hold more than `after` messages."""
        chain: Chain[Message] | None = last.history
        while chain:
            entry, chain = self._by_history.get(chain), chain.before
            if entry and entry.length > after and entry.conversation == last.conversation:
                self._forget(entry)

    def forget(self, tenant: str, conversation: str) -> bool:
        """False if no turn of it was known."""
        own = [one for one in self._entries if (one.tenant, one.conversation) == (tenant, conversation)]
        for entry in own:
            self._forget(entry)
        return bool(own)

    def _forget(self, entry: Entry) -> None:
        del self._by_history[entry.history]
        for key in self._entries.pop(entry):
            if self._index.get(key) is entry:
                del self._index[key]
                self._shared.discard(key)

    def parents(self, lineage: Lineage) -> list[Entry]:
        """The turns whose history the request begins with, likeliest first.

        Those are the longest, unless they are strangers' and the conversation has a shorter one.
        """
        lengths = range(len(lineage.history), 0, -1)
        length = next((length for length in lengths if lineage.links[length] in self._index), 0)
        following = lineage.history[length] if length < len(lineage.history) else None
        found = list(self._found(_ancestor_keys(lineage, length, following))) if length else []
        for name in filter(None, [*lineage.turn.cited[-1:], lineage.turn.conversation]):
            if not any(map(lineage.proves, found)):
                found[:0] = islice(self._found([(link, name) for link in lineage.links[length:0:-1]]), 1)
        # What looks like a stranger's retry may just as well follow a turn of its own.
        if (
            length == len(lineage.history)
            and (at := lineage.last_reply)
            and not any(map(lineage.proves, found))
        ):
            found += self._found(_ancestor_keys(lineage, at, lineage.history[at]))
        return list(dict.fromkeys(found))

    def is_only(self, lineage: Lineage, entry: Entry) -> bool:
        """Whether the request proves its descent, or goes on from words that no other line has had."""
        if lineage.proves(entry):
            return True
        if lineage.repeats(entry) or lineage.is_new:
            return False
        keys = _trace_keys(lineage.links[0], lineage.history)
        if (reply := lineage.following(entry)) is not None:
            keys += _ancestor_keys(lineage, entry.length, reply)
            keys += _near_keys(lineage, entry.length, reply) if reply.meaning == entry.reply.meaning else []
        return any(self._index.get(key) is entry and key not in self._shared for key in keys)

    def last_seen(self, lineage: Lineage, after: int) -> Entry | None:
        """The conversation's latest turn, when the history past `after` messages no longer leads to it."""
        keys = _trace_keys(lineage.links[0], lineage.history[after:])
        return next(self._found([*keys, *_conversation_keys(lineage)]), None)

    def traced(self, lineage: Lineage, after: int) -> list[Entry]:
        """That turn, the latest under the request's name, and the one that issued its newest id."""
        calls = (call.proof for message in lineage.history[after:] for call in message.calls)
        ids = [(lineage.links[0], "issued", one) for one in [*calls, *lineage.turn.cited][::-1]]
        found = (next(self._found(keys), None) for keys in (_conversation_keys(lineage), ids))
        return list(filter(None, [self.last_seen(lineage, after), *found]))

    def near(self, lineage: Lineage) -> list[Entry]:
        """Turns that its last reply may have answered, although their last question has changed since."""
        at = lineage.last_reply
        return list(self._found(_near_keys(lineage, at, lineage.history[at]))) if at else []

    def by_reply(self, tenant: str, reply_id: str) -> Entry | None:
        return self._index.get((tenant, "reply", reply_id))

    def _found(self, keys: Sequence[Hashable]) -> Iterator[Entry]:
        return (self._index[key] for key in keys if key in self._index)


def _is_one_line(old: Entry, new: Entry) -> bool:
    """A `prompt_cache_key` is shared, so under one the same history with other instructions is another's."""
    is_twin = not new.session and old.link == new.link and old.sent_head.text != new.sent_head.text
    return old.conversation == new.conversation and not is_twin


def _ancestor_keys(lineage: Lineage, length: int, reply: Message | None) -> list[Hashable]:
    """Many conversations can begin alike, so each way to tell them apart has a key."""
    link, conversation = lineage.links[length], lineage.turn.conversation
    system = digest(lineage.head.text)
    head = digest(system, *sorted(lineage.head.toolset))
    opening = hash(lineage.head.text[:_OPENING].partition("\n")[0])
    keys: list[Hashable | None] = [
        reply and reply.calls and (link, reply.identity),
        conversation and (link, conversation, system),
        conversation and (link, conversation),
        reply and (link, head, reply.meaning),
        (link, head),
        reply and (link, opening, len(lineage.head.tools), reply.meaning),
        reply and (link, reply.meaning),
        (link, system),
        link,
    ]
    return [key for key in keys if key]


def _trace_keys(scope: bytes, messages: Sequence[Message]) -> list[Hashable]:
    """Pairs of neighbouring messages, the newest first."""
    return [(scope, newer.identity, older.identity) for newer, older in pairwise(reversed(messages))]


def _near_keys(lineage: Lineage, length: int, reply: Message) -> list[Hashable]:
    """Clients put their state at one end of a question, so the other end stays."""
    asked = next((one.text for one in reversed(lineage.history[:length]) if one.role == "user"), "").strip()
    ends = asked[:_OPENING].partition("\n")[0], asked[-_OPENING:].rpartition("\n")[2]
    scope = lineage.links[0], length
    return [
        *((scope, hash(end), said) for said in (reply.meaning, None) for end in ends),
        (scope, reply.meaning),
    ]


def _conversation_keys(lineage: Lineage) -> list[Hashable]:
    scope, conversation = lineage.links[0], lineage.turn.conversation
    return [(scope, "id", conversation, digest(lineage.head.text)), (scope, "id", conversation)]
