"""The simulator beside a live engine that has a pool of its own."""

import pytest
import xxhash
from support.http import eventually, gauge

from warmline.benchmarks import workloads
from warmline.benchmarks.hardware import Hardware
from warmline.benchmarks.traces import Setup, TraceTurn
from warmline.scheduler.policy import Policy

pytestmark = pytest.mark.slow

BLOCK, POOL = 32, 32_768
PAUSES = (7, 11, 17, 29, 41)  # uneven, so that some turns hit in full, some in part and some not at all
FLAGS = "--load-format dummy --served-model-name tiny --num-gpu-blocks-override 1025 --max-model-len 24000"
# Holds are learned from the clock and from the speed of prefill, so the engine is given the simulator's.
SHARED = """
import sys
from pathlib import Path
from warmline.scheduler.policy import Policy

def on_shared_clock(self, *args, made=Policy.__init__):
    made(self, *args)
    self.returns.prefilled(1000, 2.0)
    self.returns.prefilled = lambda *_: None
    steer(sys._getframe(1).f_locals["self"])
"""
LIVE = """
def steer(scheduler):
    def has_requests(has=scheduler.has_requests):
        Path(__file__).with_name("busy").write_text(str(busy := bool(has())))
        return busy

    scheduler._clock = lambda: float(Path(__file__).with_name("now").read_text())
    scheduler.has_requests = has_requests

Policy.__init__ = on_shared_clock
"""


def trace(client, steps, pause):
    turns = []
    for index, step in enumerate(steps):
        prompt = {key: step.body[key] for key in ("messages", "tools")}
        tokens = client.post("/tokenize", json=prompt).json()["tokens"]
        ends = range(BLOCK, len(tokens) + 1, BLOCK)
        hashes = [xxhash.xxh64_digest(str(tokens[:end]).encode()) for end in ends]
        turns.append(TraceTurn(pause, len(tokens), 0, 1, hashes, False, index - 1 if index else None))
    return turns


@pytest.mark.parametrize("ram_gib", [0, 0.008])
def test_the_simulator_prefills_and_loads_what_the_live_engine_does(
    start, random_model, tmp_path, monkeypatch, ram_gib
):
    from warmline.benchmarks import simulator

    order, holds, names = [], [], {"steer": lambda scheduler: None}

    class Watched(simulator.Simulation):
        def _start_of(self, number):
            """One request at a time, as the live engine gets them."""
            return 0.13 * number

        def _send(self, number, index, since):
            order.append((number, index, self.now))
            holds.extend(lease.due_until for _, lease in self._scheduler.admission.kept.items())
            super()._send(number, index, since)

    exec(SHARED, names)
    monkeypatch.setattr(Policy, "__init__", names["on_shared_clock"])
    (tmp_path / "sitecustomize.py").write_text(SHARED + LIVE)
    (tmp_path / "now").write_text("0")
    made = workloads.generated(len(PAUSES), 7, 700, 2500, "simulated")
    flags = [
        *FLAGS.split(),
        "--kv-offloading-size",
        str(ram_gib),
        "--prefix=exact",
        "--dtype=float32",  # so that the tier holds as many tokens on any CPU
        "--max-num-batched-tokens=8192",
    ]
    with start(random_model, *flags, under=["env", f"PYTHONPATH={tmp_path}"]) as client:
        traces = [trace(client, steps, pause) for steps, pause in zip(made, PAUSES, strict=True)]
        ram = int(gauge(client, "warmline_ram_tier_tokens"))
        setup = Setup("warmline", len(made), POOL, block=BLOCK, cpu_tokens=ram, hardware=Hardware(count=100))
        simulated = Watched(traces, setup).run()
        live = loaded = 0
        for number, index, now in order:
            eventually(lambda: (tmp_path / "busy").read_text() == "False")  # it copies on after a reply
            (tmp_path / "next").write_text(str(now))
            (tmp_path / "next").replace(tmp_path / "now")
            step = made[number][index]
            reply = client.post(step.path, json=step.body | {"max_tokens": 1}).json()
            live += reply["usage"]["prompt_tokens"] - reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            loaded += reply["warmline"]["cached_in"]["ram"]

    print(f"\n{simulated}, and live {live:,} prefilled and {loaded:,} loaded, with {ram:,} in RAM")
    no_eviction = sum(turns[-1].prompt for turns in traces)
    no_cache = sum(turn.prompt for turns in traces for turn in turns)
    assert 1.1 * no_eviction < live + loaded < 0.9 * no_cache and bool(loaded) == bool(ram) and any(holds)
    assert simulated["prefill_tokens"] == pytest.approx(live, rel=0.01)
    assert simulated["loaded_tokens"] == pytest.approx(loaded, rel=0.01)
