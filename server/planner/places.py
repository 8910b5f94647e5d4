"""Places in a prompt whose text keeps changing. They are known by hashes, so they hold none of it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix

from warmline.server.planner.blocks import Outline
from warmline.server.planner.diff import Diff, Unit
from warmline.server.turn import hashed

MAX_PLACES = 16  # for each agent

_EDGE = hashed("")  # stands for the text's beginning or end, since no unit is empty
_LEAD = re.compile(r".*?(?:[^\W\d]\W{0,2}[:：=>]|0)")
_MAX_LEAD = 100


@dataclass(frozen=True)
class Place:
    """How to find a block. It begins at the first unit that meets `lead` and `after`."""

    in_head: bool  # else in the last user message that has it
    lead: tuple[int, int] | None = None  # the length and the hash of how that unit begins
    after: int | None = None  # the unit before it
    # It ends by one of these, or else with that unit.
    through: int | None = None  # its own last unit
    items: int = 0  # as `Outline` counts them
    until: int | None = None  # the unit after it

    def find(self, units: Sequence[Unit]) -> range:
        """Empty if it isn't there."""
        hashes = [_EDGE, *(hashed(unit.text) for unit in units), _EDGE]
        start = None
        for at in range(len(units) + 1):
            if start is not None and hashes[at + 1] == self.until:
                return range(start, at)
            if at < len(units) and self.after in (None, hashes[at]) and self._leads(units[at]):
                start = at
                if self.until is None:
                    return range(start, self._end(units, hashes, start))
        return range(0)

    def _leads(self, unit: Unit) -> bool:
        return self.lead is None or hashed(masked(unit)[: self.lead[0]]) == self.lead[1]

    def _end(self, units: Sequence[Unit], hashes: list[int], start: int) -> int:
        if self.through is not None:
            return next((at for at in range(start + 1, len(units) + 1) if hashes[at] == self.through), start)
        return start + (Outline(units[start:]).items[: self.items][-1].stop if self.items else 1)


def places_of(diff: Diff, block: range, in_head: bool) -> set[Place]:
    """The block by its beginning and by its neighbours, if those find just that in both texts.

    Another conversation has other neighbours, and a block with no label has nothing else.
    """
    sides = [(diff.olds, diff.side(block, "old")), (diff.news, diff.side(block, "new"))]
    rest = [unit for at, unit in enumerate(diff.units) if at not in block and unit.side != "old"]

    def fits(place: Place) -> bool:
        found = ([units[at].text for at in place.find(units)] for units, _ in sides)
        return not place.find(rest) and all(
            texts == [unit.text for unit in own] for texts, (_, own) in zip(found, sides, strict=True)
        )

    around = [block.start - 1, block.stop]
    after, until = (hashed(diff.units[at].text) if 0 <= at < len(diff.units) else _EDGE for at in around)
    by_lead = next(filter(fits, by_beginning([own for _, own in sides if own], in_head, after)), None)
    # A user's words have other neighbours each time, and what comes between a field's may be anything.
    if by_lead and (not in_head or (by_lead.through is None and not by_lead.items)):
        return {by_lead}
    between = Place(in_head, after=after, until=until)
    return {*filter(None, [by_lead]), *([between] if {after, until} != {_EDGE} and fits(between) else [])}


def by_beginning(forms: Sequence[Sequence[Unit]], in_head: bool, after: int | None = None) -> Iterator[Place]:
    """The places that may find a block, of which these are forms. A short lead counts only with `after`."""
    lead = lead_of([masked(form[0]) for form in forms])
    is_telling = sum(map(str.isalpha, lead)) >= 3
    if not lead or (after is None and not is_telling):
        return
    place = Place(in_head, (len(lead), hashed(lead)), None if is_telling else after)
    last = forms[-1][-1].text
    closed = [replace(place, through=hashed(last))] if len(forms[-1]) > 1 else []
    items = replace(place, items=len(Outline(forms[-1]).items))
    yield from [*closed, place, items] if last.lstrip().startswith("</") else [place, items, *closed]


def lead_of(texts: list[str]) -> str:
    """What they begin with: up to the end of a name or the first number, or else their first three words."""
    common = commonprefix(texts)  # noqa: RUF071 (these are texts, not paths)
    if match := _LEAD.match(common):
        return match[0]
    words = common.split(" ")
    return " ".join(words[: min(len(words) - (common != max(texts, key=len)), 3)])


def masked(unit: Unit) -> str:
    """Its beginning, with every number as 0."""
    return re.sub(r"\d+", "0", unit.text[:_MAX_LEAD].lstrip())
