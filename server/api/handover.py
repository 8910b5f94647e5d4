"""A summary in the client's hands. It holds the whole window, so any replica can go on from it."""

import base64
from collections.abc import Sequence
from dataclasses import replace

from pydantic import TypeAdapter

from warmline.server.changes import ChangeKind
from warmline.server.turn import Breakpoint, Message, RequestError, leading_instructions

_FORMAT = "warmline.1:"
_HISTORY = TypeAdapter(tuple[Message, ...])


def seal(history: tuple[Message, ...]) -> str:
    """For `encrypted_content`. It is not a secret."""
    return _FORMAT + base64.b64encode(_HISTORY.dump_json(history, exclude_defaults=True)).decode()


def resume(before: Sequence[Message], sealed: str | None, text: str | None, where: str) -> list[Message]:
    """The messages so far, once a summary has taken their place. An edited `text` wins."""
    history: list[Message] = []
    if sealed and sealed.startswith(_FORMAT):
        try:
            history = list(_HISTORY.validate_json(base64.b64decode(sealed[len(_FORMAT) :], validate=True)))
        except ValueError:
            raise RequestError(
                f"{where}.encrypted_content is damaged; send it back unchanged", where
            ) from None
    if text and [message.text for message in history[:1]] != [text]:
        history[:1] = [Message("user", (text,), change=ChangeKind.HISTORY_SUMMARISED)]
    if not history:
        raise RequestError(f"{where}.encrypted_content was not made by Warmline, so it can't be read", where)
    return [*leading_instructions(before), *(replace(message, where=where) for message in history)]


def in_head(marks: Sequence[Breakpoint], messages: Sequence[Message]) -> list[Breakpoint]:
    """Those that outlast a summary."""
    return [mark for mark in marks if mark.message < len(leading_instructions(messages))]
