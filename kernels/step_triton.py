"""Advances each sequence and masks its logits in one launch, with nothing copied to the host."""

import torch
import triton
import triton.language as tl

from warmline.kernels.table import MEMO, Batch, Tables

BLOCK = 8192


def step(logits: torch.Tensor, tables: Tables, batch: Batch) -> None:
    rows, vocabulary = logits.shape
    dfa = tables.edges, tables.row_of, tables.rows, tables.text, tables.bounds, tables.starts, tables.memo
    fed = batch.slots, batch.offsets, batch.tokens, batch.positions, batch.history, batch.prompt_lengths
    strides = logits.stride(0), batch.history.stride(0)
    sizes = tables.rows.shape[1], vocabulary, len(tables.bounds) - 1
    grid = rows, triton.cdiv(vocabulary, BLOCK)
    step_kernel[grid](logits, *dfa, *fed, *strides, *sizes, MEMO=MEMO, BLOCK=BLOCK)


@triton.jit
def step_kernel(
    logits: tl.tensor,
    edges: tl.tensor,
    row_of: tl.tensor,
    rows: tl.tensor,
    text: tl.tensor,
    bounds: tl.tensor,
    starts: tl.tensor,
    memo: tl.tensor,
    slots: tl.tensor,
    offsets: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    history: tl.tensor,
    prompt_lengths: tl.tensor,
    logits_stride: tl.tensor,
    history_stride: tl.tensor,
    words: tl.tensor,
    vocabulary: tl.tensor,
    known_tokens: tl.tensor,
    MEMO: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Every block of a row finds the state for itself, which is cheaper than a second launch.

    ... prompt | ... remembered | first ... position
                                  this step's rows: only they are written to `memo`, so no block
                                  reads what another writes
    """
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row).to(tl.int64)
    state = tl.load(starts + slot, mask=slot >= 0, other=-1)
    if state >= 0:
        position = tl.load(positions + row).to(tl.int64)
        first = position - tl.load(offsets + row)
        at = tl.load(prompt_lengths + slot).to(tl.int64)
        remembered = tl.load(memo + slot * MEMO + (first + MEMO - 1) % MEMO)
        if (first > at) & (remembered >> 32 == first - 1):
            state = remembered.to(tl.int32)
            at = first
        while at <= position:
            fed = tl.load(tokens + row - (position - at), mask=at >= first, other=0).to(tl.int32)
            token = fed + tl.load(history + slot * history_stride + at, mask=at < first, other=0).to(tl.int32)
            real = (token >= 0) & (token < known_tokens)  # vLLM pads drafts with -1
            byte = tl.load(bounds + token, mask=real, other=0)
            end = tl.load(bounds + token + 1, mask=real, other=0)
            while byte < end:
                state = tl.load(edges + state * 256 + tl.load(text + byte).to(tl.int32))
                byte += 1
            at += 1
        if tl.program_id(1) == 0:
            tl.store(memo + slot * MEMO + position % MEMO, (position << 32) | state.to(tl.int64))
        mask_block(
            logits + row * logits_stride, rows + tl.load(row_of + state) * words, words, vocabulary, BLOCK
        )


@triton.jit
def mask_block(
    logits: tl.tensor, row: tl.tensor, words: tl.tensor, vocabulary: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Writes only the refused tokens, and never reads a logit."""
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    word = tl.program_id(1) * (BLOCK // 32) + tl.arange(0, BLOCK // 32)
    bits = tl.load(row + word, mask=word < words, other=0)[:, None] >> tl.arange(0, 32)[None, :]
    tl.store(logits + token, float("-inf"), mask=(tl.reshape(bits, BLOCK) & 1 == 0) & (token < vocabulary))
