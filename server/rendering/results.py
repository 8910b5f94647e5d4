"""Makes tool results readable in any template: most print neither a result's id nor that it failed."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from warmline.server.changes import Change, ChangeKind
from warmline.server.turn import Call, Message, Turn

_FAILED = "[The call failed.]"
_QUOTED = 200  # characters of a call's arguments


def paired(turn: Turn) -> Turn:
    """Results are put in their calls' order. One that still isn't in its call's place names that call."""
    if _is_in_order(turn.messages):
        return turn
    messages, changes = list(turn.messages), dict[ChangeKind, str]()
    replies = [at for at, message in enumerate(messages) if message.role == "assistant"]
    made: dict[str, Call] = {}
    for start, stop in pairwise([-1, *replies, len(messages)]):
        calls = messages[start].calls if start >= 0 else ()
        made |= {call.id: call for call in calls if call.id}
        slots = [at for at in range(start + 1, stop) if messages[at].role == "tool"]
        order = {call.id: number for number, call in enumerate(calls)}
        movable = (
            [at for at in slots if messages[at].call_id in order] if len(order) == len(calls) > 1 else []
        )
        ordered = sorted((messages[at] for at in movable), key=lambda result: order[result.call_id])
        for at, result in zip(movable, ordered, strict=True):
            if result is not messages[at]:
                changes[ChangeKind.RESULTS_REORDERED], messages[at] = messages[start].where, result
        for number, at in enumerate(slots):
            result = messages[at]
            is_in_place = number < len(calls) and calls[number].id == result.call_id
            labels = [_naming(made[result.call_id])] if result.call_id in made and not is_in_place else []
            if labels := labels + [_FAILED] * result.failed:
                changes[ChangeKind.RESULT_LABELLED], messages[at] = result.where, _labelled(result, labels)
    listed = [Change(kind, where) for kind, where in changes.items()]
    return replace(turn, messages=tuple(messages), changes=(*turn.changes, *listed)) if listed else turn


def _is_in_order(messages: Sequence[Message]) -> bool:
    """As nearly every history is."""
    calls, answered = tuple[Call, ...](), 0
    for message in messages:
        if message.role == "assistant":
            calls, answered = message.calls, 0
        elif message.role == "tool":
            if message.failed or answered >= len(calls) or calls[answered].id != message.call_id:
                return False
            answered += 1
    return True


def _naming(call: Call) -> str:
    return f"[Result of {call.name} {json.dumps(call.arguments, ensure_ascii=False)[:_QUOTED]}]"


def _labelled(result: Message, labels: list[str]) -> Message:
    text = " ".join(labels)
    media = ({"type": "text", "text": text}, *result.media) if result.media else ()
    return replace(result, parts=(text, *result.parts), media=media)
