"""Steering messages in a window. The client's history holds none of them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from warmline.server.changes import ChangeKind
from warmline.server.turn import Message

STEERED, DEFERRED = ChangeKind.STEERED, ChangeKind.STEER_DEFERRED


def latest(window: Sequence[Message]) -> list[str]:
    """The words of those since the user's last turn."""
    own = (STEERED, DEFERRED)
    since = takewhile(lambda message: message.role != "user" or message.change in own, reversed(window))
    return [message.parts[-1] for message in since if message.change in own][::-1]


def joined(known: Sequence[Message], new: Sequence[Message]) -> tuple[Message, ...]:
    """A deferred one follows the results of the reply's calls, and joins the user's next message."""
    if not (known and new and known[-1].change == DEFERRED):
        return (*known, *new)
    results = tuple(takewhile(lambda message: message.role == "tool", new))
    message, rest = replace(known[-1], change=STEERED), new[len(results) :]
    # Many templates demand that roles alternate.
    if rest and rest[0].role == message.role and not rest[0].media:
        message, rest = replace(message, parts=(*message.parts, *rest[0].parts)), rest[1:]
    return (*known[:-1], *results, message, *rest)
