"""Reads text and calls out of a reply as it streams.

vLLM's parsers look for a call's closing tag, so they cut an argument that holds one, and some
complete a call that was cut off. This one follows the format's row, and never does.
"""

import json
import re
import secrets
import string
from collections.abc import Iterator, Sequence
from itertools import count

from warmline.server.masking.arguments import read_arguments
from warmline.server.masking.formats import CallFormat, Channels
from warmline.server.masking.spelling import spaced_regex, unfinished
from warmline.server.masking.streaming import CallStream
from warmline.server.reply import CallPiece
from warmline.server.turn import Call, Tool


class CallReader:
    """A reader that parts one reply's output into text and calls."""

    def __init__(
        self, call_format: CallFormat, tools: Sequence[Tool], prefill: str = "", earlier: int = 0
    ) -> None:
        """`earlier` is the number of calls in the history."""
        self._format, self._numbers = call_format, count(earlier)
        self._schemas = {tool.name: tool.parameters or {} for tool in tools}
        self._held = [] if call_format.channels else [prefill]
        self._prefill = len("".join(self._held))
        self._in_calls, self._in_message = False, bool(call_format.channels and prefill)
        self._past_start = not (tools or call_format.channels)
        names = "|".join(map(re.escape, sorted(self._schemas, key=len, reverse=True))) or "(?!)"
        # The space before a channel's header may have gone with the thought before it.
        before = call_format.before.replace(" ", "~") if call_format.channels else call_format.before
        self._head = f"{spaced_regex(before)}(?P<name>{names}){spaced_regex(call_format.after)}"
        self._stream, self._streamed = CallStream(call_format, self._schemas, self._head, self._new_id), 0

    def feed(self, delta: str) -> str:
        """The text that is now certain not to belong to a call."""
        if self._past_start:
            return delta
        self._held.append(delta)
        if self._in_calls:
            return ""
        text = "".join(self._held)
        if self._format.channels:
            return self._new(self._in_channels(self._format.channels, text))
        start = self._format.opening(text)
        self._in_calls = self._format.opener in text[start:]
        self._past_start = self._format.anchored and start > 0
        # White space before a call belongs to the format, not to the text.
        end = start if self._past_start else len(text[:start].rstrip())
        self._held = [text[end:]]
        return self._new(text[:end])

    def pieces(self) -> list[CallPiece]:
        """Of the calls, since it was last asked."""
        if self._in_calls:
            self._stream.feed("".join(self._held[self._streamed :]))
            self._streamed = len(self._held)
        return self._stream.pieces()

    def cut(self, calls: Sequence[Call]) -> CallPiece | None:
        """The call that had begun after those that `finish` gave."""
        begun = self._stream.calls[len(calls) :]
        return CallPiece(begun[0].id, begun[0].name, "".join(begun[0].text)) if begun else None

    def _in_channels(self, channels: Channels, text: str) -> str:
        """Under any header but those of text, the rest of the reply is calls."""
        if not self._in_message:
            headers = [header.lstrip() for header in (*channels.answer, channels.preamble)]
            if not (header := next(filter(text.lstrip().startswith, headers), "")):
                self._in_calls = not any(one.startswith(text.lstrip()) for one in headers)
                return ""
            self._in_message, text = True, text.lstrip().removeprefix(header)
        said, then, rest = text.partition(channels.then)
        if then:
            self._in_message, self._held = False, [rest]
            return said + self._in_channels(channels, rest)
        end = unfinished(text, channels.then)
        self._held = [text[end:]]
        return text[:end]

    def finish(self) -> tuple[str, list[Call]]:
        """The rest of the text, and the calls that were finished."""
        text = "".join(self._held)
        calls = list(self._calls(text)) if self._in_calls else []
        # An anchored opener is ordinary JSON, which `response_format` may have asked for.
        is_text = not self._in_calls or (
            self._format.anchored and not (calls or self._stream.calls) and _is_json(text)
        )
        if self._format.channels:  # a header that was cut off is no text, but one that no mask held may be
            is_text = self._in_message or (self._in_calls and not self._schemas)
        return (self._new(text) if is_text and not self._past_start else ""), calls

    def _new(self, text: str) -> str:
        """Without what the client wrote itself."""
        own = min(self._prefill, len(text))
        self._prefill -= own
        return text[own:]

    def _calls(self, text: str) -> Iterator[Call]:
        form, ids = self._format, (call.id for call in self._stream.calls)
        lead, at = f"~{form.opener}{form.first}", 0
        while match := re.compile(spaced_regex(lead) + self._head).match(text, at):
            try:
                arguments, at = read_arguments(form, self._schemas[match["name"]], text, match.end())
            except (ValueError, RecursionError):
                return
            closer = re.compile(spaced_regex(form.closer)).match(text, at)
            if not closer or not isinstance(arguments, dict):
                return
            yield Call(next(ids, "") or self._new_id(match["name"]), match["name"], arguments)
            lead, at = form.between or "", closer.end()

    def _new_id(self, name: str) -> str:
        counted = self._format.counted_ids.format(name=name, number=next(self._numbers))
        return counted or new_call_id(self._format.short_ids)

    @property
    def draws_ids(self) -> bool:
        """Whether its calls' ids are unguessable."""
        return not self._format.counted_ids


def new_call_id(short: bool) -> str:
    """Unguessable, since it proves whose a request is. Letters and digits only: clients strip the rest."""
    if short:
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return f"call{secrets.token_hex(12)}"


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
