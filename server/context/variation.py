"""Against ruts: a model copies a pattern that fills its window, so repeated results get varying wrappers."""

from collections.abc import Sequence
from dataclasses import replace

from warmline.server.changes import ChangeKind
from warmline.server.turn import Message

_REPEATS = 3  # replies in a row that call the same tools
_WRAPPERS = (
    ("<result>", "</result>"),
    ("The tool returned:", "(end of what it returned)"),
    ("--- output ---", "--- end of output ---"),
    ("[response]", "[/response]"),
)


def varied(history: Sequence[Message]) -> list[Message]:
    """Each wrapper depends only on the messages up to it, so every replay agrees."""
    messages, action, repeats, kind = [], set[str](), 0, 0
    for message in history:
        if message.role in ("assistant", "user"):
            names = {call.name for call in message.calls}
            action, repeats = names, repeats + 1 if names and names == action else 1
        elif message.role == "tool" and repeats >= _REPEATS and not (message.change or message.is_failure):
            kind = (kind + 1 + message.identity[0] % (len(_WRAPPERS) - 1)) % len(_WRAPPERS)  # never the last
            opening, closing = _WRAPPERS[kind]
            parts = opening, *message.parts, closing
            message = replace(message, parts=parts, change=ChangeKind.RESULT_VARIED)
        messages.append(message)
    return messages


def unwrapped(result: Message) -> str:
    return "\n".join(result.parts[1:-1]) if result.change == ChangeKind.RESULT_VARIED else result.text
