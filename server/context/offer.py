"""Gives a request the window in place of its history, and the server's tools beside its own."""

from collections.abc import Sequence
from dataclasses import replace

from warmline.server.context.tools import TOOLS
from warmline.server.masking.policy import Mask
from warmline.server.turn import Breakpoint, Change, Message, Turn

_FORMS = ("response_format", "structured_outputs", "use_beam_search")


def with_window(turn: Turn, window: Sequence[Message]) -> Turn:
    """Each kind of change is listed once, at its latest place."""
    changes = {message.change: Change(message.change, message.where) for message in window if message.change}
    places = {message.where: index for index, message in enumerate(window)}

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
        changes=(*turn.changes, *changes.values()),
    )


def with_tools(turn: Turn, mask: Mask, is_callable: bool) -> tuple[Turn, Mask]:
    """They stay in the head when they can't be called, so that the cache holds."""
    if is_callable and _has_room_for_a_step(turn, mask):
        mask = replace(mask, mode="auto" if mask.mode == "none" else mask.mode, tools=(*mask.tools, *TOOLS))
    added = Change("server_tools_added", "tools")
    return replace(turn, tools=(*turn.tools, *TOOLS), changes=(*turn.changes, added)), mask


def _has_room_for_a_step(turn: Turn, mask: Mask) -> bool:
    """A reply has none if it is begun, is one of several, or has its form prescribed."""
    if turn.prefill or turn.prewarm or (turn.sampling.get("n") or 1) != 1 or mask.named:
        return False
    if turn.tools:
        return mask.mode != "none"
    return turn.choice.mode != "none" and not any(map(turn.sampling.get, _FORMS))
