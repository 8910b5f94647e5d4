"""A mask as the grammar of a whole reply: reasoning, text and calls."""

import json
import re
import threading
import time
from dataclasses import dataclass
from functools import lru_cache

from cachetools import LRUCache

from warmline.kernels.automaton import Automaton
from warmline.kernels.grammar import build
from warmline.kernels.syntax import Alt, Characters, Grammar, Piece, Regex, Repeat, Rule, Scan, Seq, piece
from warmline.server.masking.formats import TAG_KEY, CallFormat, Channels, Tags
from warmline.server.masking.patterns import PatternCompiler
from warmline.server.masking.policy import Mask
from warmline.server.masking.schema import Compiled, compile_schema
from warmline.server.masking.spelling import GAP, NAME, either, spaced
from warmline.server.masking.thoughts import Thinking
from warmline.server.turn import Json, Mode, RequestError, Tool, digest

PATTERN_SECONDS = 5.0  # for all new patterns of one request
FINITE_DEPTH = 5
CACHE_BYTES = 32 << 20


@dataclass(frozen=True)
class ReplyGrammar:
    """The grammar of a whole reply, and what it leaves to check."""

    grammar: Piece
    prefill: str  # the part of an assistant prefill that lies inside the grammar
    unchecked: dict[str, Json]  # by tool, the schemas to check afterwards because the grammar is wider
    finite: bool


class MaskCompiler:
    """A compiler of masks to grammars, which compiles each tool once. It is safe for several threads."""

    def __init__(self, call_format: CallFormat, patterns: PatternCompiler | None = None) -> None:
        self.format = call_format
        self._patterns = patterns or PatternCompiler()
        self._lock = threading.Lock()
        self._schemas: LRUCache[tuple[bytes, bool, bool], Compiled] = LRUCache(CACHE_BYTES, _size)

    def compile(
        self,
        mask: Mask,
        *,
        thinking: Thinking | None = None,
        answer: Json | None = None,
        prefill: str = "",
        finite: bool = False,
        checked_later: bool = False,
    ) -> ReplyGrammar:
        """`answer` is a schema for a reply that makes no call, from `response_format`.

        A `finite` grammar takes any JSON object as arguments, so that it fits in a table.
        An answer that is `checked_later` may have a grammar that is wider than its schema.
        """
        deadline = time.monotonic() + PATTERN_SECONDS
        form = self.format
        arguments = {tool.name: self._arguments(tool, finite, deadline) for tool in mask.tools}
        most = mask.max_calls if not finite or mask.max_calls == 1 else None
        calls = self._calls(arguments, most) if mask.tools else None
        answered = None if answer is None else Seq(GAP, self._answer(answer, checked_later, deadline))
        if form.channels:
            reply = _in_channels(form.channels, mask.mode, calls, answered, is_begun=bool(prefill))
        else:
            reply = _in_text(form, mask.mode, calls, answered, thinking.start if thinking else "")
        if thinking:
            reply = _after_thought(form, thinking, reply, calls)

        grammar = piece(reply)
        prefill = "" if form.channels or (thinking and thinking.begun) else self._open_call(prefill)
        if prefill:
            automaton = Automaton()
            if automaton.step(automaton.start(build(grammar)), prefill.encode()) is None:
                raise RequestError(
                    "the last assistant message begins a tool call that is not allowed", "messages"
                )
        relaxed = [tool for tool in mask.tools if arguments[tool.name].relaxed]
        return ReplyGrammar(grammar, prefill, {tool.name: tool.parameters or {} for tool in relaxed}, finite)

    def _calls(self, arguments: dict[str, Compiled], most: int | None) -> Grammar:
        form = self.format
        # Tools with equal arguments share what follows their names.
        names: dict[tuple[Piece, str], list[str]] = {}
        for name, compiled in arguments.items():
            names.setdefault((compiled.grammar, name if NAME in form.after else ""), []).append(name)
        tools = [Seq(Alt(*same), spaced(form.after, own), shared) for (shared, own), same in names.items()]
        call = Seq(spaced(form.before), Alt(*tools), spaced(form.closer))
        calls = Repeat(call, between=spaced(form.between or ""), least=1, most=most if form.between else 1)
        return Seq(spaced(form.first), calls, spaced(form.last), GAP)

    def _arguments(self, tool: Tool, finite: bool, deadline: float) -> Compiled:
        if finite:
            return _finite_arguments(self.format.tags)
        # OpenAI reads absent parameters as an empty list of them.
        schema = tool.parameters if tool.parameters is not None else {"additionalProperties": False}
        compiled = self._schema(
            json.dumps(schema | {"type": "object", "nullable": False}), bool(tool.strict), True, deadline
        )
        if tool.strict and compiled.relaxed:
            raise RequestError(f"tool {tool.name!r} is strict, but at {compiled.relaxed[0]}", "tools")
        return compiled

    def _answer(self, schema: Json, checked_later: bool, deadline: float) -> Grammar:
        compiled = self._schema(json.dumps(schema), True, False, deadline)
        if compiled.relaxed and not checked_later:
            raise RequestError(
                f"response_format can't be used with tools: at {compiled.relaxed[0]}", "response_format"
            )
        return compiled.grammar

    def _schema(self, schema: str, closed: bool, arguments: bool, deadline: float) -> Compiled:
        """What one request had no time for is not held against the next."""
        key = digest(schema), closed, arguments
        with self._lock:
            if known := self._schemas.get(key):
                return known
        tags, quote = (self.format.tags, self.format.quote) if arguments else (None, "")
        compiled = compile_schema(
            json.loads(schema), self._patterns, deadline, closed=closed, tags=tags, quote=quote
        )
        if not compiled.is_hurried and _size(compiled) <= CACHE_BYTES:
            with self._lock:
                self._schemas[key] = compiled
        return compiled

    def _open_call(self, prefill: str) -> str:
        """The end of a prefill, from where a call begins or may be beginning."""
        start = self.format.opening(prefill)
        return prefill[start:].lstrip()


