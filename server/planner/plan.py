"""The values that go into the planner and come out of it."""

from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from warmline.server.changes import Change
from warmline.server.planner.encoding import images_in
from warmline.server.planner.ledger import Entry, Lineage
from warmline.server.planner.prompt import Prompt
from warmline.server.planner.view import View
from warmline.server.turn import Image, Message


@dataclass(frozen=True)
class Limits:
    """The engine's sizes, in tokens."""

    context: int
    block: int
    cache: int | None = None  # None if unknown, as with an offload tier


@dataclass(frozen=True)
class Plan:
    """The prompt for a turn, and how it was arrived at."""

    tokens: "array[int]"
    conversation: str
    changes: tuple[Change, ...]
    breakpoints: tuple[tuple[int, float], ...]  # tokens, and seconds to keep them
    lease: str
    lineage: Lineage
    prompt: Prompt
    view: View
    view_before: View
    settled: int
    parent: Entry | None  # the turn whose history this one begins with, but for the client's state
    previous: Entry | None  # the conversation's last turn; not the parent if history was rewritten
    cold: bool  # laid out afresh, since the cache had lost it anyway
    cut: bool = False  # by the server, so no later turn will continue `previous`
    history: tuple[Message, ...] = ()  # as it is rendered
    source: Entry | None = None  # the turn whose prompt it was made from
    is_sure: bool = False  # that `previous` is its own, so that an explanation may quote it
    checkpoints: tuple[int, ...] = ()  # tokens before each floating text, from where the next turn may go on

    @property
    def continues(self) -> Entry | None:
        """The turn whose blocks this one takes over."""
        return self.parent if self.parent and self.parent.conversation == self.conversation else None

    @property
    def images(self) -> list[tuple[int, str, Image]]:
        """Each one's offset among the tokens, and its URL."""
        urls = [url for message in self.lineage.history for url in message.urls]
        return [
            (at, url, image) for (at, image), url in zip(images_in(self.prompt.pieces), urls, strict=True)
        ]

    def in_place_of(self, uncut: "Plan") -> "Plan":
        """A history that the server has just cut goes on from the same turn as the uncut one."""
        previous = uncut.previous or self.previous
        is_sure = uncut.is_sure if uncut.previous else self.is_sure
        return replace(self, previous=previous, conversation=uncut.conversation, cut=True, is_sure=is_sure)

    @property
    def loses_history(self) -> bool:
        """The conversation has been served before, and yet none of its history can be in the cache."""
        return self.cold or (self.previous is not None and self.view.shown is not self.previous.view.shown)

    @property
    def rival(self) -> str:
        """The lease of a line that this one may be replacing. A side request has other instructions."""
        if self.previous is None or self.previous is self.parent:
            return ""
        return self.previous.lease if self.previous.view.told.text == self.view.told.text else ""


@dataclass(frozen=True)
class Outcome:
    """What the engine made of a plan."""

    reply_id: str
    reply: Message
    generated: Sequence[int]
    finished: bool
    cached: int
    issued: Collection[str] | None = None  # the calls' ids that prove descent; None for all
