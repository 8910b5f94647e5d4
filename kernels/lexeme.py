"""Byte automata for the leaves of a grammar: strings, numbers, patterns and free text."""

import base64
import zlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self, TypeVar, cast

import numpy as np
from numpy.typing import NDArray
from outlines_core import Index, Vocabulary

from warmline.kernels.lazy import cached_property

DEAD = -1
MAX_STATES = 4096

S = TypeVar("S", bound=Hashable)


@dataclass(frozen=True, eq=False)
class Lexeme:
    """A DFA that starts in state 0. Every state can reach a final one, so a mask never runs dry."""

    edges: NDArray[np.int16]  # [state, byte] -> state or DEAD
    final: NDArray[np.bool_]

    @classmethod
    def explore(
        cls, start: S, successors: Callable[[S], Iterable[tuple[int, S]]], is_final: Callable[[S], bool]
    ) -> Self:
        """Number the states that `start` reaches, without the dead ends."""
        states, number, rows = [start], {start: 0}, []
        for state in states:
            row = np.full(256, DEAD, np.int16)
            for byte, target in successors(state):
                if target not in number:
                    if len(states) == MAX_STATES:
                        raise ValueError(f"it needs more than {MAX_STATES} states")
                    number[target] = len(states)
                    states.append(target)
                row[byte] = number[target]
            rows.append(row)
        edges, final = np.stack(rows), np.array([is_final(state) for state in states])

        live = np.append(final, False)  # the extra entry is what DEAD indexes
        for _ in states:
            before = live.sum()
            for index in range(len(states) - 1, -1, -1):
                live[index] = live[index] or live[edges[index]].any()
            if live.sum() == before:
                break
        if not live[0]:
            raise ValueError("nothing matches it")
        renumber = np.where(live, np.cumsum(live) - 1, DEAD).astype(np.int16)
        return cls(renumber[edges[live[:-1]]], final[live[:-1]])

    @cached_property
    def edges_with_end(self) -> NDArray[np.int16]:
        """With a column more, for the end of a token."""
        return np.column_stack([self.edges, np.full(len(self.edges), DEAD, np.int16)])

    def successors(self, state: int) -> list[tuple[int, int]]:
        return [(byte, target) for byte, target in enumerate(self.edges[state].tolist()) if target != DEAD]

    def dumps(self) -> str:
        table = np.column_stack([self.edges, self.final]).astype("<i2")
        return base64.b64encode(zlib.compress(table.tobytes())).decode()

    @classmethod
    def loads(cls, text: str) -> Self:
        table = np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i2").reshape(-1, 257)
        return cls(table[:, :256].copy(), table[:, 256].astype(bool))


def from_regex(pattern: str) -> Lexeme:
    """Compile with outlines-core over a vocabulary of single bytes, which takes a millisecond or so.

    Tokens come later and lazily (see `Suffixes`), since a token may span several lexemes.
    """
    # Without the anchor, `a|ab` would stop at its first alternative. outlines refuses an anchor that
    # can be met before any byte, so one byte goes first and is skipped.
    index = Index(f"#(?:{pattern})$", _byte_vocabulary())
    transitions, final = index.get_transitions(), index.get_final_states()
    return Lexeme.explore(
        transitions.get(index.get_initial_state(), {}).get(ord("#"), DEAD),
        lambda state: [edge for edge in sorted(transitions.get(state, {}).items()) if edge[0] < 256],
        final.__contains__,
    )


@cache
def _byte_vocabulary() -> Vocabulary:
    return Vocabulary(256, {bytes([byte]): [byte] for byte in range(256)})


def scan(until: str | None, avoid: Sequence[str], anchored: bool = False) -> Lexeme:
    """Any bytes that hold nothing in `avoid`, through the first `until` if one is given.

    If `anchored`, the words count only at the start, after any white space.
    """
    end = until.encode() if until else None
    banned = tuple(word.encode() for word in avoid)
    words = (*banned, end) if end else banned
    prefixes = {word[:size] for word in words for size in range(len(word) + 1)} | {b""}

    def successors(seen: bytes | None) -> Iterable[tuple[int, bytes | None]]:
        if end and seen == end:
            return
        for byte in range(256):
            if seen is None:
                yield byte, None
            elif not (text := seen + bytes([byte])).endswith(banned):
                if anchored:
                    yield byte, (text.lstrip() if text.lstrip() in prefixes else None)
                else:
                    yield byte, next(text[cut:] for cut in range(len(text) + 1) if text[cut:] in prefixes)

    return Lexeme.explore(cast("bytes | None", b""), successors, lambda seen: end is None or seen == end)
