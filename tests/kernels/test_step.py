"""The Triton kernel and the NumPy path against a plain reference. Needs only torch, Triton and NumPy."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

from warmline.kernels import step_cpu, step_triton
from warmline.kernels import table as table_module
from warmline.kernels.table import MEMO, Batch, Table, Tables

VOCABULARY = step_triton.BLOCK + 77  # two blocks, and a last word that is not whole
PATHS = {
    "numpy": (step_cpu.step, "cpu"),
    "triton": (step_triton.step, "cuda" if torch.cuda.is_available() else "cpu"),
}
TOKENS = [random.Random(token).randbytes(token % 5) for token in range(VOCABULARY)]


def random_table(seed):
    draw = np.random.default_rng(seed)
    rows = draw.integers(-(2**31), 2**31, (5, -(-VOCABULARY // 32)), dtype=np.int32)
    rows[2] = 12345  # in every table
    return Table(
        draw.integers(9, size=(9, 256), dtype=np.int32), draw.integers(5, size=9, dtype=np.int32), rows
    )


def allowed(table, output):
    if table is None:
        return np.ones(VOCABULARY, bool)
    state = 0
    for byte in b"".join(TOKENS[token] for token in output if token >= 0):
        state = table.edges[state, byte]
    tokens = np.arange(VOCABULARY)
    return table.rows[table.row_of[state]][tokens // 32] >> tokens % 32 & 1 == 1


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("room", [table_module.MAX_BYTES, 0])
def test_masks_match_the_reference_through_drafts_preemptions_and_reused_slots(path, room, monkeypatch):
    monkeypatch.setattr(table_module, "MAX_BYTES", room)
    (step, device), draw = PATHS[path], random.Random(1)
    choices = [None, *map(random_table, range(3))]
    tables, sequences = Tables(TOKENS, 4, torch.device(device)), {}
    for _ in range(25):
        rows, expected = [], []
        history, prompts = torch.zeros(4, 3 * MEMO, dtype=torch.int32), torch.zeros(4, dtype=torch.int32)
        for slot in draw.sample(range(4), 3):
            if slot not in sequences or draw.random() < 0.15:
                prompt = draw.choice([1, 7, MEMO - 2])
                resumed = draw.choice([0, 0, 6])
                sequences[slot] = (
                    draw.choice(choices),
                    prompt,
                    draw.choices(range(VOCABULARY), k=prompt + resumed),
                )
                tables.assign(slot, sequences[slot][0])
            table, prompt, tokens = sequences[slot]
            history[slot, : len(tokens)], prompts[slot] = torch.tensor(tokens), prompt
            drafts = draw.choices(range(VOCABULARY), k=draw.choice([0, 0, 3]))
            padding = [-1] * draw.choice([0, 0, 1])
            for offset, token in enumerate([tokens[-1], *drafts, *padding]):
                rows.append((slot, offset, token, len(tokens) - 1 + offset))
                expected.append(allowed(table, (tokens + drafts)[prompt : len(tokens) + offset]))
            tokens += [*drafts[: draw.randint(0, 3)], draw.randrange(VOCABULARY)]
        before = torch.randn(len(rows), VOCABULARY)
        logits = before.to(device, copy=True)
        columns = [torch.tensor(column) for column in zip(*rows, strict=True)]
        step(logits, tables, Batch(*(tensor.to(device) for tensor in (*columns, history, prompts))))
        assert torch.equal(logits.cpu(), before.masked_fill(~torch.tensor(np.stack(expected)), -torch.inf))


@pytest.mark.parametrize("path", PATHS)
def test_a_step_reads_only_its_last_token(path):
    (step, device), table = PATHS[path], random_table(0)
    tables = Tables(TOKENS, 1, torch.device(device))
    tables.assign(0, table)
    output = [4, 9, 13, 18, 24]
    for position, token in enumerate([0, *output]):
        logits = torch.zeros(1, VOCABULARY, device=device)
        values = ([0], [0], [token], [position], [[0] * 8], [1])  # the history is blank
        step(logits, tables, Batch(*(torch.tensor(value, device=device) for value in values)))
        assert (logits[0].isfinite().cpu().numpy() == allowed(table, output[:position])).all()


def test_tables_share_equal_rows():
    tables = Tables(TOKENS, 2, torch.device("cpu"))
    tables.assign(0, random_table(0))
    tables.assign(1, random_table(1))
    assert len(tables.rows) == 9


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from warmline.kernels.step_triton import BLOCK, MEMO, step_kernel as kernel

signature = dict.fromkeys(kernel.arg_names[:14], "*i32") | dict.fromkeys(kernel.arg_names[14:], "i32")
signature |= dict(logits="*fp32", text="*u8", memo="*i64", positions="*i64")
signature |= dict(MEMO="constexpr", BLOCK="constexpr")
source = triton.compiler.ASTSource(kernel, signature, dict(MEMO=MEMO, BLOCK=BLOCK))
print(triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ptx"])
"""


@pytest.mark.slow
def test_the_kernel_compiles_for_an_h100():
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    run = subprocess.run([sys.executable, "-c", COMPILE], env=environment, capture_output=True, text=True)
    assert ".target sm_90" in run.stdout, run.stderr