def _size(compiled: Compiled) -> int:
    return 1000 + len(compiled.grammar.text) + sum(map(len, compiled.relaxed))


def _in_text(
    form: CallFormat, mode: Mode, calls: Grammar | None, answer: Grammar | None, avoid: str
) -> Grammar:
    """Calls follow free text. Neither holds `avoid`."""
    ways: list[Grammar] = []
    banned = [avoid] if avoid else []
    if calls:
        is_free = mode == "auto" and answer is None and not form.anchored
        ways.append(Seq(Scan(form.opener, banned) if is_free else Seq(GAP, form.opener), calls))
    if mode != "required":
        ways.append(answer or Scan(None, [form.opener, *banned], anchored=form.anchored))
    return Alt(*ways)


def _in_channels(
    channels: Channels, mode: Mode, calls: Grammar | None, answer: Grammar | None, is_begun: bool
) -> Grammar:
    """`is_begun` says that the prompt holds the answer's header."""
    controls = re.findall(r"<[^<>]+>", channels.thought + channels.then)
    text = answer or Scan(None, controls)
    if is_begun:
        return text
    ways: list[Grammar] = [calls] if calls else []
    if calls and mode == "auto" and answer is None:
        end, _, rest = channels.then.partition(">")
        others = [control for control in controls if control != f"{end}>"]
        ways.append(Seq(channels.preamble, Scan(f"{end}>", others), rest, calls))
    return Alt(*ways, *([] if mode == "required" else [Seq(channels.answer[0], text)]))


def _after_thought(form: CallFormat, thinking: Thinking, reply: Grammar, calls: Grammar | None) -> Grammar:
    """A call may end the thought, as well as follow it."""
    openers = [] if form.anchored or form.channels else [form.opener]
    gap = "" if form.channels else GAP  # it would swallow the space that begins a header
    ways = [Seq(Scan(thinking.end, openers), reply)]
    if calls and openers:
        ways.append(Seq(Scan(form.opener, [thinking.end]), calls))
    return Alt(*ways) if thinking.begun else Alt(reply, Seq(gap, thinking.start, Alt(*ways)))


@lru_cache
def _finite_arguments(tags: Tags | None) -> Compiled:
    """Any arguments. Each level of nesting doubles the states, so spacing and counting are kept simple."""
    space, string = Regex(" ?"), Seq('"', Characters(), '"')
    number, comma = Regex(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]{1,2})?"), Seq(",", space)
    root: Grammar = ""
    rules: dict[str, Grammar] = {"0": Alt(string, number, "true", "false", "null")}
    for depth in range(FINITE_DEPTH):
        value = Rule(str(depth))
        root = Seq("{", Repeat(Seq(string, ":", space, value), between=comma), "}")
        rules[str(depth + 1)] = Alt(Rule("0"), root, Seq("[", Repeat(value, between=comma), "]"))
    if tags:
        text = Scan(tags.value_end)
        member = Seq(
            tags.key_start,
            TAG_KEY,
            spaced(either(tags.value_start, tags.json_start or tags.value_start)),
            text,
            GAP,
        )
        root = Repeat(member)
    return Compiled(piece(root, rules), ("#: any object",))
