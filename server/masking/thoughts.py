"""Parts a reply's reasoning from the rest as it streams.

vLLM's parsers guess from a request's options whether a reply begins inside a thought, and delete the
closing tag wherever it comes. This reader knows how the prompt ended, and reads one thought, at the start.
"""

from dataclasses import dataclass

from warmline.server.masking.spelling import unfinished


@dataclass(frozen=True)
class Thinking:
    """The tags around a model's reasoning."""

    start: str
    end: str
    begun: bool  # the prompt has already written `start`


class ThoughtReader:
    """A reader of the thought that one reply may begin with."""

    def __init__(self, thinking: Thinking, opener: str = "") -> None:
        """A call's `opener` ends a thought too, and is kept."""
        self._start, self.ends = thinking.start.strip(), [thinking.end, *filter(None, [opener])]
        self.opening = "" if thinking.begun else self._start  # that the reply must begin with
        self._place = "inside" if thinking.begun else "before"
        self._held, self._has_begun = "", False

    def feed(self, delta: str) -> tuple[str, str]:
        """The reasoning and the rest that are now certain. White space around the thought is dropped."""
        if self._place == "past":
            return "", delta
        text, self._held, reasoning = self._held + delta, "", ""
        if self._place == "before":
            if text.lstrip().startswith(self._start):
                self._place, text = "inside", text.lstrip().removeprefix(self._start)
            elif self._start.startswith(text.lstrip()):
                self._held, text = text, ""
            else:
                self._place = "past"
        if self._place == "inside":
            reasoning, text = self._inside(text if self._has_begun else text.lstrip())
        if self._place == "after" and (text := text.lstrip()):
            self._place = "past"
        return reasoning, text

    def _inside(self, text: str) -> tuple[str, str]:
        if found := [(text.index(end), end) for end in self.ends if end in text]:
            at, end = min(found)
            self._place = "after"
            return text[:at].rstrip(), text[at:].removeprefix(end if end == self.ends[0] else "")
        reasoning = text[: unfinished(text, *self.ends)].rstrip()
        self._held, self._has_begun = text[len(reasoning) :], self._has_begun or bool(reasoning)
        return reasoning, ""

    def finish(self) -> tuple[str, str]:
        """What was held back."""
        return (self._held.rstrip(), "") if self._place == "inside" else ("", self._held)
