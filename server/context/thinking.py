"""Leaves out the reasoning of earlier turns, for a client that asks. The client has it, so none is stored."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from warmline.server.changes import ChangeKind
from warmline.server.context.sizes import Sizes
from warmline.server.reply import Cleared
from warmline.server.turn import Message


def cleared(messages: Sequence[Message], keep: int | None, sizes: Sizes) -> Sequence[Message]:
    """A turn is what the model did between two messages of the user, if that had any reasoning."""
    if keep is None:
        return messages
    window = list(messages)
    for turn in _turns(messages, lambda message: bool(message.reasoning))[:-keep]:
        for index in turn:
            bare = replace(window[index], reasoning="", change=ChangeKind.REASONING_CLEARED)
            window[index] = replace(bare, saved=sizes.tokens(window[index]) - sizes.tokens(bare))
    return window


def tally(messages: Sequence[Message]) -> Cleared:
    changed = [one for one in messages if one.change or one.role == "user"]
    turns = _turns(changed, lambda message: message.change == ChangeKind.REASONING_CLEARED)
    return Cleared(len(turns), sum(changed[index].saved for turn in turns for index in turn))


def _turns(messages: Sequence[Message], wanted: Callable[[Message], bool]) -> list[list[int]]:
    turns: list[list[int]] = [[]]
    for index, message in enumerate(messages):
        if message.role == "user":
            turns.append([])
        elif wanted(message):
            turns[-1].append(index)
    return [turn for turn in turns if turn]
