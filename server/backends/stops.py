"""A request's stop strings, which end its text and never a call. vLLM's own would cut a call in two."""

import re
from collections.abc import Sequence

from warmline.server.masking.spelling import unfinished

_BACK = 256  # characters; more than any format's opening of a call


class StopStrings:
    """A watcher of one reply's text."""

    def __init__(self, stops: Sequence[str], opens_call: re.Pattern[str], includes_stop: bool) -> None:
        self._stops, self._opens_call, self._includes_stop = stops, opens_call, includes_stop
        self._sent = self._held = ""
        self._is_in_call = False
        self.matched: str | None = None

    def feed(self, delta: str, is_last: bool) -> str:
        """The text that is now certain to precede any stop string."""
        text, self._held = self._held + delta, ""
        if self._is_in_call:
            return text
        call = self._opens_call.search(self._sent + text)
        found = min(((at, stop) for stop in self._stops if (at := text.find(stop)) >= 0), default=None)
        if found and not (call and call.start() < len(self._sent) + found[0]):
            end, self.matched = found
            return text[: end + len(self.matched) * self._includes_stop]
        self._is_in_call = bool(call)
        end = len(text) if call or is_last else unfinished(text, *self._stops)
        self._sent, self._held = (self._sent + text[:end])[-_BACK:], text[end:]
        return text[:end]
