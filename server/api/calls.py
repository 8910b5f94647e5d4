"""Keeps count of what a stream has told of each call, so that the pieces add up to the whole."""

import json
from collections.abc import Iterator

from warmline.server.reply import CallPiece, Ending

_INPUT = '{"input": "'


class SentCalls:
    """The calls of one choice, in the order in which they began."""

    def __init__(self) -> None:
        self._texts: dict[str, list[str]] = {}

    def add(self, piece: CallPiece) -> tuple[int, bool]:
        """The call's index, and whether this is its first piece."""
        is_first = piece.id not in self._texts
        self._texts.setdefault(piece.id, []).append(piece.arguments)
        return list(self._texts).index(piece.id), is_first

    def text(self, call_id: str) -> str:
        return "".join(self._texts.get(call_id, ()))

    def rest(self, ending: Ending) -> Iterator[CallPiece]:
        """What is still to be sent. A key that was written twice has been sent twice, and reads the same."""
        for whole in wholes(ending):
            sent = self.text(whole.id)
            rest = whole.arguments[len(sent) :] if whole.arguments.startswith(sent) else ""
            if rest or whole.id not in self._texts:
                yield CallPiece(whole.id, whole.name, rest)


def wholes(ending: Ending) -> list[CallPiece]:
    """Each call as one piece, and last the one that was cut off."""
    calls = (
        CallPiece(call.id, call.name, json.dumps(call.arguments, ensure_ascii=False))
        for call in ending.message.calls
    )
    return [*calls, *filter(None, [ending.cut])]


class CustomInput:
    """A custom tool takes bare text, which the model writes as the one argument of a function."""

    def __init__(self) -> None:
        self._opening, self._is_done = "", False

    def feed(self, arguments: str) -> str:
        """No piece ends inside an escape."""
        missing = len(_INPUT) - len(self._opening)
        self._opening, arguments = self._opening + arguments[:missing], arguments[missing:]
        if self._is_done or self._opening != _INPUT:
            return ""
        text, end = json.JSONDecoder().raw_decode(f'"{arguments}"')
        self._is_done = end < len(arguments) + 2
        return str(text)
