"""The tokens that the model saw in one turn, and where the server had changed them."""

import json
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from warmline.server.changes import ChangeKind
from warmline.server.context.definitions import NAMES
from warmline.server.planner.miss import Difference
from warmline.server.planner.planner import Plan
from warmline.server.turn import Json, Message

Decode = Callable[[Sequence[int]], str]

_ANCHOR = 32  # characters


class TokenSpan(NamedTuple):
    """Consecutive tokens of a prompt, which turns can share."""

    tokens: "array[int]"
    generated: str = ""  # as in `Piece`


class Landmark(NamedTuple):
    """A text to look for. One with no `kind` is the end of a message, and only keeps the search in step."""

    text: str
    kind: str = ""
    where: str = ""
    in_order: bool = True  # not so in the head, whose parts each template arranges in its own way


@dataclass(frozen=True)
class PromptSnapshot:
    """A prompt as the model saw it."""

    spans: list[TokenSpan]
    landmarks: list[Landmark]
    difference: Difference | None = None


def snapshot_of(plan: Plan, briefing: str, difference: Difference | None) -> PromptSnapshot:
    """Nothing is searched for until someone looks, and a plain turn has no landmarks."""
    history, landmarks = plan.lineage.history, list(_in_head(plan, briefing))
    if plan.view.notes or any(message.change for message in history):
        notes = defaultdict(list)
        for note in plan.view.notes:
            notes[note.position].append(Landmark(note.text, note.change.kind, note.change.where))
        for position, message in enumerate(history):
            landmarks += [*notes[position], *_in_message(message)]
        landmarks += notes[len(history)]
    spans = [TokenSpan(piece.tokens, piece.generated) for piece in plan.prompt.pieces]
    return PromptSnapshot(spans, landmarks, difference)


def _in_head(plan: Plan, briefing: str) -> Iterator[Landmark]:
    kinds = {change.kind for change in plan.lineage.turn.changes}
    sent = {tool.name for tool in plan.lineage.head.tools}
    for tool in plan.view.shown.tools:
        is_ours = tool.name in NAMES and ChangeKind.SERVER_TOOLS_ADDED in kinds
        if is_ours or tool.name not in sent:
            kind = ChangeKind.SERVER_TOOLS_ADDED if tool.name in sent else ChangeKind.TOOL_KEPT_AND_MASKED
            yield Landmark(tool.description or tool.name, kind, tool.name, in_order=False)
    if ChangeKind.WORKSPACE_IN_HEAD in kinds:  # as part of the instructions, not as a note
        workspace = plan.lineage.turn.briefing.workspace
        yield Landmark(briefing, ChangeKind.WORKSPACE_IN_HEAD, workspace, in_order=False)


def _in_message(message: Message) -> list[Landmark]:
    text = message.text if message.change else message.text.strip()[-_ANCHOR:]
    texts = [text, *(call.name for call in message.calls)]
    return [Landmark(text, message.change, message.where if message.change else "") for text in texts if text]


def segments(spans: Sequence[TokenSpan], landmarks: Sequence[Landmark], decode: Decode) -> list[Json]:
    """The window's text, cut where a change begins or ends."""
    text = decode([token for span in spans for token in span.tokens])
    replies = [
        Landmark(decode(span.tokens), ChangeKind.GENERATED_TOKENS_KEPT, span.generated)
        for span in spans
        if span.generated
    ]
    cut: list[Json] = []
    position = 0
    for start, end, landmark in sorted([*_found(text, landmarks), *_found(text, replies)]):
        if start >= position:
            change = {"kind": landmark.kind, "where": landmark.where}
            cut.append({"text": text[position:start], "change": None})
            cut.append({"text": text[start:end], "change": change})
            position = end
    return [segment for segment in [*cut, {"text": text[position:], "change": None}] if segment["text"]]


def _found(text: str, landmarks: Sequence[Landmark]) -> Iterator[tuple[int, int, Landmark]]:
    position = 0
    for landmark in landmarks:
        plain = landmark.text.strip()
        for spelling in (plain, json.dumps(plain, ensure_ascii=False)[1:-1]):  # a template may quote it
            if plain and (start := text.find(spelling, position if landmark.in_order else 0)) >= 0:
                position = start + len(spelling) if landmark.in_order else position
                if landmark.kind:
                    yield start, start + len(spelling), landmark
                break
