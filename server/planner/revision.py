"""What kind of change leads from one text to another."""

import re
from collections.abc import Iterable, Iterator

from warmline.kernels.lazy import cached_property
from warmline.server.planner.blocks import Outline, is_named
from warmline.server.planner.diff import Diff, spelled


class Revision(Diff):
    """A diff whose hunks add text, replace it, or withdraw it with nothing in its place."""

    @cached_property
    def outline(self) -> Outline:
        return Outline(self.units)

    @cached_property
    def replacing(self) -> list[range]:
        """The hunks that do more than add."""
        return [hunk for hunk in self.hunks if self.units[hunk.start].side == "old"]

    @cached_property
    def withdrawing(self) -> list[range]:
        """The hunks that no note can stand for. In a rewrite, that is all that replace."""
        if self.is_rewrite:
            return self.replacing
        return [hunk for hunk in self.replacing if self._loss(hunk) > 0 and not self._rolls(hunk)]

    @cached_property
    def is_rewrite(self) -> bool:
        """Most of the text is gone, and no label says that it was a changing part."""
        gone = [sum(len(unit.text) for unit in self.own(hunk, "old")) for hunk in self.replacing]
        if 2 * sum(gone) <= len(self.old.strip()) or self.is_alike:
            return False
        (block,) = self.blocks([self.replacing[gone.index(max(gone))]])
        return not self.keeps_its_name(block)

    def is_value(self, block: range) -> bool:
        """Whether what changes in it has a label, or is a number. Anything else may be a rule."""
        old, new = (re.findall(r"\d+", spelled(self.side(block, side))) for side in ("old", "new"))
        return self.keeps_its_name(block) or bool(old and new and old != new)

    @property
    def keeps_a_unit(self) -> bool:
        return sum(map(len, self.hunks)) < len(self.units)

    def keeps_its_name(self, block: range) -> bool:
        """Whether it opens with a label or a field's name, and with the same in both texts."""
        firsts = [units[0] for side in ("old", "new") if (units := self.side(block, side))]
        return (
            all(map(is_named, firsts))
            and len({unit.text.split(":")[0].split(">")[0] for unit in firsts}) == 1
        )

    def blocks(self, hunks: Iterable[range], with_neighbours: bool = False) -> list[range]:
        """The hunks' blocks, merged so that each has units of both texts, or an edge, on either side."""
        blocks = [self.outline.block(hunk, with_neighbours) for hunk in hunks]
        touched = (hunk for hunk in self.hunks if any(_touch(hunk, block) for block in blocks))
        return list(_merged([*blocks, *touched]))

    def _loss(self, hunk: range) -> int:
        return len(self.own(hunk, "old")) - len(self.own(hunk, "new"))

    def _rolls(self, hunk: range) -> bool:
        """Lines leave one end of a list, and as many come at the other."""
        item = self.outline.items[self.outline.index(hunk.stop - 1)]
        ends = [
            one
            for one in self.hunks
            if item.start < one.stop <= item.stop
            and (one.start <= item.start + item.has_label or one.stop == item.stop)
        ]
        return item.kind != "prose" and hunk in ends and sum(map(self._loss, ends)) <= 0


def _touch(first: range, second: range) -> bool:
    return first.start <= second.stop and second.start <= first.stop


def _merged(parts: list[range]) -> Iterator[range]:
    last = None
    for part in sorted(parts, key=lambda part: part.start):
        if last and not _touch(last, part):
            yield last
            last = None
        last = range(last.start, max(last.stop, part.stop)) if last else part
    if last:
        yield last
