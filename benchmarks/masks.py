"""`warmline bench masks`: what a mask costs, beside xgrammar, llguidance and plain outlines-core."""

import argparse
import json
import random
import re
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import llguidance.hf
import llguidance.torch
import numpy as np
import outlines_core
import torch
import xgrammar
from rich import box
from rich.table import Table
from transformers import AutoTokenizer

from warmline.benchmarks.arguments import show
from warmline.benchmarks.bfcl import Question, read_questions
from warmline.kernels.guide import Guides
from warmline.kernels.vocabulary import Vocabulary
from warmline.server.engine.launch import CPU_MODEL
from warmline.server.masking.compiler import MaskCompiler
from warmline.server.masking.formats import FORMATS
from warmline.server.masking.policy import Mask
from warmline.server.turn import Tool

_BEGIN, _END = '<tool_call>\n{{"name": "{}", "arguments": ', "}\n</tool_call>"
_ROWS = (
    "100 unseen tools (ms)",
    "a new subset (ms)",
    "a row, first call of a tool (us)",
    "a row, later calls (us)",
)

Matcher = tuple[Callable[[], object], Callable[[int], bool]]  # fills a row; takes a token


class Library(Protocol):
    """A way to make masks, as the benchmark drives it."""

    def compile(self, tools: Sequence[Tool]) -> Callable[[], Matcher]: ...


class Ours:
    """Warmline's grammars as a `Library`."""

    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, mask: torch.Tensor) -> None:
        self._guides, self._compiler = Guides(vocabulary), MaskCompiler(FORMATS["hermes"])
        self._stops, self._row = [tokenizer.eos_token_id], mask.numpy()[0]

    def compile(self, tools: Sequence[Tool]) -> Callable[[], Matcher]:
        grammar = self._compiler.compile(Mask("auto", tuple(tools), 16, False)).grammar

        def start() -> Matcher:
            guide = self._guides.start(grammar, self._stops)
            return lambda: guide.fill(self._row), lambda token: guide.accept([token])

        return start


class XGrammar:
    """xgrammar's structural tags as a `Library`."""

    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, mask: torch.Tensor) -> None:
        info = xgrammar.TokenizerInfo.from_huggingface(tokenizer)
        self._compiler, self._mask = xgrammar.GrammarCompiler(info, max_threads=8, cache_enabled=True), mask

    def compile(self, tools: Sequence[Tool]) -> Callable[[], Matcher]:
        tags = [
            {
                "begin": _BEGIN.format(t.name),
                "content": {"type": "json_schema", "json_schema": t.parameters},
                "end": _END,
            }
            for t in tools
        ]
        form = {"type": "triggered_tags", "triggers": ["<tool_call>"], "tags": tags}
        grammar = self._compiler.compile_structural_tag(
            json.dumps({"type": "structural_tag", "format": form})
        )

        def start() -> Matcher:
            matcher = xgrammar.GrammarMatcher(grammar)
            return lambda: matcher.fill_next_token_bitmask(self._mask), matcher.accept_token

        return start


class LLGuidance:
    """llguidance as a `Library`: a Lark grammar of free text and calls, as its structural tags make."""

    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, mask: torch.Tensor) -> None:
        self._tokenizer, self._mask = llguidance.hf.from_tokenizer(tokenizer), mask
        self._is_token = len(tokenizer.encode("<tool_call>")) == 1

    def compile(self, tools: Sequence[Tool]) -> Callable[[], Matcher]:
        # It matches an added token only by its id, so the closing one is a part of its own.
        ends = (
            ('"}\\n" </tool_call>', "<tool_call>") if self._is_token else (json.dumps(_END), '"<tool_call>"')
        )
        begins = (json.dumps(_BEGIN.format(tool.name).removeprefix("<tool_call>")) for tool in tools)
        calls = [
            f"{begin} %json {json.dumps(tool.parameters)}" for begin, tool in zip(begins, tools, strict=True)
        ]
        grammar = f"start: (TEXT {ends[1]} call {ends[0]})* TEXT\nTEXT: /(.|\\n)*/\ncall: {' | '.join(calls)}"

        def start() -> Matcher:
            matcher = llguidance.LLMatcher(self._tokenizer, grammar)
            if matcher.is_error():
                raise ValueError(matcher.get_error())
            return lambda: llguidance.torch.fill_next_token_bitmask(
                matcher, self._mask
            ), matcher.consume_token

        return start


