"""Places a steering message that came too late for its reply."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from warmline.server.turn import Message

DEFERRED = "steer_deferred"


def joined(known: Sequence[Message], new: Sequence[Message]) -> tuple[Message, ...]:
    """It follows the results of the reply's calls, and joins the user's next message if there is one."""
    if not (known and new and known[-1].change == DEFERRED):
        return (*known, *new)
    results = tuple(takewhile(lambda message: message.role == "tool", new))
    message, rest = replace(known[-1], change="steered"), new[len(results) :]
    if (
        rest and rest[0].role == message.role and not rest[0].media
    ):  # many templates demand that roles alternate
        message, rest = replace(message, parts=(*message.parts, *rest[0].parts)), rest[1:]
    return (*known[:-1], *results, message, *rest)
