"""The blocks that a hit needs, on the GPU or in a tier."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class CachedPrefix:
    """The beginning of a request that is cached."""

    tokens: int
    blocks: list[Any]  # in the order of their tokens
    cuts: tuple[int, ...] | None = None  # the only lengths of `blocks` that give a hit, if not all do
    in_tier: "CachedPrefix | None" = None  # the same, by the RAM tier's keys


def interleaved(groups: Sequence[Sequence[Any]]) -> list[Any]:
    """A hit needs every group of layers, so a lease must shrink in all of them together."""
    if len(groups) == 1:
        return list(groups[0])
    placed = (((at + 1) / len(group), block) for group in groups for at, block in enumerate(group))
    return [block for _, block in sorted(placed)]


def joined(hits: Iterable[CachedPrefix]) -> CachedPrefix:
    """Hits of one request, shortest first, each of which needs all of its blocks.

    attention   [a][b][c][d][e]     blocks: a b S c d e T
    recurrent         S        T    cuts:        3       7
    """
    tokens, blocks, cuts = 0, dict[Any, None](), []
    for hit in hits:
        tokens = hit.tokens
        blocks |= dict.fromkeys(hit.blocks)
        cuts.append(len(blocks))
    return CachedPrefix(tokens, list(blocks), tuple(cuts))
