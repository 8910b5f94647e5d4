"""The simulator beside a live engine that has a pool of its own."""

import pytest
import xxhash

from warmline.benchmarks import workloads
from warmline.benchmarks.traces import Setup, TraceTurn
from warmline.scheduler.returns import ReturnEstimator

pytestmark = pytest.mark.slow

BLOCK, POOL = 32, 32_768
PAUSES = (7, 11, 17, 29, 41)  # uneven, so that some turns hit in full, some in part and some not at all
FLAGS = "--load-format dummy --served-model-name tiny --num-gpu-blocks-override 1025 --max-model-len 24000"
# A hold is learned from the clock, which the two don't share. Without holds, leases go oldest first in both.
NO_HOLDS = "from warmline.scheduler.returns import ReturnEstimator\nReturnEstimator.hold_s = lambda *_: 0\n"


def trace(client, steps, pause):
    turns = []
    for index, step in enumerate(steps):
        prompt = {key: step.body[key] for key in ("messages", "tools")}
        tokens = client.post("/tokenize", json=prompt).json()["tokens"]
        ends = range(BLOCK, len(tokens) + 1, BLOCK)
        hashes = [xxhash.xxh64_digest(str(tokens[:end]).encode()) for end in ends]
        turns.append(TraceTurn(pause, len(tokens), 0, 1, hashes, False, index - 1 if index else None))
    return turns


def test_the_simulator_prefills_what_the_live_engine_does(start, random_model, tmp_path, monkeypatch):
    from warmline.benchmarks import simulator

    order = []

    class Watched(simulator.Simulation):
        def _send(self, number, index, since):
            order.append((number, index))
            super()._send(number, index, since)

    monkeypatch.setattr(ReturnEstimator, "hold_s", lambda *_: 0)
    (tmp_path / "sitecustomize.py").write_text(NO_HOLDS)
    made = workloads.generated(len(PAUSES), 7, 700, 2500, "simulated")
    with start(random_model, *FLAGS.split(), under=["env", f"PYTHONPATH={tmp_path}"]) as client:
        traces = [trace(client, steps, pause) for steps, pause in zip(made, PAUSES, strict=True)]
        simulated = Watched(traces, Setup("warmline", len(made), POOL, block=BLOCK)).run()["prefill_tokens"]
        live = 0
        for number, index in order:
            step = made[number][index]
            reply = client.post(step.path, json=step.body | {"max_tokens": 1}).json()
            live += reply["usage"]["prompt_tokens"] - reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    print(f"\nprefilled {simulated:,.0f} simulated, {live:,} live")
    no_eviction = sum(turns[-1].prompt for turns in traces)
    no_cache = sum(turn.prompt for turns in traces for turn in turns)
    assert 1.1 * no_eviction < live < 0.9 * no_cache
    assert simulated == pytest.approx(live, rel=0.01)
