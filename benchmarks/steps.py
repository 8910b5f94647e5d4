"""`warmline bench steps`: what masks add to the engine's steps, when their tools have never been seen."""

import argparse
import gc
import json
import random
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.table import Table
from transformers import AutoTokenizer

from warmline.benchmarks.arguments import positive, show
from warmline.benchmarks.inputs import read_recording
from warmline.kernels.guide import Guide, Guides
from warmline.kernels.vocabulary import Vocabulary
from warmline.server.api.chat import Chat
from warmline.server.engine.launch import CPU_MODEL
from warmline.server.masking.compiler import MaskCompiler
from warmline.server.masking.formats import FORMATS
from warmline.server.masking.policy import Mask
from warmline.server.masking.warmup import sample_grammars
from warmline.server.turn import Tool

_TEXTS = ("src/app/main.py", "Run the tests", 'def f(x):\n    return "a" + x\n' * 3, "git status --short")
_MOST_LEAD = 40  # steps for which a request writes text, before its calls


def run(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="warmline bench steps", description=__doc__)
    add = parser.add_argument
    add("recording", type=Path, metavar="FILE.jsonl", help="its first Chat request with tools gives them")
    add("--requests", type=positive, default=32, help="in the batch (32)")
    add("--calls", type=positive, default=2, help="in each reply (2)")
    add("--rounds", type=positive, default=5, help="each on a new engine's caches (5)")
    add("--model", default=CPU_MODEL, help="only its tokenizer is loaded")
    args = parser.parse_args(argv)
    try:
        chats = [
            one for one in read_recording(args.recording) if one.path == Chat.path and one.body.get("tools")
        ]
        if not chats:
            raise ValueError(f"{args.recording}: it has no Chat request with tools")
        tools, tokenizer = Chat(chats[0].body, {}).turn.tools, AutoTokenizer.from_pretrained(args.model)
    except (OSError, ValueError) as error:
        raise SystemExit(f"warmline: {error}") from None
    tokens = Vocabulary.bytes_of(tokenizer, len(tokenizer), FORMATS["hermes"].markers)
    grid = Table(
        "round", "steps", "grammar (ms)", "added to a step: p50 / p99 / worst (ms)", box=box.MARKDOWN
    )
    for seed in range(args.rounds):
        draw = random.Random(seed)
        replies = [tokenizer.encode(_reply(tools, args.calls, draw)) for _ in range(args.requests)]
        ready, steps = _measure(Vocabulary(tokens), tools, replies)
        figures = " / ".join(f"{1e3 * one:.2f}" for one in np.percentile(steps, [50, 99, 100]))
        grid.add_row(str(seed + 1), str(len(steps)), f"{1e3 * ready:.0f}", figures)
    show(grid)


def _measure(
    vocabulary: Vocabulary, tools: Sequence[Tool], replies: list[list[int]]
) -> tuple[float, list[float]]:
    """The seconds until the grammar is ready, which pass off the engine's thread, and those of each step."""
    compiler, guides = MaskCompiler(FORMATS["hermes"]), Guides(vocabulary)
    for grammar in sample_grammars(compiler, None):  # as a server does when it starts
        guides.warm_up(grammar)
    grammar = compiler.compile(Mask("auto", tuple(tools), 16, False)).grammar
    gc.freeze()  # as vLLM does with all that its start has made
    began = time.perf_counter()
    running: list[tuple[Guide, list[int]]] = [(guides.start(grammar, [0]), reply) for reply in replies]
    ready, steps, row = time.perf_counter() - began, [], np.zeros(vocabulary.words, np.int32)
    for at in range(max(map(len, replies))):
        began = time.perf_counter()
        for guide, reply in running:
            if at < len(reply):
                guide.fill(row)
                if not guide.accept(reply[at : at + 1]):
                    raise SystemExit("warmline: no valid call could be made up for these tools")
        steps.append(time.perf_counter() - began)
    return ready, steps


def _reply(tools: Sequence[Tool], calls: int, draw: random.Random) -> str:
    made = (
        {"name": one.name, "arguments": _value(one.parameters or {}, draw)}
        for one in draw.choices(tools, k=calls)
    )
    text = " so" * draw.randrange(_MOST_LEAD)
    return text + "\n".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in made)


def _value(schema: Any, draw: random.Random) -> Any:
    if "enum" in schema:
        return draw.choice(schema["enum"])
    match schema.get("type", "object"):
        case "object":
            listed, required = schema.get("properties", {}), schema.get("required", ())
            keys = [key for key in listed if key in required or draw.random() < 0.5]
            return {key: _value(listed[key], draw) for key in draw.sample(keys, len(keys))}
        case "array":
            return [_value(schema.get("items", {}), draw) for _ in range(2)]
        case "integer" | "number":
            return draw.randint(1, 5000)
        case "boolean":
            return draw.random() < 0.5
    return draw.choice(_TEXTS)
