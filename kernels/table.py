"""Finite grammars as tensors, and each sequence's place in them. Needs only torch and NumPy."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

FREE = -1  # in place of a start state: the sequence has no mask
MEMO = 128  # positions remembered for each sequence; more than twice the draft tokens of a step
MAX_BYTES = 256 << 20


@dataclass(frozen=True, eq=False)
class Table:
    """A DFA over bytes that starts in state 0. Edges by token would take 400 KB for each state."""

    edges: NDArray[np.int32]  # [state, byte] -> state
    row_of: NDArray[np.int32]  # [state] -> row
    rows: NDArray[np.int32]  # [row, word]; bit i of word w allows token 32 * w + i

    def pack(self) -> bytes:
        """Small enough to travel with every request."""
        file = io.BytesIO()
        np.savez_compressed(file, **vars(self))
        return file.getvalue()

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        return cls(**np.load(io.BytesIO(packed)))


@dataclass(frozen=True)
class Batch:
    """One step. A sequence has a logits row for its last token, then one for each draft token."""

    slots: torch.Tensor  # [row] -> the sequence's slot
    offsets: torch.Tensor  # [row] -> its number among the rows of its sequence
    tokens: torch.Tensor  # [row] -> the token that was fed to the model
    positions: torch.Tensor  # [row] -> that token's position
    history: torch.Tensor  # [slot, position] -> token, without this step's drafts
    prompt_lengths: torch.Tensor  # [slot]


class Tables:
    """All tables in use, end to end on one device, with equal rows shared.

    A state is a function of the tokens so far, and `memo` only saves walking them again. So nothing
    has to be undone after a rejected draft, or restored after a preemption.
    """

    def __init__(self, tokens: Sequence[bytes], slots: int, device: torch.device) -> None:
        self._device = device
        self.text = self._put(np.frombuffer(b"".join(tokens) + b"\0", np.uint8).copy())
        self.bounds = self._put(np.cumsum([0, *map(len, tokens)], dtype=np.int32))  # of each token in `text`
        self.starts = self._put(np.full(slots, FREE, np.int32))
        # At [slot, position % MEMO]: position << 32 | the state after the token there.
        self.memo = self._put(np.full((slots, MEMO), -1, np.int64))
        self._words = -(-len(tokens) // 32)
        self._assigned: dict[int, Table] = {}
        self._empty()

    @property
    def nbytes(self) -> int:
        return int(self.edges.nbytes + self.rows.nbytes)

    def assign(self, slot: int, table: Table | None) -> None:
        """Gives a slot to a new sequence."""
        self._assigned.pop(slot, None)
        if table is not None:
            if table not in self._offsets and self.nbytes > MAX_BYTES:
                self._empty()
                for other, kept in self._assigned.items():
                    self._point(other, kept)
            self._assigned[slot] = table
        self._point(slot, table)

    def _point(self, slot: int, table: Table | None) -> None:
        if table is not None and table not in self._offsets:
            self._append(table)
        self.starts[slot].fill_(FREE if table is None else self._offsets[table])
        self.memo[slot].fill_(-1)

    def _empty(self) -> None:
        self._offsets: dict[Table, int] = {}
        self._row_numbers: dict[bytes, int] = {}
        self.edges = self._put(np.zeros((0, 256), np.int32))
        self.row_of = self._put(np.zeros(0, np.int32))
        self.rows = self._put(np.zeros((0, self._words), np.int32))

    def _append(self, table: Table) -> None:
        known, offset = self._row_numbers, len(self.edges)
        numbers = np.array([known.setdefault(row.tobytes(), len(known)) for row in table.rows], np.int32)
        unique, firsts = np.unique(numbers, return_index=True)
        self.rows = torch.cat([self.rows, self._put(table.rows[firsts[unique >= len(self.rows)]])])
        self.edges = torch.cat([self.edges, self._put(table.edges + offset)])
        self.row_of = torch.cat([self.row_of, self._put(numbers[table.row_of])])
        self._offsets[table] = offset

    def _put(self, array: NDArray[np.generic]) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)
