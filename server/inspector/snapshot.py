"""The tokens that the model saw in one turn, and where the server had changed them."""

from array import array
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
from warmline.server.turn import Json, digest

Decode = Callable[[Sequence[int]], str]

_LINES = 256  # conversations under one head whose marks are at hand


class TokenSpan(NamedTuple):
    """Consecutive tokens of a prompt, which turns can share."""

    tokens: "array[int]"
    generated: str = ""  # as in `Piece`
    size: int = 0  # characters that the renderer wrote for them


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

    changes: list[tuple[tuple[str, int | str], Change]]
    marks: list[Mark]
    text: bytes


_FOUND: WeakKeyDictionary[Head, LRUCache[str, _Found]] = WeakKeyDictionary()  # a head is one tenant's


def snapshot_of(plan: Plan, briefing: str, difference: Difference | None) -> PromptSnapshot:
    texts = [one.text.replace(BREAK, "") for one in plan.prompt.pieces]
    spans = [
        TokenSpan(one.tokens, one.generated, len(text))
        for one, text in zip(plan.prompt.pieces, texts, strict=True)
    ]
    changes = list(_changes(plan))
    return PromptSnapshot(
        spans, _marks(plan, changes, briefing, "".join(texts)) if changes else [], difference
    )


def _marks(
    plan: Plan, changes: list[tuple[tuple[str, int | str], Change]], briefing: str, text: str
) -> list[Mark]:
    """Finding them takes a second rendering, so a turn with no new change has those of the turn before."""

    def found(marks: list[Mark]) -> _Found:
        return _Found(changes, marks, digest(text[: max((mark.end for mark in marks), default=0)]))

    latest = _FOUND.setdefault(plan.view.shown, LRUCache(_LINES))
    known = latest.get(plan.request.turn.conversation.id)
    if not (known and known == found(known.marks)):
        marks = []
        for key, change in changes:
            if span := plan.prompt.spans.get(key):
                start = max(span.start, span.end - len(briefing)) if key[0] == "system" else span.start
                marks.append(Mark(start, span.end, change.kind, change.where))
        known = found(sorted(marks))
    latest[plan.request.turn.conversation.id] = known
    return known.marks


def _changes(plan: Plan) -> Iterator[tuple[tuple[str, int | str], Change]]:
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
