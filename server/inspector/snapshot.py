"""The tokens that the model saw in one turn, and where the server had changed them."""

import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, cast
from weakref import WeakKeyDictionary

from cachetools import LRUCache

from warmline.server.changes import Change, ChangeKind
from warmline.server.context.definitions import NAMES
from warmline.server.planner.difference import Difference
from warmline.server.planner.plan import Plan
from warmline.server.planner.view import Head
from warmline.server.rendering.codec import BREAK
from warmline.server.rendering.encoding import TokenSpan
from warmline.server.rendering.prompt import SpanKey
from warmline.server.turn import Json, digest

Decode = Callable[[Sequence[int]], str]

_LINES = 256  # conversations under one head whose marks are at hand


class Mark(NamedTuple):
    """A change, and its place among the characters that the renderer wrote."""

    start: int
    end: int
    kind: str
    where: str


@dataclass(frozen=True)
class PromptSnapshot:
    """A prompt as the model saw it."""

    spans: list[TokenSpan]
    marks: list[Mark]
    difference: Difference | None = None


class _Found(NamedTuple):
    """The marks of one turn's changes, and a hash of its text through the last of them."""

    marks: dict[tuple[SpanKey, Change], Mark | None]
    end: int
    text: bytes


_FOUND: WeakKeyDictionary[Head, LRUCache[str, _Found]] = WeakKeyDictionary()  # a head is one tenant's
_LOCK = threading.Lock()


def snapshot_of(plan: Plan, briefing: str, difference: Difference | None) -> PromptSnapshot:
    changes = list(_changes(plan))
    marks = _marks(plan, changes, briefing) if changes else []
    return PromptSnapshot([piece.span for piece in plan.prompt.pieces], marks, difference)


def _marks(plan: Plan, changes: list[tuple[SpanKey, Change]], briefing: str) -> list[Mark]:
    """Finding one may take a whole rendering, so those of the turn before stay while its text does."""
    text, name = (
        "".join([one.text for one in plan.prompt.pieces]).replace(BREAK, ""),
        plan.request.turn.conversation.id,
    )

    def found(key: SpanKey, change: Change) -> Mark | None:
        if (span := plan.prompt.span(key)) is None:
            return None
        start = max(span.start, span.end - len(briefing)) if key[0] == "system" else span.start
        return Mark(start, span.end, change.kind, change.where)

    with _LOCK:
        latest = _FOUND.setdefault(plan.view.shown, LRUCache(_LINES))
        before = latest.get(name)
    known = before.marks if before and before.text == digest(text[: before.end]) else {}
    marks = {one: known[one] if one in known else found(*one) for one in changes}
    end = max((mark.end for mark in marks.values() if mark), default=0)
    with _LOCK:
        latest[name] = _Found(marks, end, digest(text[:end]))
    return sorted(filter(None, marks.values()))


def _changes(plan: Plan) -> Iterator[tuple[SpanKey, Change]]:
    """Each, with the key of its span."""
    request = plan.request
    kinds, sent = {change.kind for change in request.turn.changes}, {tool.name for tool in request.head.tools}
    for tool in plan.view.shown.tools:
        if tool.name not in sent:
            yield ("tool", tool.name), Change(ChangeKind.TOOL_KEPT_AND_MASKED, tool.name)
        elif tool.name in NAMES and ChangeKind.SERVER_TOOLS_ADDED in kinds:
            yield ("tool", tool.name), Change(ChangeKind.SERVER_TOOLS_ADDED, tool.name)
    if ChangeKind.WORKSPACE_IN_HEAD in kinds:  # at the end of the instructions, not as a note
        change = Change(ChangeKind.WORKSPACE_IN_HEAD, request.turn.briefing.workspace)
        yield ("system", len(plan.view.shown.system) - 1), change
    for index, note in enumerate(plan.view.notes):
        yield ("note", index), note.change
    for index, message in enumerate(request.history):
        if message.change:
            yield ("history", index), Change(cast(ChangeKind, message.change), message.where)


def segments(spans: Sequence[TokenSpan], marks: Sequence[Mark], decode: Decode) -> list[Json]:
    """The window's text, cut where a change begins or ends."""
    texts = [decode(span.tokens) for span in spans]
    text, ends = "".join(texts), list(accumulate(map(len, texts)))
    written = list(accumulate(span.size for span in spans))

    def placed(mark: Mark) -> Mark:
        """An image or a generated reply reads otherwise than it was written, so count from a span's end."""
        places = ((bisect_left(written, place), place) for place in (mark.start, mark.end))
        start, end = (ends[at] - min(written[at] - place, len(texts[at])) for at, place in places)
        return mark._replace(start=start, end=end)

    kept = [
        Mark(end - len(own), end, ChangeKind.GENERATED_TOKENS_KEPT, span.generated)
        for span, own, end in zip(spans, texts, ends, strict=True)
        if span.generated
    ]
    cut: list[Json] = []
    position = 0
    for start, end, kind, where in sorted([*map(placed, marks), *kept]):
        if kind and start >= position:
            cut.append({"text": text[position:start], "change": None})
            cut.append({"text": text[start:end], "change": {"kind": kind, "where": where}})
            position = end
    return [segment for segment in [*cut, {"text": text[position:], "change": None}] if segment["text"]]
