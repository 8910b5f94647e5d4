"""Learns which parts of a tenant's heads vary, and moves them behind the parts that don't."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, compress, pairwise

from warmline.server.planner.probe import Traits
from warmline.server.turn import Message, Tool

MIN_GAIN_TOKENS = 1024
MAX_FAMILIES = 32  # for each tenant
_MAX_BLOCK = 1500
_SEPARATORS = (r"(?<=\n\n)(?!\n)", r"(?<=\n)(?!\n)", r"(?<=[.!?] )|(?<=[。！？])")


@dataclass(frozen=True)
class Layout:
    """A head as it is put in the prompt."""

    system: tuple[Message, ...]
    tools: tuple[Tool, ...]
    moved: str = ""  # what the first system message lost
    spans: tuple[range, ...] = ()  # where that stood in it

    @classmethod
    def without(
        cls, system: tuple[Message, ...], tools: tuple[Tool, ...], spans: Sequence[range]
    ) -> "Layout":
        if not spans:
            return cls(system, tools)
        cuts = [0, *(end for span in spans for end in (span.start, span.stop)), None]
        texts = [system[0].text[start:stop] for start, stop in pairwise(cuts)]
        first = replace(system[0], parts=("".join(texts[::2]).rstrip(),))
        return cls((first, *system[1:]), tools, "".join(texts[1::2]).strip(), tuple(spans))


@dataclass(eq=False)
class _Family:
    """Heads with the same tools and mostly the same text."""

    tools: tuple[Tool, ...]  # in the order first seen
    stable: frozenset[str]


class Layouts:
    """What has been learned of each tenant's heads."""

    def __init__(self, traits: Traits, count_tokens: Callable[[str], int]) -> None:
        self._traits, self._count_tokens = traits, count_tokens
        self._families: defaultdict[str, list[_Family]] = defaultdict(list)

    def arrange(
        self, tenant: str, system: tuple[Message, ...], tools: tuple[Tool, ...], learn: bool
    ) -> Layout:
        """Only the request's own text is rearranged; earlier heads just say which of it is stable."""
        text = system[0].text if system else ""
        blocks = list(_blocks(text, min(_MAX_BLOCK, len(text) // 4)))
        own = frozenset(block.strip() for block in blocks)
        families = self._families[tenant]
        toolset = {tool.meaning for tool in tools}
        relatives = [family for family in families if {tool.meaning for tool in family.tools} == toolset]
        family = max(relatives, key=lambda family: sum(map(len, family.stable & own)), default=None)
        if family is None or 2 * sum(map(len, family.stable & own)) < sum(map(len, own)):
            family = _Family(tools, own)
        stable = family.stable & own
        if learn:
            family.stable = stable
            families[:] = [family, *(other for other in families if other is not family)][:MAX_FAMILIES]

        layout = Layout(system, tools)
        definitions = json.dumps([tool.definition() for tool in tools], ensure_ascii=False)
        if repr(family.tools) != repr(tools) and self._worth(definitions):
            layout = Layout(system, family.tools)
        varies = [block.strip() not in stable for block in blocks]
        if any(varies):
            kept = [block for block, moves in zip(blocks, varies, strict=True) if not moves]
            gained = "".join(kept[varies.index(True) :])
            if self._worth(gained + (definitions if self._traits.tools == "after the system text" else "")):
                spans = (range(*ends) for ends in pairwise(accumulate(map(len, blocks), initial=0)))
                layout = Layout.without(system, layout.tools, [*compress(spans, varies)])
        return layout

    def _worth(self, text: str) -> bool:
        return self._count_tokens(text[: 16 * MIN_GAIN_TOKENS]) >= MIN_GAIN_TOKENS


def _blocks(text: str, limit: int, level: int = 0) -> Iterator[str]:
    """Paragraphs, so that a line moves with its context; lines or sentences where those are large."""
    for block in filter(None, re.split(_SEPARATORS[level], text)):
        if len(block) > (limit if level == 0 else _MAX_BLOCK) and level + 1 < len(_SEPARATORS):
            yield from _blocks(block, limit, level + 1)
        else:
            yield block
