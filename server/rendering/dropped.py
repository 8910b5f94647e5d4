"""Lists what a request's messages carry and the model's template leaves out."""

from collections.abc import Iterator

from warmline.server.changes import Change, ChangeKind
from warmline.server.rendering.probe import Traits
from warmline.server.turn import Message, Turn, last_question


def dropped(turn: Turn, traits: Traits, keeps_reasoning: bool) -> list[Change]:
    """Each field is listed once, at its latest place. `keeps_reasoning` says that the planner has."""
    asked = last_question(turn.messages)
    is_switched = keeps_reasoning or any(
        turn.template_options.get(key) == value for key, value in traits.reasoning_switch.items()
    )
    shown_from = {"not shown": len(turn.messages), "kept": 0}.get(
        traits.reasoning, 0 if is_switched else asked
    )
    called = {call.name for message in turn.messages for call in message.calls}
    places = {"tools": "tools"} if turn.tools and traits.tools == "not shown" else {}
    drops_more = any(not kind.endswith(" name") for kind in traits.drops)
    for at, message in enumerate(turn.messages):
        if not (drops_more or message.name or message.reasoning):
            continue
        lost = [field for kind, field in _carried(message, called) if kind in traits.drops]
        lost += ["reasoning"] if message.reasoning and at < shown_from else []
        places |= {field: f"{message.where}.{field}" for field in lost}
    return [Change(ChangeKind.DROPPED_BY_TEMPLATE, place) for place in places.values()]


def _carried(message: Message, called: set[str]) -> Iterator[tuple[str, str]]:
    """Each thing as `Traits.drops` names it, and its field. A result's name only repeats its call's."""
    if message.name and not (message.role == "tool" and message.name in called):
        yield f"{'system' if message.instructs else message.role} name", "name"
    if message.calls:
        yield "calls", "tool_calls"
        yield from [("later calls", "tool_calls")] * (len(message.calls) > 1)
        yield from [("text beside calls", "content")] * bool(message.text.strip())
    elif message.role == "tool" or message.instructs:
        yield "results" if message.role == "tool" else "instructions", "content"
