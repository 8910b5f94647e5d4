"""Reads text and calls out of a reply as it streams.

vLLM's parsers look for a call's closing tag, so they cut an argument that holds one, and some
complete a call that was cut off. This one follows the format's row, and gives only whole calls.
"""

import json
import re
import secrets
import string
from collections.abc import Iterator, Sequence
from typing import Any

from warmline.server.masking.formats import CallFormat, Tags, spaced_regex
from warmline.server.masking.validation import is_valid
from warmline.server.turn import Call, Json, Tool

_DECODER = json.JSONDecoder()


class CallReader:
    """A reader that parts one reply's output into text and calls."""

    def __init__(self, call_format: CallFormat, tools: Sequence[Tool], prefill: str = "") -> None:
        self._format = call_format
        self._schemas = {tool.name: tool.parameters or {} for tool in tools}
        self._held = [prefill]
        self._prefill = len(prefill)
        self._in_calls = False
        self._past_start = not tools

    def feed(self, delta: str) -> str:
        """The text that is now certain not to belong to a call."""
        if self._past_start:
            return delta
        self._held.append(delta)
        if self._in_calls:
            return ""
        text = "".join(self._held)
        start = self._format.opening(text)
        self._in_calls = self._format.opener in text[start:]
        self._past_start = self._format.anchored and start > 0
        # White space before a call belongs to the format, not to the text.
        end = start if self._past_start else len(text[:start].rstrip())
        self._held = [text[end:]]
        return self._new(text[:end])

    def finish(self) -> tuple[str, list[Call]]:
        """The rest of the text, and the calls that were finished."""
        text = "".join(self._held)
        calls = list(self._calls(text)) if self._in_calls else []
        # An anchored opener is ordinary JSON, which `response_format` may have asked for.
        is_text = not self._in_calls or (self._format.anchored and not calls and _is_json(text))
        return (self._new(text) if is_text and not self._past_start else ""), calls

    def _new(self, text: str) -> str:
        """Without what the client wrote itself."""
        own = min(self._prefill, len(text))
        self._prefill -= own
        return text[own:]

    def _calls(self, text: str) -> Iterator[Call]:
        form = self._format
        names = "|".join(map(re.escape, sorted(self._schemas, key=len, reverse=True)))
        lead, position = f"~{form.opener}{form.first}", 0
        while match := _match(
            f"{spaced_regex(lead + form.before)}({names}){spaced_regex(form.after)}", text, position
        ):
            try:
                if form.tags:
                    arguments, position = _members(form.tags, self._schemas[match[1]], text, match.end())
                else:
                    arguments, position = _DECODER.raw_decode(text, match.end())
            except (ValueError, RecursionError):
                return
            closer = _match(spaced_regex(form.closer), text, position)
            if not closer or not isinstance(arguments, dict):
                return
            yield Call(new_call_id(form.short_ids), match[1], arguments)
            lead, position = form.between or "", closer.end()


def new_call_id(short: bool) -> str:
    """Unguessable, since a call id proves that a request descends from ours."""
    if short:
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return f"call_{secrets.token_hex(12)}"


def _match(pattern: str, text: str, position: int) -> re.Match[str] | None:
    return re.compile(pattern, re.DOTALL).match(text, position)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _members(tags: Tags, schema: Json, text: str, position: int) -> tuple[Json, int]:
    head = rf"{re.escape(tags.key_start)}(.*?){spaced_regex(tags.value_start)}"
    arguments = {}
    while member := _match(head, text, position):
        arguments[member[1]], position = _value(tags.value_end, schema, member[1], text, member.end())
        position = len(text) - len(text[position:].lstrip())
    return arguments, position


def _value(end: str, schema: Json, key: str, text: str, start: int) -> tuple[Any, int]:
    """Between tags, `5` is a number only if the schema lets it be one."""
    properties = schema.get("properties")
    own = properties.get(key) if isinstance(properties, dict) else None
    own = schema.get("additionalProperties", True) if own is None else own
    stop = text.index(end, start)
    try:
        value, after = _DECODER.raw_decode(text, start)
        json.dumps(value, allow_nan=False)
        typed = is_valid(value, own, schema) or not is_valid(text[start:stop], own, schema)
        if typed and not isinstance(value, str) and text.startswith(end, after):
            return value, after + len(end)
    except ValueError:
        pass
    return text[start:stop], stop + len(end)
