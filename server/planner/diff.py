"""Compares two texts sentence by sentence. Nothing here depends on what the words are."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Literal, NamedTuple

from rapidfuzz.distance import Indel, Postfix, Prefix

from warmline.kernels.lazy import cached_property

BULLET = r"(?:[-*+•]|\d{1,3}[.)]|\[.\])[^\S\n]"
_UNIT = re.compile(
    rf"(?m)(?:^[^\S\n]*+(?:{BULLET})?)?"
    r"(?:^\[[^\]\n]{4,80}\](?= )|^<(\w[\w-]*+)>.{0,200}?</\1>"
    r"|\S(?:[^\n.!?。！？]++|[.!?](?! ))*+[.!?。！？]?)"
)
_WORD = re.compile(r"\d+|[\u2e80-\ud7ff]|[^\W\d\u2e80-\ud7ff]+")
# Past these, all between the first difference and the last is one hunk.
_MAX_PAIRS, _MAX_STRETCHES = 1 << 26, 512

Side = Literal["both", "old", "new"]


class Unit(NamedTuple):
    """A line, or a sentence of one. A stamp in brackets or tags that opens a line is one too."""

    text: str
    start: int
    breaks: int  # before it: 0 within a line, 1 at a new line, and 2 at a new paragraph
    side: Side = "both"  # of a diff

    @property
    def end(self) -> int:
        return self.start + len(self.text)


def units_of(text: str) -> list[Unit]:
    units, end = [], 0
    for match in _UNIT.finditer(text):
        breaks = min(text.count("\n", end, match.start()), 2) if end else 2
        units.append(Unit(match[0].rstrip(), match.start(), breaks))
        end = match.end()
    return units


def spelled(units: Sequence[Unit]) -> str:
    return "".join((" ", "\n", "\n\n")[unit.breaks] + unit.text for unit in units).strip()


class Diff:
    """Two texts as one list of units, each with its side. A hunk is a range of those that aren't in both."""

    def __init__(self, old: str, new: str) -> None:
        self.old, self.new = old, new
        self.olds, self.news = units_of(old), units_of(new)
        self.units: list[Unit] = []
        self.hunks: list[range] = []
        for is_same, olds, news in _aligned([one.text for one in self.olds], [one.text for one in self.news]):
            first = len(self.units)
            if is_same:
                self.units += self.news[news.start : news.stop]
                continue
            self.units += [self.olds[at]._replace(side="old") for at in olds]
            self.units += [self.news[at]._replace(side="new") for at in news]
            self.hunks.append(range(first, len(self.units)))

    def side(self, part: range, side: Side) -> list[Unit]:
        """The units of a part, as one of the texts has them."""
        return [unit for unit in self.units[part.start : part.stop] if unit.side in ("both", side)]

    def own(self, hunk: range, side: Side) -> list[Unit]:
        """Those of `side` that did not merely move."""
        return [unit for unit in self.side(hunk, side) if unit.text not in self._moved]

    @cached_property
    def is_alike(self) -> bool:
        """Whether most of the old words are still there."""
        old, new = _WORD.findall(self.old), _WORD.findall(self.new)
        return 2 * sum(
            len(kept) for is_same, kept, _ in _aligned(old, new, len(old) * 3 + 1) if is_same
        ) > len(old)

    @cached_property
    def _moved(self) -> set[str]:
        changed = [unit for hunk in self.hunks for unit in self.units[hunk.start : hunk.stop]]
        gone, come = ([unit.text for unit in changed if unit.side == side] for side in ("old", "new"))
        return set(gone).intersection(come)


def _aligned(
    old: Sequence[str], new: Sequence[str], most: int = _MAX_STRETCHES
) -> Iterator[tuple[bool, range, range]]:
    """Stretches that are the same and that differ, in turn, by a longest common subsequence."""
    numbers: dict[str, int] = {}
    first, second = ([numbers.setdefault(one, len(numbers)) for one in own] for own in (old, new))
    start = Prefix.similarity(first, second)
    end = Postfix.similarity(first[start:], second[start:])
    olds, news = (range(start, len(own) - end) for own in (first, second))
    steps = Indel.opcodes(first, second) if len(olds) * len(news) <= _MAX_PAIRS else None
    if steps is None or len(steps) > most:
        yield True, range(start), range(start)
        yield False, olds, news
        yield True, range(olds.stop, len(old)), range(news.stop, len(new))
        return
    for is_same, group in groupby(steps, lambda step: step.tag == "equal"):
        run = list(group)
        yield is_same, range(run[0].src_start, run[-1].src_end), range(run[0].dest_start, run[-1].dest_end)
