"""The `volatile` pattern that would have spared a change its miss."""

import re
from collections.abc import Iterator

from warmline.server.planner.blocks import OPENING_TAG
from warmline.server.planner.diff import Unit, units_of
from warmline.server.planner.difference import culprit
from warmline.server.planner.floating import lift
from warmline.server.planner.miss import edited, sent_by
from warmline.server.planner.places import lead_of, masked
from warmline.server.planner.plan import Plan
from warmline.server.planner.revision import Revision
from warmline.server.reply import Miss
from warmline.server.turn import Message

_ANCHOR = 40  # characters of a neighbouring line


def suggested(plan: Plan, miss: Miss) -> str:
    """For the block that caused the miss. It is empty unless it lifts just that block from both texts."""
    assert plan.previous
    is_head = is_state = miss.cause == "system_changed"
    if miss.cause == "messages_changed" and (changed := edited(plan.previous, plan)):
        histories = sent_by(plan.previous, plan), plan.request.history
        is_state = all(history[changed[0]].may_change for history in histories)
    if not (is_state and (cause := culprit(plan, miss))):
        return ""
    revision, hunk = cause
    old, new = revision.old, revision.new
    (block,) = revision.blocks([hunk], with_neighbours=is_head)
    forms = [form for side in ("old", "new") if (form := revision.side(block, side))]
    is_rule = not revision.side(block, "new") and not revision.keeps_its_name(block)
    if revision.is_rewrite or is_rule or not (is_head or revision.keeps_a_unit):
        return ""
    wanted = [[unit.text for unit in revision.side(block, side)] for side in ("old", "new")]
    for pattern in _candidates(revision, block, forms):
        found = (
            lift((Message("system", (text,)),), (), (), [pattern]).floating[True].text for text in (old, new)
        )
        if [[unit.text for unit in units_of(text)] for text in found] == wanted:
            return pattern
    return ""


def _candidates(revision: Revision, block: range, forms: list[list[Unit]]) -> Iterator[str]:
    """The plainest first."""
    lead = _escaped(lead_of([masked(form[0]) for form in forms])).replace("0", r"\d+")
    if tag := OPENING_TAG.fullmatch(forms[-1][0].text):
        yield f"(?s)<{tag[1]}[ >].*?</{tag[1]}>"
    if lead:
        yield lead
        yield rf"{lead}.*(\n.+)*"
    above, below = revision.units[: block.start][-1:], revision.units[block.stop :][:1]
    start = _escaped(above[0].text[-_ANCHOR:]) if above else r"\A"
    end = _escaped(below[0].text[:_ANCHOR]) if below else r"\z"
    if lead:
        yield f"(?s)(?P<volatile>{lead}.*?){end}"
    yield f"(?s){start}(?P<volatile>.*?){end}"


def _escaped(text: str) -> str:
    return re.sub(r"[\\.^$*+?{}\[\]|()]", r"\\\g<0>", text)
