"""`python -m warmline.kernels.benchmark`: our step beside vLLM's way, on the GPU if there is one.

vLLM's way is to write each sequence's row into a bitmask on the host, copy that over and apply it.
Its grammar's own work is left out, and so is its wait for the last token, so the baseline is flattered.
"""

import argparse
import time
from collections.abc import Callable

import numpy as np
import torch
import triton
import triton.language as tl

from warmline.kernels import step_cpu, step_triton
from warmline.kernels.step_triton import BLOCK, mask_block
from warmline.kernels.table import Batch, Table, Tables

_STATES, _ROWS = 2048, 64


@triton.jit
def _apply_bitmask(
    logits: tl.tensor, bitmask: tl.tensor, words: tl.tensor, vocabulary: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0)
    mask_block(logits + row * vocabulary, bitmask + row * words, words, vocabulary, BLOCK)


def _microseconds(work: Callable[[], None], repeats: int) -> float:
    times = []
    for _ in range(repeats + 3):
        start = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e6 * float(np.median(times[3:]))


def compare(size: int, vocabulary: int, repeats: int) -> tuple[float, float]:
    """Microseconds for a step of `size` sequences: vLLM's way, then ours."""
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    draw, words = np.random.default_rng(0), -(-vocabulary // 32)
    # As in a real grammar, a row allows nearly all tokens or nearly none.
    share = np.where(np.arange(_ROWS) % 2, 0.99, 0.001)[:, None]
    rows = np.packbits(draw.random((_ROWS, words * 32)) < share, axis=1).view(np.int32)
    table = Table(
        draw.integers(_STATES, size=(_STATES, 256), dtype=np.int32),
        np.arange(_STATES, dtype=np.int32) % _ROWS,
        rows,
    )
    tables = Tables([draw.bytes(length) for length in draw.integers(1, 10, vocabulary)], size, device)
    for slot in range(size):
        tables.assign(slot, table)
    zeros, history = torch.zeros(size, dtype=torch.int32, device=device), torch.randint(vocabulary, (size, 1))
    batch = Batch(
        torch.arange(size, device=device), zeros, history[:, 0].to(device), zeros, history.to(device), zeros
    )
    logits = torch.zeros(size, vocabulary, device=device)

    def ours() -> None:
        (step_triton if on_gpu else step_cpu).step(logits, tables, batch)

    ours()
    chosen = table.row_of[tables.memo[:, 0].cpu().numpy()].tolist()  # both ways mask the same tokens
    host = torch.zeros(size, words, dtype=torch.int32, pin_memory=on_gpu)
    bitmask, copied = host.numpy(), torch.zeros_like(host, device=device)

    def theirs() -> None:
        for index, number in enumerate(chosen):
            bitmask[index] = rows[number]
        if on_gpu:
            copied.copy_(host, non_blocking=True)
            _apply_bitmask[size, triton.cdiv(vocabulary, BLOCK)](logits, copied, words, vocabulary, BLOCK)
        else:
            for index in range(size):
                torch.minimum(logits[index], step_cpu.ceiling(bitmask[index], vocabulary), out=logits[index])

    return _microseconds(theirs, repeats), _microseconds(ours, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocabulary", type=int, default=151_936)
    parser.add_argument("--repeats", type=int, default=100)
    args = parser.parse_args()
    if min(args.vocabulary, args.repeats) < 1:
        parser.error("--vocabulary and --repeats must be above 0")
    gpu = torch.cuda.is_available() and torch.cuda.get_device_name()
    print(
        f"GPU: {gpu}" if gpu else "CPU: there is no GPU, so this times the NumPy path, not the Triton kernel"
    )
    print("| batch | bitmask (us) | ours (us) | ratio |\n|--:|--:|--:|--:|")
    for size in (1, 4, 16, 64, 256):
        theirs, ours = compare(size, args.vocabulary, args.repeats)
        print(f"| {size} | {theirs:.0f} | {ours:.0f} | {theirs / ours:.2f}x |")


if __name__ == "__main__":
    main()
