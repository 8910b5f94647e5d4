"""Which lines belong together, by their punctuation alone.

A to-do that was ticked today is one line, and tomorrow it is another. So a change is widened to its block:
its element, its list, or its label with the lines under it.
"""

import re
from bisect import bisect_right
from collections.abc import Sequence
from typing import Literal, NamedTuple

from warmline.server.planner.diff import BULLET, Unit

# The characters by which a change may grow.
_MAX_LIST, _MAX_ELEMENT, _MAX_LINES = 4000, 1500, 600
_MAX_DEPTH = 200  # units above a change, in which its element's opening tag is looked for

OPENING_TAG = re.compile(r"\s*<([^\W\d][\w:-]*+)(?:\s[^<>]*+)?>")
_BULLET = re.compile(rf"\s*{BULLET}")
_FIELD = re.compile(r"[^:：=>]{0,60}?[^\W\d]\W{0,2}[:：=>]")

Kind = Literal["label", "bullet", "field", "prose", "plain"]


def kind_of(line: str) -> Kind:
    if _BULLET.match(line):
        return "bullet"
    if line.rstrip("*").endswith((":", "：")) or line.startswith("#") or OPENING_TAG.fullmatch(line):
        return "label"
    if line.endswith((".", "!", "?", "。", "！", "？")):
        return "prose"
    return "field" if _FIELD.match(line) else "plain"


def is_named(unit: Unit) -> bool:
    """Whether it says what it is, as `Branch: main`, `<context>` or `Memories:` do."""
    return kind_of(unit.text) == "label" or bool(_FIELD.match(unit.text))


class Item(NamedTuple):
    """A label with the like lines under it, a list, or any other line."""

    start: int
    stop: int
    kind: Kind  # of its last line
    has_label: bool


class Outline:
    """A text's units as items."""

    def __init__(self, units: Sequence[Unit]) -> None:
        self._units, self.items = units, list[Item]()
        starts = [at for at, unit in enumerate(units) if unit.breaks or not at]
        for start, stop in zip(starts, [*starts[1:], len(units)], strict=False):
            kind = kind_of(" ".join(unit.text for unit in units[start:stop]))
            if self.items and self._goes_on(last := self.items[-1], units[start], kind):
                self.items[-1] = last._replace(stop=stop, kind="bullet" if last.kind == "bullet" else kind)
            else:
                self.items.append(Item(start, stop, kind, kind == "label"))

    @staticmethod
    def _goes_on(item: Item, first: Unit, kind: Kind) -> bool:
        if item.kind == "label":
            return kind != "label"
        if first.breaks > 1:
            return False
        if item.kind == "bullet":
            return kind == "bullet" or first.text[0].isspace()
        return item.has_label and (kind == item.kind or {kind, item.kind} == {"field", "plain"})

    def index(self, unit: int) -> int:
        """Of the item that holds a unit."""
        return bisect_right(self.items, unit, key=lambda item: item.start) - 1

    def block(self, changed: range, with_neighbours: bool) -> range:
        """`with_neighbours` takes in the fields and labelled lines beside it, which are likely state too."""
        if element := self._element(changed):
            return element
        first, last = self.index(changed.start), self.index(changed.stop - 1)
        own = self.items[first : last + 1]
        is_list = any(item.kind == "bullet" for item in own)
        block = range(own[0].start, own[-1].stop)
        is_sentence = not is_list and not own[0].has_label and block != changed
        if is_sentence or not self._is_near(block, changed, _MAX_LIST if is_list else _MAX_LINES):
            return changed
        if not with_neighbours or own[-1].kind == "prose":
            return block
        wide = block
        for item in reversed(self.items[max(first - _MAX_DEPTH, 0) : first]):
            more = range(item.start, wide.stop)
            if item.kind == "bullet" or not self._may_join(item, wide.start, more, block):
                break
            wide = more
        for item in self.items[last + 1 : last + _MAX_DEPTH]:
            if not self._may_join(item, item.start, more := range(wide.start, item.stop), block):
                break
            wide = more
        return wide

    def _may_join(self, item: Item, edge: int, wide: range, block: range) -> bool:
        is_state = item.kind == "field" or (item.has_label and item.kind in ("plain", "bullet"))
        return is_state and self._units[edge].breaks < 2 and self._is_near(wide, block, _MAX_LINES)

    def _element(self, changed: range) -> range | None:
        """The innermost one whose tags have lines of their own."""
        units, closed = self._units, set[str]()
        for start in range(changed.start - 1, max(changed.start - _MAX_DEPTH, 0) - 1, -1):
            closed.add(units[start].text.strip())
            if (tag := OPENING_TAG.fullmatch(units[start].text)) and f"</{tag[1]}>" not in closed:
                ends = range(changed.start, min(changed.stop + _MAX_DEPTH, len(units)))
                end = next((at for at in ends if units[at].text.strip() == f"</{tag[1]}>"), -1)
                if end >= changed.stop - 1:
                    element = range(start, end + 1)
                    return element if self._is_near(element, changed, _MAX_ELEMENT) else None
        return None

    def _is_near(self, wide: range, changed: range, most: int) -> bool:
        """A large change may also grow in proportion."""
        outer, inner = (sum(len(self._units[at].text) for at in part) for part in (wide, changed))
        return outer - inner <= max(most, 3 * inner)
