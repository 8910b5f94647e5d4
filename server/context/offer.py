"""Gives a request the window in place of its history, and the server's tools beside its own."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import starmap
from typing import cast

from warmline.server.changes import Change, ChangeKind
from warmline.server.masking.policy import Mask
from warmline.server.turn import Breakpoint, Message, Tool, Turn

_FORMS = ("response_format", "structured_outputs", "use_beam_search")


def with_window(turn: Turn, window: Sequence[Message]) -> Turn:
    """Each kind of change is listed once, at its latest place."""
    latest = {cast(ChangeKind, message.change): message.where for message in window if message.change}
    places = {message.where: index for index, message in enumerate(window if turn.breakpoints else ())}

    def moved(mark: Breakpoint) -> Breakpoint:
        """It stays with its message, or with the nearest one before that is still there."""
        if mark.message < len(turn.head):
            return mark
        earlier = (message.where for message in turn.messages[mark.message :: -1])
        return replace(mark, message=len(turn.head) + next((places[w] for w in earlier if w in places), 0))

    return replace(
        turn,
        messages=(*turn.head, *window),
        breakpoints=tuple(map(moved, turn.breakpoints)),
        changes=(*turn.changes, *starmap(Change, latest.items())),
    )


def with_tools(turn: Turn, mask: Mask, tools: Sequence[Tool], usable: Sequence[Tool]) -> tuple[Turn, Mask]:
    """All stay in the head when only some are `usable`, so that the cache holds."""
    if not tools:
        return turn, mask
    if usable and _has_room_for_a_step(turn, mask):
        mask = replace(mask, mode="auto" if mask.mode == "none" else mask.mode, tools=(*mask.tools, *usable))
    added = Change(ChangeKind.SERVER_TOOLS_ADDED, "tools")
    return replace(turn, tools=(*turn.tools, *tools), changes=(*turn.changes, added)), mask


def is_free(turn: Turn) -> bool:
    """Whether the reply is a single one that the model begins, so that it can take several runs."""
    return not (turn.prefill or turn.prewarm) and (turn.sampling.get("n") or 1) == 1


def has_form(turn: Turn) -> bool:
    return any(turn.sampling.get(key) not in (None, False, {"type": "text"}) for key in _FORMS)


def _has_room_for_a_step(turn: Turn, mask: Mask) -> bool:
    if not is_free(turn) or mask.named:
        return False
    return mask.mode != "none" if turn.tools else turn.choice.mode != "none" and not has_form(turn)