class Outlines:
    """outlines-core as a `Library`: one regex for all tools, with no free text before a call."""

    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, mask: torch.Tensor) -> None:
        ids: defaultdict[bytes, list[int]] = defaultdict(list)
        for token, text in enumerate(vocabulary.tokens):
            if text:
                ids[text].append(token)
        self._vocabulary, self._mask = outlines_core.Vocabulary(tokenizer.eos_token_id, dict(ids)), mask

    def compile(self, tools: Sequence[Tool]) -> Callable[[], Matcher]:
        to_regex = outlines_core.json_schema.build_regex_from_schema
        calls = [re.escape(_BEGIN.format(t.name)) + to_regex(json.dumps(t.parameters)) for t in tools]
        index = outlines_core.Index(
            f"({'|'.join(calls)}){re.escape(_END)}".replace("\\\n", "\n"), self._vocabulary
        )

        def start() -> Matcher:
            guide = outlines_core.Guide(index)
            return (
                lambda: guide.write_mask_into(self._mask.data_ptr(), self._mask.numel(), 4),
                lambda token: guide.accepts_tokens([token]) and not guide.advance(token, return_tokens=False),
            )

        return start


def run(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="warmline bench masks", description=__doc__)
    parser.add_argument(
        "questions", nargs="+", type=Path, metavar="BFCL.json", help="their tools and calls are used"
    )
    parser.add_argument("--model", default=CPU_MODEL, help="only its tokenizer is loaded")
    args = parser.parse_args(argv)
    try:
        by_name = {question.name: question for file in args.questions for question in read_questions(file)}
        tokenizer = AutoTokenizer.from_pretrained(args.model)
    except (OSError, ValueError) as error:
        raise SystemExit(f"warmline: {error}") from None
    # outlines takes minutes over a free-form object, and can't read a schema with no type.
    # llguidance refuses one that no value meets.
    questions = [question for question in by_name.values() if _is_plain(_tool(question).parameters)]
    if len(questions) < 100:
        raise SystemExit("warmline: the questions call fewer than 100 different tools")
    vocabulary = Vocabulary.from_tokenizer(tokenizer, len(tokenizer), FORMATS["hermes"].markers)
    mask = torch.zeros(1, vocabulary.words, dtype=torch.int32)
    columns = {
        name: _measure(kind(tokenizer, vocabulary, mask), tokenizer, questions, *repeats)
        for name, kind, repeats in (
            ("Warmline", Ours, (10, 20)),
            ("xgrammar", XGrammar, (10, 5)),
            ("llguidance", LLGuidance, (10, 5)),
            ("outlines-core", Outlines, (1, 1)),
        )
    }
    grid = Table("p50 / p99", *columns, box=box.MARKDOWN)
    for number, title in enumerate(_ROWS):
        scale = 1e3 if title.endswith("(ms)") else 1e6
        pairs = [scale * np.percentile(times[number], [50, 99]) for times in columns.values()]
        grid.add_row(title, *(f"{p50:,.1f} / {p99:,.1f}" for p50, p99 in pairs))
    show(grid)


def _tool(question: Question, suffix: str = "") -> Tool:
    (function,) = [tool["function"] for tool in question.tools if tool["function"]["name"] == question.name]
    schema = function["parameters"]
    unseen = {f"unused{suffix}": {"type": "boolean"}} if suffix else {}
    return Tool(question.name + suffix, None, schema | {"properties": schema["properties"] | unseen})


def _is_plain(schema: Any) -> bool:
    parts = {"object": [*schema.get("properties", {"": {}}).values()], "array": [schema.get("items", {})]}
    is_unmeetable = schema.get("type") == "array" and "enum" in schema  # BFCL means its items
    return "type" in schema and not is_unmeetable and all(map(_is_plain, parts.get(schema["type"], ())))


def _measure(
    library: Library, tokenizer: Any, questions: list[Question], sets: int, subsets: int
) -> list[list[float]]:
    """Seconds for each of `_ROWS`. A grammar's time runs to its first row."""

    def first_row(tools: Sequence[Tool], times: list[float]) -> Callable[[], Matcher]:
        began = time.perf_counter()
        start = library.compile(tools)
        start()[0]()
        times.append(time.perf_counter() - began)
        return start

    draw = random.Random(0)
    results: list[list[float]] = [[] for _ in _ROWS]
    unseen, subset, first, later = results
    for number in range(sets):
        chosen = draw.sample(questions, 100)
        tools = [_tool(question, f"_{number}") for question in chosen]
        start = first_row(tools, unseen)
        for _ in range(subsets):
            first_row(draw.sample(tools, 20), subset)
        for times in (first, later):
            for question, tool in list(zip(chosen, tools, strict=True))[:20]:
                arguments = {
                    k: question.example[k]
                    for k in (tool.parameters or {})["properties"]
                    if k in question.example
                }
                fill, accept = start()
                for token in tokenizer.encode(_BEGIN.format(tool.name) + json.dumps(arguments) + _END):
                    began = time.perf_counter()
                    fill()
                    taken = accept(token)
                    times.append(time.perf_counter() - began)
                    if not taken:
                        break
    return results
