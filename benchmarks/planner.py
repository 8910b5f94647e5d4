"""`warmline bench planner`: planning a 1,000-token step, beside rendering and tokenising the whole prompt."""

import argparse
import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import Any

from rich import box
from rich.table import Table

from warmline.benchmarks import workloads
from warmline.benchmarks.arguments import show
from warmline.server.api.chat import Chat
from warmline.server.backends.offline import OfflinePlanner
from warmline.server.config import Config
from warmline.server.engine.launch import CPU_MODEL, renderer_of
from warmline.server.masking.policy import resolve
from warmline.server.planner.plan import Limits
from warmline.server.planner.planner import Planner
from warmline.server.turn import Message

_STEP, _TIMED = 1000, 9


def run(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="warmline bench planner", description=__doc__)
    parser.add_argument("--model", default=CPU_MODEL, help="only its tokenizer is loaded")
    renderer, _ = renderer_of([parser.parse_args(argv).model])
    grid = Table("history", "stock (ms)", "Warmline (ms)", "ratio", "ledger (MB)", box=box.MARKDOWN)
    for steps in (10, 100, 1000):
        stock, ours, memory = _measure(renderer, steps)
        cells = f"{1e3 * stock:.1f}", f"{1e3 * ours:.1f}", f"{stock / ours:.1f}x", f"{memory / 1e6:.2f}"
        grid.add_row(f"{steps * _STEP:,}", *cells)
    show(grid)


def _measure(renderer: Any, steps: int) -> tuple[float, float, int]:
    """`renderer` is vLLM's. Each request is read anew, so no message's hash is left from the turn before."""
    config = Config()
    planner = Planner(renderer, Limits(1 << 22, 16), config.planner, can_mask=True)
    offline = OfflinePlanner(planner)
    (conversation,) = workloads.generated(1, steps + _TIMED // 2 + 1, 0, _STEP - 40, "planner")
    stock, ours, any_length = [], [], replace(renderer.inner.default_chat_tok_params, max_total_tokens=None)
    for step in conversation[-_TIMED - 1 :]:
        turn = Chat(step.body, {}).turn
        start = time.perf_counter()
        plan = offline.plan(turn, resolve(turn, config.tools, config))
        planner.miss(plan, 0)
        offline.record(Message("assistant"))
        plan.tokens.tolist()  # as vLLM takes them
        middle = time.perf_counter()
        renderer.inner.render_chat([step.body["messages"]], renderer.params(turn.tools, {}), any_length)
        stock.append(time.perf_counter() - middle)
        ours.append(middle - start)
    return median(stock[1:]), median(ours[1:]), planner.ledger.meter.used
