"""What the Triton kernel does, in NumPy: all sequences take each byte together."""

import numpy as np
import torch
from numpy.typing import NDArray

from warmline.kernels.table import FREE, MEMO, Batch, Tables


def step(logits: torch.Tensor, tables: Tables, batch: Batch) -> None:
    slots = batch.slots.numpy()
    rows = np.flatnonzero((slots >= 0) & (tables.starts.numpy()[slots] != FREE))
    numbers = tables.row_of.numpy()[_advance(tables, batch, rows)]
    for number in np.unique(numbers):  # unpacked once, for all sequences that share it
        cap = ceiling(tables.rows.numpy()[number], logits.shape[1]).to(logits.dtype)
        for row in rows[numbers == number].tolist():
            torch.minimum(logits[row], cap, out=logits[row])


def ceiling(row: NDArray[np.int32], vocabulary: int) -> torch.Tensor:
    """Infinity for allowed tokens and minus infinity for the others, by setting the sign bit."""
    allowed = np.unpackbits(row.view(np.uint8), count=vocabulary, bitorder="little").astype(np.uint32)
    return torch.from_numpy(((allowed << 31) ^ np.float32("-inf").view(np.uint32)).view(np.float32))


def _advance(tables: Tables, batch: Batch, rows: NDArray[np.intp]) -> NDArray[np.int32]:
    edges, text, bounds, memo = (t.numpy() for t in (tables.edges, tables.text, tables.bounds, tables.memo))
    slots, positions = batch.slots.numpy()[rows], batch.positions.numpy()[rows].astype(np.int64)
    firsts, prompts = positions - batch.offsets.numpy()[rows], batch.prompt_lengths.numpy()[slots]
    remembered = memo[slots, (firsts - 1) % MEMO]
    known = (firsts > prompts) & (remembered >> 32 == firsts - 1)
    states = np.where(known, remembered.astype(np.int32), tables.starts.numpy()[slots])
    at = np.where(known, firsts, prompts)
    while len(live := np.flatnonzero(at <= positions)):
        fed = batch.tokens.numpy()[rows[live] - positions[live] + np.maximum(at, firsts)[live]]
        earlier = batch.history.numpy()[slots[live], np.minimum(at, firsts)[live]]
        tokens = np.where(at[live] >= firsts[live], fed, earlier)
        at[live] += 1
        real = (tokens >= 0) & (tokens < len(bounds) - 1)
        live, byte, end = live[real], bounds[tokens[real]], bounds[tokens[real] + 1]
        while (going := byte < end).any():
            states[live[going]] = edges[states[live[going]], text[byte[going]]]
            byte += 1
    memo[slots, positions % MEMO] = positions << 32 | states
    return states
