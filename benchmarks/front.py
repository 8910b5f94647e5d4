"""`warmline bench front`: the HTTP process's CPU time, and what a heavy request costs a small one.

The model is one layer of random weights, so that the engine's time hides nothing.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from secrets import token_hex
from statistics import median

import httpx
import numpy as np
import psutil
from rich import box
from rich.table import Table
from transformers import AutoTokenizer, LlamaConfig

from warmline.benchmarks import front_turns as turns
from warmline.benchmarks import heavy, workloads
from warmline.benchmarks.arguments import positive, show
from warmline.benchmarks.front_turns import Server
from warmline.benchmarks.intervals import ratio
from warmline.benchmarks.servers import COMMANDS, started, wait_for_verdicts
from warmline.benchmarks.workloads import Json

_RATIO = "ratio, with its 95% interval"
_FLAGS = "--load-format dummy --max-model-len 131072 --kv-cache-memory-bytes 2000000000 --api-key one two"
# Among many agents, stock's requests wait over 30 s to be rendered, and would then fail.
_VARIABLES = ("OMP_NUM_THREADS=1", "VLLM_CHAT_TEMPLATE_RENDER_TIMEOUT=3600")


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
    parser.add_argument("--agents", type=positive, default=256, help="that stream at once (256)")
    parser.add_argument(
        "--model", default="ibm-granite/granite-4.0-350m", help="only its tokenizer is loaded"
    )
    args = parser.parse_args(argv)
    try:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            save_tiny_model(Path(folder), AutoTokenizer.from_pretrained(args.model))
            servers = {name: _start(stack, name, Path(folder)) for name in COMMANDS}
            show(cpu_table(servers["stock"], servers["warmline"], args.rounds, args.agents))
            show(stateful_table(servers["warmline"], args.rounds))
            show(neighbours_table(servers["warmline"], args.rounds))
    except (OSError, ValueError, RuntimeError, httpx.HTTPError) as error:
        raise SystemExit(f"warmline: {error}") from None


def _start(stack: ExitStack, name: str, folder: Path) -> Server:
    own = ["--data-dir", str(folder / "data")] if name == "warmline" else []
    command = [*COMMANDS[name], str(folder), *_FLAGS.split(), *own]
    url, process = stack.enter_context(started(["env", *_VARIABLES, *command], folder / f"{name}.log"))
    wait_for_verdicts(url, "one")
    clients = (
        httpx.Client(base_url=url, headers={"authorization": f"Bearer {key}"}, timeout=600, trust_env=False)
        for key in ("one", "two")
    )
    first, second = map(stack.enter_context, clients)
    return Server(first, second, psutil.Process(process.pid))


def cpu_table(stock: Server, ours: Server, rounds: int, agents: int) -> Table:
    def warm(server: Server, fields: Json) -> float:
        return 1e3 * turns.warm_turn(server, fields if server is ours else {})

    cases: dict[str, Callable[[Server], float]] = {
        "a warm turn of 30,000 tokens (ms)": partial(warm, fields={}),
        "the same, with reduction on (ms)": partial(warm, fields={"warmline": {"context": {}}}),
        "a streamed token, in one stream (us)": lambda server: 1e6 * turns.streamed_token(server, 1),
        "the same, in 16 streams (us)": lambda server: 1e6 * turns.streamed_token(server, 16),
    }
    grid = Table("CPU time of the HTTP process", "stock", "Warmline", _RATIO, box=box.MARKDOWN)
    for title, measure in cases.items():
        grid.add_row(title, *_compared([(measure(stock), measure(ours)) for _ in range(rounds)]))
    crowds = [
        [1e3 * turns.crowd_turn(one, agents) for one in (stock, ours)] for _ in range(max(rounds // 3, 1))
    ]
    grid.add_row(f"a streamed turn among {agents} agents (ms)", *_compared(crowds))
    return grid


def stateful_table(server: Server, rounds: int) -> Table:
    grid = Table(
        "a turn that sends one step (ms)", "at 12,000 tokens", "at 120,000", _RATIO, box=box.MARKDOWN
    )
    for way in turns.WAYS:
        pairs = [
            [1e3 * turns.stateful_turn(server, size, way) for size in (12_000, 120_000)]
            for _ in range(rounds)
        ]
        grid.add_row(way, *_compared(pairs))
    return grid


def _compared(pairs: Sequence[Sequence[float]]) -> tuple[str, str, str]:
    first, second = zip(*pairs, strict=True)
    return f"{median(first):.1f}", f"{median(second):.1f}", ratio(second, first)


def neighbours_table(server: Server, rounds: int) -> Table:
    """A reply shares the engine's steps with the heavy one's prefill. A count needs only the HTTP process."""
    kinds = "a reply: alone / beside (ms)", "ratio", "a count of its tokens (ms)", "ratio"
    grid = Table("a small request's 95th percentile, beside", "whose", *kinds, box=box.MARKDOWN)
    for (title, make), whose in product(heavy.REQUESTS.items(), ("its own tenant's", "another's")):
        client, cells = server.client if whose.startswith("its") else server.other, list[str]()
        for small in (partial(_small, client), partial(_counted, client)):
            alone, beside = list[float](), list[float]()
            for _ in range(rounds):
                send = make(server.client, random.Random(token_hex(4)))
                alone += [small() for _ in range(10)]
                beside += _beside(send, small)
            usual, slowed = (1e3 * np.percentile(own, 95) for own in (alone, beside))
            cells += f"{usual:.0f} / {slowed:.0f}", f"{slowed / usual:.1f}x"
        grid.add_row(title, whose, *cells)
    return grid


def _beside(send: Callable[[], object], small: Callable[[], float]) -> Iterator[float]:
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(send)
        yield small()
        while not running.done():
            yield small()
        running.result()


def _small(client: httpx.Client) -> float:
    """It has a new tool of its own, with a pattern, so it needs every kind of work that a heavy one does."""
    ((step,),) = workloads.generated(1, 1, 0, 0, "small")
    body = step.body | {"tools": [*step.body["tools"], heavy.tool_with_pattern(random.Random(), 0)]}
    began = time.perf_counter()
    client.post(turns.CHAT, json=body | {"max_tokens": 8, "ignore_eos": True}).raise_for_status()
    return time.perf_counter() - began


def _counted(client: httpx.Client) -> float:
    began = time.perf_counter()
    client.post("/v1/responses/input_tokens", json={"input": f"Case {token_hex(4)}."}).raise_for_status()
    return time.perf_counter() - began
