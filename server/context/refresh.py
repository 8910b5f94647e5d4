"""Brings a saved window up to date with the state that a client keeps in its user messages.

Clients keep a clock or a reminder in the messages that open the history, or in the newest one. The window
outlasts a change to those, and shows their newest words.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from warmline.server.changes import ChangeKind
from warmline.server.planner.revision import Revision
from warmline.server.rendering.parts import text_of
from warmline.server.turn import Message, digest


@dataclass(frozen=True)
class Words:
    """The user messages that a window was made from. It is part of the store's format."""

    changing: dict[int, tuple[str, ...]]  # the parts of those that may hold state, by index
    others: str  # a hash of the rest

    @classmethod
    def of(cls, history: Sequence[Message]) -> "Words":
        opening = next((at for at, one in enumerate(history) if one.role == "assistant"), len(history))
        own = [at for at, one in enumerate(history) if one.may_change and not one.media]
        newest = [at for at in own if history[at].role == "user"][-1:]
        changing = {at: history[at].parts for at in own if at < opening or at in newest}
        others = (one.identity for at, one in enumerate(history) if one.may_change and at not in changing)
        return cls(changing, digest(*others).hex())

    def since(self, earlier: "Words | None") -> "Words":
        """With no parts where they are as before, so that a long task is not stored again at every step."""
        known = earlier.changing if earlier else {}
        return replace(
            self, changing={at: () if known.get(at) == one else one for at, one in self.changing.items()}
        )

    def after(self, earlier: "Words | None") -> "Words":
        """Undoes `since`."""
        known = earlier.changing if earlier else {}
        return replace(self, changing={at: one or known.get(at, ()) for at, one in self.changing.items()})


def refreshed(window: Sequence[Message], saved: Words, history: Sequence[Message]) -> list[Message] | None:
    """`history` is the part that the window stands for. None if the window no longer can."""
    now, messages = Words.of(history), list(window)
    if (now.others, now.changing.keys()) != (saved.others, saved.changing.keys()):
        return None
    for at, old in saved.changing.items():
        if old != history[at].parts and not _put(messages, old, history[at]):
            return None
    return messages


def _put(window: list[Message], old: tuple[str, ...], new: Message) -> bool:
    for at, message in enumerate(window):
        start = len(message.parts) - len(old)  # attached files and steering messages come first
        if message.where == new.where and message.parts[start:] == old:
            window[at] = replace(message, parts=(*message.parts[:start], *new.parts))
            return True
    if window[0].change != ChangeKind.HISTORY_SUMMARISED:
        return False
    # The summary goes by the old words, so it stays only if no more than a value has changed.
    revision, parts = Revision("\n\n".join(old), text_of([new])), window[0].parts
    for block in revision.blocks(revision.hunks):
        was, now = (revision.side(block, side) for side in ("old", "new"))
        if not (was and revision.is_value(block)):
            return False
        text = revision.new[now[0].start : now[-1].end] if now else ""
        parts = tuple(part.replace(revision.old[was[0].start : was[-1].end], text) for part in parts)
    window[0] = replace(window[0], parts=tuple(filter(None, parts)))
    return True
