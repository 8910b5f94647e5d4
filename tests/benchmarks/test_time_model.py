"""The simulator's times, against kernels and a run that were measured on real GPUs."""

import csv
import json
from collections import defaultdict
from statistics import median

import pytest

from warmline.benchmarks.hardware import CARDS, Hardware
from warmline.server import cli


def rows(path):
    with path.open() as lines:
        return list(csv.DictReader(lines))


@pytest.mark.parametrize("card", ["RTX-4090", "RTX-PRO-6000"])
def test_a_step_takes_what_its_measured_kernels_add_up_to(data, card):
    folder, dense = data / "gpu-timings" / card.lower() / "llama-3.1-8b", defaultdict(float)
    times = {"layernorm": 64, "embedding": 1, "final_layernorm": 1}
    for row in rows(folder / "dense.csv"):
        dense[int(row["tokens"])] += times.get(row["layer"], 32) * float(row["time_us"])
    logits = float(rows(folder / "per_sequence.csv")[0]["time_us"])
    errors = defaultdict(list)
    for row in rows(folder / "attention.csv"):
        chunk, before, decodes, context = (int(row[key]) for key in list(row)[:4])
        if padded := min((size for size in dense if size >= chunk + decodes), default=0):
            spans = [(context - 1, context)] * decodes + [(before, before + chunk)] * bool(chunk)
            real = (dense[padded] + 32 * float(row["time_us"]) + logits) / 1e6 + 0.001
            errors[bool(chunk), bool(decodes)].append(abs(Hardware(CARDS[card]).step_s(spans) / real - 1))
    assert len(errors) == 3 and max(map(median, errors.values())) < 0.1


def test_a_prefill_does_not_hide_behind_decoding():
    decoding, chunk = [(59_999, 60_000)] * 7, [(60_000, 60_256)]
    step_s = Hardware().step_s
    assert step_s(decoding + chunk) - step_s(decoding) > step_s(chunk) - step_s([(0, 256)])


@pytest.mark.slow
def test_a_measured_run_is_simulated_within_a_tenth(data, capsys):
    run = data / "gpu-timings" / "rtx-pro-6000" / "llama-3.1-8b" / "run"
    cli.main(["simulate", "--run", str(run), "--gpu", "RTX PRO 6000", "--json"])
    results = json.loads(capsys.readouterr().out)
    assert results["measured"].keys() == {"makespan_s", "ttft_mean_s", "tpot_mean_ms"}
    assert results["simulated"] == pytest.approx(results["measured"], rel=0.1)


@pytest.mark.slow
def test_a_run_with_a_bad_line_names_it(tmp_path):
    engine = {"max_num_seqs": 4, "max_num_batched_tokens": 512}
    (tmp_path / "meta.json").write_text(json.dumps({"model": "Llama-3.1-8B", "engine_kwargs": engine}))
    line = {"input_toks": 9, "output_toks": 9, "queued_ts": 1, "first_token_ts": 2, "last_token_ts": 3}
    lines = line, line | {"first_token_ts": 0}
    (tmp_path / "requests.jsonl").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, lines)), newline="")
    with pytest.raises(SystemExit, match=r"line 3: .*in that order"):
        cli.main(["simulate", "--run", str(tmp_path), "--gpu", "H100"])
