"""The exact tokens that the model saw and wrote in each turn."""

import threading
from array import array
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from weakref import WeakValueDictionary

from warmline.server.memory import Chain, Charge, Meter
from warmline.server.planner.view import Head, View
from warmline.server.rendering.encoding import Piece
from warmline.server.turn import EarlierTurn, Message, Tool, digest, hashed


@dataclass(frozen=True)
class Written:
    """One of a run's replies."""

    message: Message
    tokens: "array[int]"
    is_whole: bool  # it ended by a stop token, which is the last of `tokens`


@dataclass(frozen=True)
class Anchors:
    """The checkpoints that a turn hands on to the next, in tokens, or 0."""

    head: int = 0  # its end, which new conversations share
    loop: int = 0  # where the first reply to the last user message begins, if its reasoning will be dropped


@dataclass(frozen=True, eq=False)
class Opening:
    """The beginning of the prompt that stock vLLM would have made, through the first message."""

    key: bytes  # a hash of what it was rendered from, but for the tools
    pieces: tuple[Piece, ...]


@dataclass(frozen=True, eq=False)
class Entry:
    """A run that was served. It shares its history and its tokens with its parent."""

    reply_id: str
    conversation: str
    scope: tuple[str, ...]  # the settings that a later turn must share with it
    length: int  # messages in the history
    tokens: int  # in the prompt
    history: Chain[Message]  # as it was rendered
    pieces: Chain[Piece]
    view: View
    head: Head  # as the client sent it
    beginnings: tuple[int, ...]  # of the conversation's last few prompts, with its own last
    sent: Mapping[int, Message]  # the client's messages, where others were rendered
    replies: tuple[Written, ...]
    computed: int  # tokens that the engine had computed when it ended
    leased_until: float
    anchors: Anchors
    options: str  # this and the next are as in `Prompt`
    defused: str
    opening: Opening | None
    charge: Charge

    def reply(self, history: tuple[Message, ...]) -> Written:
        """The one that a later history goes on from, or else the first."""
        returned = [message.meaning for message in history[self.length : self.length + 1]]
        return next((one for one in self.replies if one.message.meaning in returned), self.replies[0])


def beginning_of(system: tuple[Message, ...], history: tuple[Message, ...]) -> int:
    """A hash of the instructions and the first message."""
    return hashed(*(message.text for message in (*system, *history[:1])))


class Ledger:
    """One tenant's entries, by their leases, within a budget of memory. It is safe for several threads."""

    def __init__(self, limit_bytes: int) -> None:
        self.meter, self._limit, self._lock = Meter(), limit_bytes, threading.Lock()
        self._entries: OrderedDict[str, Entry] = OrderedDict()
        self._by_reply: WeakValueDictionary[str, Entry] = WeakValueDictionary()
        self._heads: WeakValueDictionary[bytes, Head] = WeakValueDictionary()

    def head(self, system: tuple[Message, ...], tools: tuple[Tool, ...]) -> Head:
        key = digest(spelled := repr((system, tools)))
        # Parsed schemas take several times the memory of their text.
        with self._lock:
            return self._heads.setdefault(key, Head(system, tools, Charge(self.meter, 4 * len(spelled))))

    def get(self, turn: EarlierTurn | None) -> Entry | None:
        return self._entries.get(turn.lease) if turn else None

    def by_reply(self, reply_id: str) -> Entry | None:
        return self._by_reply.get(reply_id)

    def add(self, lease: str, entry: Entry) -> None:
        with self._lock:
            self._entries[lease] = self._by_reply[entry.reply_id] = entry
        self.trim(self._limit)

    def trim(self, limit_bytes: int) -> None:
        """The oldest entries go."""
        with self._lock:
            while self.meter.used > limit_bytes and self._entries:
                self._entries.popitem(last=False)

    def forget(self, conversation: str) -> bool:
        """False if no turn of it was known."""
        with self._lock:
            own = [lease for lease, entry in self._entries.items() if entry.conversation == conversation]
            for lease in own:
                del self._entries[lease]
        return bool(own)
