"""`warmline bench front`: the HTTP process's CPU time, and what one tenant's heavy request costs another.

The model is one layer of random weights, so that the engine's time hides nothing.
"""

import argparse
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from secrets import token_hex
from statistics import median

import httpx
import psutil
from rich import box
from rich.table import Table
from transformers import AutoTokenizer, LlamaConfig

from warmline.benchmarks import heavy, workloads
from warmline.benchmarks.arguments import positive, show
from warmline.benchmarks.intervals import ratio
from warmline.benchmarks.servers import COMMANDS, started
from warmline.benchmarks.workloads import Json

_CHAT, _STEPS, _TIMED, _STREAMED = "/v1/chat/completions", 100, 20, 1000
_FLAGS = "--load-format dummy --max-model-len 65536 --kv-cache-memory-bytes 200000000 --api-key one two"


@dataclass(frozen=True)
class Server:
    """A running server, as two tenants see it."""

    client: httpx.Client
    other: httpx.Client
    process: psutil.Process

    def cpu_s(self, work: Callable[[], object]) -> float:
        before = sum(self.process.cpu_times()[:2])
        work()
        return sum(self.process.cpu_times()[:2]) - before


def save_tiny_model(folder: Path, tokenizer: AutoTokenizer) -> None:
    """For `--load-format dummy`: a real engine that is fast."""
    tokenizer.save_pretrained(folder)
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 131072}
    LlamaConfig(
        architectures=["LlamaForCausalLM"],
        eos_token_id=tokenizer.eos_token_id,
        dtype="bfloat16",
        **shape | sizes,
    ).save_pretrained(folder)


def run(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="warmline bench front", description=__doc__)
    parser.add_argument("--rounds", type=positive, default=6, help="in which the servers take turns (6)")
    parser.add_argument(
        "--model", default="ibm-granite/granite-4.0-350m", help="only its tokenizer is loaded"
    )
    args = parser.parse_args(argv)
    try:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            save_tiny_model(Path(folder), AutoTokenizer.from_pretrained(args.model))
            servers = {name: _start(stack, name, Path(folder)) for name in COMMANDS}
            show(cpu_table(servers["stock"], servers["warmline"], args.rounds))
            show(neighbours_table(servers["warmline"], args.rounds))
    except (OSError, ValueError, RuntimeError, httpx.HTTPError) as error:
        raise SystemExit(f"warmline: {error}") from None


def _start(stack: ExitStack, name: str, folder: Path) -> Server:
    own = ["--data-dir", str(folder / "data")] if name == "warmline" else []
    command = [*COMMANDS[name], str(folder), *_FLAGS.split(), *own]
    url, process = stack.enter_context(
        started(["env", "OMP_NUM_THREADS=1", *command], folder / f"{name}.log")
    )
    clients = (
        httpx.Client(base_url=url, headers={"authorization": f"Bearer {key}"}, timeout=600, trust_env=False)
        for key in ("one", "two")
    )
    first, second = map(stack.enter_context, clients)
    return Server(first, second, psutil.Process(process.pid))


def cpu_table(stock: Server, ours: Server, rounds: int) -> Table:
    reduced: Json = {"warmline": {"context": {}}}
    cases: dict[str, Callable[[Server, Json], float]] = {
        "a warm turn of 30,000 tokens (ms)": lambda server, _: 1e3 * _warm_turn(server, {}),
        "the same, with reduction on (ms)": lambda server, fields: 1e3 * _warm_turn(server, fields),
        "a streamed token (us)": lambda server, _: 1e6 * _streamed_token(server),
    }
    grid = Table(
        "CPU time of the HTTP process", "stock", "Warmline", "ratio, with its 95% interval", box=box.MARKDOWN
    )
    for title, measure in cases.items():
        pairs = [(measure(stock, {}), measure(ours, reduced)) for _ in range(rounds)]
        theirs, own = zip(*pairs, strict=True)
        grid.add_row(title, f"{median(theirs):.1f}", f"{median(own):.1f}", ratio(own, theirs))
    return grid


def _warm_turn(server: Server, fields: Json) -> float:
    """The last turns of an agent whose every step adds 300 tokens."""
    (steps,) = workloads.generated(1, _STEPS + _TIMED // 2, 1000, 255, token_hex(4))

    def send(chosen: Sequence[workloads.Step]) -> None:
        for step in chosen:
            body = step.body | fields | {"max_tokens": 1, "stream": True}
            server.client.post(_CHAT, json=body, headers=step.headers).raise_for_status()

    send(steps[-_TIMED - 2 : -_TIMED])
    return server.cpu_s(lambda: send(steps[-_TIMED:])) / _TIMED


def _streamed_token(server: Server) -> float:
    """With tools, so that each server looks for calls in the text."""
    ((step,),) = workloads.generated(1, 1, 0, 0, token_hex(4))
    body = step.body | {"max_tokens": _STREAMED, "ignore_eos": True, "stream": True, "seed": 0}
    return server.cpu_s(lambda: server.client.post(_CHAT, json=body).raise_for_status()) / _STREAMED


def neighbours_table(server: Server, rounds: int) -> Table:
    titles = (
        "beside another tenant's",
        "that takes (s)",
        "a small request: alone / beside it (ms)",
        "ratio",
        "worst (ms)",
    )
    grid, results = Table(*titles, box=box.MARKDOWN), defaultdict(list)
    for seed in range(rounds):
        for title, make in heavy.REQUESTS.items():
            send = make(server.client, random.Random(f"{seed} {token_hex(4)}"))
            alone = [_small(server.other) for _ in range(10)]
            began = time.perf_counter()
            beside = list(_beside(send, server.other))
            results[title].append((time.perf_counter() - began, median(alone), median(beside), max(beside)))
    for title, rows in results.items():
        seconds, usual, slowed, worst = zip(*rows, strict=True)
        times = f"{1e3 * median(usual):.0f} / {1e3 * median(slowed):.0f}"
        grid.add_row(title, f"{median(seconds):.1f}", times, ratio(slowed, usual), f"{1e3 * max(worst):.0f}")
    return grid


def _beside(send: Callable[[], object], other: httpx.Client) -> Iterator[float]:
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(send)
        yield _small(other)
        while not running.done():
            yield _small(other)
        running.result()


def _small(client: httpx.Client) -> float:
    ((step,),) = workloads.generated(1, 1, 0, 0, "small")
    began = time.perf_counter()
    client.post(_CHAT, json=step.body | {"max_tokens": 8, "ignore_eos": True}).raise_for_status()
    return time.perf_counter() - began
