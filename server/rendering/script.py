"""What a prompt is rendered from: the client's messages, and our notes among them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from typing import Any

from warmline.server.changes import Change
from warmline.server.rendering.parts import joined
from warmline.server.turn import Message, Tool

_REMINDER = "<system-reminder>"


@dataclass(frozen=True)
class Note:
    """Words of ours in a history, which tell the model of a change."""

    position: int  # how many messages of the history precede it
    text: str
    change: Change
    tokens: int = 0  # that count against `planner.note_tokens`
    joins: bool = False  # it ends the message before it, and is no system message of its own
    closing: str = ""  # a line that leads back to the task, if no other note follows here


@dataclass(frozen=True)
class Script:
    """All that a prompt is rendered from."""

    system: tuple[Message, ...]
    history: tuple[Message, ...]
    notes: tuple[Note, ...]
    tools: tuple[Tool, ...]
    options: Mapping[str, Any]
    now: datetime


def reminder(text: str) -> str:
    """Instructions, set apart from the words around them."""
    return text if text.startswith(_REMINDER) else f"{_REMINDER}\n{text}\n</system-reminder>"


def interleave(history: Sequence[Message], notes: Sequence[Note]) -> list[Message]:
    def place(note: Note) -> tuple[int, bool]:
        return -note.position, note.joins

    messages = list(history)
    for _, group in groupby(sorted(notes, key=place), place):
        *_, last = own = list(group)
        text = "\n".join(filter(None, ["\n\n".join(note.text for note in own), last.closing]))
        if last.joins:
            before = messages[last.position - 1]
            messages[last.position - 1] = joined(before, Message("user", (text,)), like=before)
        else:
            messages.insert(last.position, Message("system", (text,)))
    return messages
