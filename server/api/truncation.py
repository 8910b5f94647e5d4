"""Responses' `truncation: "auto"`: the oldest messages go when a prompt doesn't fit."""

from collections.abc import Iterator
from dataclasses import replace

from warmline.server.changes import Change, ChangeKind
from warmline.server.turn import Message, Turn

_GAP = Message("user", ("[Earlier messages were left out.]",))


def shortened(turn: Turn) -> Iterator[Turn]:
    """Ever shorter turns. The cuts don't depend on the length, so later turns hit the cache."""
    starts = [at for at, message in enumerate(turn.history) if at and message.role in ("user", "assistant")]
    number = 0
    while number < len(starts):
        at = starts[number]
        gap = [_GAP] if turn.history[at].role == "assistant" else []
        change = Change(ChangeKind.HISTORY_TRUNCATED, turn.history[at].where)
        messages = (*turn.head, *gap, *turn.history[at:])
        yield replace(turn, messages=messages, breakpoints=(), changes=(*turn.changes, change))
        number = min(number + 1 + number // 4, len(starts) - 1) if number + 1 < len(starts) else len(starts)
