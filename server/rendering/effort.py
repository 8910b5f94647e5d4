"""Clients ask for any `reasoning_effort`, and some renderers refuse all but their own."""

from collections.abc import Sequence
from dataclasses import replace

from warmline.server.changes import Change, ChangeKind
from warmline.server.rendering.probe import EFFORTS
from warmline.server.turn import Turn


def with_known_effort(turn: Turn, known: Sequence[str]) -> Turn:
    """The nearest takes its place, and of two the greater. If the renderer takes none, it goes."""
    asked = turn.template_options.get("reasoning_effort")
    if asked in known or asked not in EFFORTS:
        return turn
    if not known:
        options, sampling = (
            {key: value for key, value in fields.items() if key != "reasoning_effort"}
            for fields in (turn.template_options, turn.sampling)
        )
        change = Change(ChangeKind.EFFORT_ADJUSTED, f"{asked} left out")
        return replace(turn, template_options=options, sampling=sampling, changes=(*turn.changes, change))
    effort = min(reversed(known), key=lambda one: abs(EFFORTS.index(one) - EFFORTS.index(asked)))
    switch = {"enable_thinking": effort != "none"} if "none" in (asked, effort) else {}
    return replace(
        turn,
        template_options={**turn.template_options, **switch, "reasoning_effort": effort},
        sampling={
            key: effort if key == "reasoning_effort" else value for key, value in turn.sampling.items()
        },
        changes=(*turn.changes, Change(ChangeKind.EFFORT_ADJUSTED, f"{asked} to {effort}")),
    )
