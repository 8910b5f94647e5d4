"""Where each part of a conversation lies in its prompt.

The conversation is rendered once more, with a sentinel at both ends of each text. The places count only if
the two renderings are the same without the sentinels.
"""

import re
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from secrets import token_hex
from typing import NamedTuple

from warmline.server.rendering.codec import BREAK
from warmline.server.rendering.script import Script
from warmline.server.turn import Message, RequestError, Tool

SENTINEL = f"Z{token_hex(6)}"  # letters and digits, which no template escapes or trims
_MARK = re.compile(f"{SENTINEL}([be])([0-9]+)Z")


class Span(NamedTuple):
    """Characters of a prompt's text."""

    start: int
    end: int


def spans_of(script: Script, text: str, render: Callable[[Script], str]) -> dict[Hashable, Span]:
    """By `("system", index)`, `("history", index)`, `("note", index)` or `("tool", name)`.

    A message with no text has no span, unless the server made its calls. Breaks are not counted.
    A tool's span is its description, or else its name, if the template lets a name be changed.
    """
    if not all(one.description for one in script.tools):
        with suppress(RequestError):
            if spans := _spans(script, text, render, marks_names=True):
                return spans
    return _spans(script, text, render, marks_names=False)


def _spans(
    script: Script, text: str, render: Callable[[Script], str], marks_names: bool
) -> dict[Hashable, Span]:
    keys: list[Hashable] = []

    def marked(key: Hashable, own: str) -> str:
        if not (core := own.strip()):
            return own
        keys.append(key)
        before, _, after = own.partition(core)
        return f"{before}{SENTINEL}b{len(keys)}Z{core}{SENTINEL}e{len(keys)}Z{after}"

    def message(key: Hashable, own: Message) -> Message:
        calls = own.calls
        if own.change and not own.text:
            calls = tuple(replace(call, name=marked(key, call.name)) for call in calls)
        media = (part | {"text": marked(key, part["text"])} if "text" in part else part for part in own.media)
        return replace(
            own, parts=tuple(marked(key, part) for part in own.parts), calls=calls, media=tuple(media)
        )

    def tool(own: Tool) -> Tool:
        if own.description:
            return replace(own, description=marked(("tool", own.name), own.description))
        return replace(own, name=marked(("tool", own.name), own.name)) if marks_names else own

    twin = replace(
        script,
        system=tuple(message(("system", at), one) for at, one in enumerate(script.system)),
        history=tuple(message(("history", at), one) for at, one in enumerate(script.history)),
        notes=tuple(replace(one, text=marked(("note", at), one.text)) for at, one in enumerate(script.notes)),
        tools=tuple(map(tool, script.tools)),
    )
    first, *rest = _MARK.split(render(twin).replace(BREAK, ""))
    if "".join([first, *rest[2::3]]) != text.replace(BREAK, ""):
        return {}
    spans: dict[Hashable, Span] = {}
    position, ended = len(first), set()
    for side, number, following in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        key = keys[int(number) - 1]
        if number not in ended:  # a template may write a name twice
            spans[key] = Span(spans[key].start if key in spans else position, position)
        ended |= {number} if side == "e" else set()
        position += len(following)
    return spans
