"""Steering messages for a reply that is running. For the event loop alone."""

from collections.abc import Callable

from warmline.server.context import offer
from warmline.server.turn import RequestError, Turn

MAX_MESSAGES, MAX_CHARACTERS = 32, 100_000  # for one reply


class Inbox:
    """The steering messages that one running reply has not yet taken in."""

    def __init__(self, turn: Turn, reply_id: str, names: dict[tuple[str, str], list["Inbox"]]) -> None:
        self.turn, self.reply_id, self._names, self._keys = turn, reply_id, names, set[tuple[str, str]]()
        self.waiting: list[str] = []
        self.on_message: Callable[[], None] = lambda: None
        self._messages = self._characters = 0

    @property
    def weight(self) -> tuple[bool, int]:
        """Of the replies that run under one name, the heaviest is meant."""
        return bool(self.turn.tools), len(self.turn.messages)

    def answer_to(self, name: str) -> None:
        if name and (key := (self.turn.tenant, name)) not in self._keys:
            self._keys.add(key)
            self._names.setdefault(key, []).append(self)

    def post(self, message: str) -> None:
        if not offer.is_free(self.turn) or offer.has_form(self.turn):
            raise RequestError(
                "a reply can't be steered if it has a prescribed format, a prefill or several choices",
                status=409,
            )
        if self._messages >= MAX_MESSAGES or self._characters + len(message) > MAX_CHARACTERS:
            raise RequestError(
                f"a reply takes at most {MAX_MESSAGES} messages, of {MAX_CHARACTERS} characters in all",
                status=413,
            )
        self._messages, self._characters = self._messages + 1, self._characters + len(message)
        self.waiting.append(message)
        self.on_message()

    def take(self) -> list[str]:
        taken, self.waiting = self.waiting, []
        return taken

    def close(self) -> None:
        while self._keys:
            key = self._keys.pop()
            self._names[key].remove(self)
            if not self._names[key]:
                del self._names[key]
