"""What a run's output is held to, and how it is read."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from warmline.server.backends.engine import Engine
from warmline.server.backends.stops import StopStrings
from warmline.server.changes import Change, ChangeKind
from warmline.server.masking.compiler import MaskCompiler, ReplyGrammar
from warmline.server.masking.formats import CallFormat
from warmline.server.masking.policy import Mask
from warmline.server.masking.reader import CallReader
from warmline.server.masking.tables import TableBuilder
from warmline.server.masking.thoughts import Thinking, ThoughtReader
from warmline.server.masking.validation import violation
from warmline.server.reply import End
from warmline.server.threads import TenantThreads, on
from warmline.server.turn import Json, RequestError, Turn

_VLLMS_OWN = ("structured_outputs", "use_beam_search")


@dataclass(frozen=True)
class Output:
    """The grammar and the readers of one run. What is None is left to vLLM."""

    grammar: ReplyGrammar | None = None
    table: bytes | None = None  # if the grammar is enforced on the device
    reader: Callable[[], CallReader] | None = None
    thoughts: Callable[[], ThoughtReader] | None = None
    in_thought: bool | None = None  # as in `Job`
    stops: StopStrings | None = None

    def violations(self, end: End) -> list[Change]:
        """A bound that the grammar had to relax is checked here."""
        unchecked = self.grammar.unchecked if self.grammar else {}
        calls = [call for ending in end.endings for call in ending.message.calls if call.name in unchecked]
        found = [
            (one.name, violation(one.arguments, unchecked[one.name], unchecked[one.name])) for one in calls
        ]
        return [
            Change(ChangeKind.SCHEMA_VIOLATED, f"{name}: {problem}") for name, problem in found if problem
        ]


class Outputs:
    """The maker of each run's `Output`.

    Each tenant has a compiler and threads, so a hard schema delays no other request.
    """

    def __init__(self, engine: Engine, compiler: MaskCompiler | None, tables: TableBuilder | None) -> None:
        self._engine, self._compiler, self._tables = engine, compiler, tables
        self._form, self._compiling = compiler and compiler.format, TenantThreads()
        self._checking = TenantThreads()
        self._compilers: dict[str, MaskCompiler] = {}
        self._tabulating = ThreadPoolExecutor(1)  # it only asks the builder's process

    async def of(self, turn: Turn, mask: Mask, cue: str, sees_tools: bool) -> Output:
        """`cue` is the end of the prompt. The model `sees_tools` if any are in it, allowed or not."""
        prefill = turn.messages[-1].text if turn.prefill else ""
        prefill = prefill if cue.rstrip().endswith(prefill.rstrip()[-8:]) else ""  # Harmony begins anew
        thinking, in_thought = self._thinking(cue, bool(prefill))
        form, output = self._form, Output(in_thought=in_thought)
        if form is None:
            self._check_unmasked(mask, sees_tools)
        answer = _answer_schema(turn, mask if form else replace(mask, tools=()))
        is_vllms = not sees_tools or turn.prewarm or (mask.mode == "none" and answer is not None)
        is_vllms |= bool(mask.tools) and answer == {}
        if form and (turn.aside or not is_vllms):
            output = await self._compiled(output, turn, mask, thinking, answer, prefill)
        elif form and answer and not any(map(turn.sampling.get, _VLLMS_OWN)) and not turn.prewarm:
            # Our grammar bounds white space. vLLM's, which allows none, takes what ours can't hold exactly.
            with suppress(RequestError):
                output = await self._compiled(output, turn, mask, thinking, answer, prefill)
        # vLLM's grammar waits for vLLM's parser to see the thought end.
        is_vllms = output.grammar is None and answer is not None and in_thought is not False
        if form and not (is_vllms and form.channels):
            begun = prefill if form.channels else output.grammar.prefill if output.grammar else ""
            earlier = sum(len(message.calls) for message in turn.messages)
            output = replace(output, reader=partial(CallReader, form, mask.tools, begun, earlier))
        if thinking and not is_vllms and (form or not self._engine.parses_calls):
            opener = form.opener if form and mask.tools and not form.anchored else ""
            output = replace(output, thoughts=partial(ThoughtReader, thinking, opener))
        if output.grammar and mask.tools and turn.sampling.get("allowed_token_ids"):
            raise RequestError("allowed_token_ids can't be used with tools", "allowed_token_ids")
        return replace(output, stops=_stops(turn, form)) if form and output.grammar and mask.tools else output

    async def violations(self, tenant: str, output: Output, end: End) -> list[Change]:
        has_calls = any(ending.message.calls for ending in end.endings)
        is_due = has_calls and output.grammar and output.grammar.unchecked
        return await self._checking.run(tenant, output.violations, end) if is_due else []

    def _thinking(self, cue: str, is_prefill: bool) -> tuple[Thinking | None, bool | None]:
        """Only the very end of a prompt counts, since a user's text may hold the tags too."""
        if (thinking := self._engine.thinking(cue)) is None:
            return None, None
        if is_prefill:
            return thinking, thinking.begun
        begun = cue.rstrip().endswith(thinking.start.strip())
        is_closed = cue.rstrip().endswith(thinking.end) and not (self._form and self._form.channels)
        return replace(thinking, begun=begun), True if begun else False if is_closed else None

    def _check_unmasked(self, mask: Mask, sees_tools: bool) -> None:
        engine = self._engine
        is_held = engine.holds_names and mask.tools
        if (mask.narrowed and not is_held) or (mask.mode == "required" and not engine.parses_calls):
            problem = "this model's call format is unknown, so a tool mask can't be enforced"
            raise RequestError(problem, "tool_choice")
        if mask.tools and sees_tools and not engine.parses_calls:
            problem = "this model's calls can't be read. Start the server with --tool-call-parser"
            raise RequestError(problem, "tools")

    async def _compiled(
        self,
        output: Output,
        turn: Turn,
        mask: Mask,
        thinking: Thinking | None,
        answer: Json | None,
        prefill: str,
    ) -> Output:
        assert self._compiler
        if turn.tenant not in self._compilers:
            self._compilers[turn.tenant] = (
                MaskCompiler(self._compiler.format) if self._compilers else self._compiler
            )
        thread = self._compiling.of(turn.tenant)
        compile_mask = partial(
            self._compilers[turn.tenant].compile,
            thinking=thinking,
            answer=answer,
            prefill=prefill,
            checked_later=turn.aside,
        )
        # A table holds no schema, and only the model's own stop tokens.
        is_strict = answer is not None or any(tool.strict for tool in mask.tools)
        if (
            self._tables
            and self._compiler.format.is_flat
            and not (is_strict or turn.sampling.get("stop_token_ids"))
        ):
            finite = await on(thread, partial(compile_mask, finite=True), mask)
            if table := await on(self._tabulating, self._tables.table, finite.grammar, finite.prefill):
                return replace(output, grammar=finite, table=table)
        return replace(output, grammar=await on(thread, compile_mask, mask))

    def may_stop(self, mask: Mask, decode: Callable[[Sequence[int]], str], tokens: Sequence[int]) -> bool:
        """For steering: not before any text, not inside a character, and not once a call may have begun."""
        text, (start, end) = decode(tokens), self._engine.think_tags or ("", "")
        if not text.replace(start, "").replace(end, "").strip() or text.endswith("\ufffd"):
            return False
        text = text.rpartition(end)[2] if end else text
        return not mask.tools or bool(self._form and self._form.opening(text) == len(text))


def _stops(turn: Turn, form: CallFormat) -> StopStrings | None:
    """One of several choices can't be stopped alone, so vLLM keeps those, and a malformed `stop`."""
    stop, sampling = turn.sampling.get("stop"), turn.sampling
    stops = [stop] if isinstance(stop, str) else stop
    is_sound = (
        isinstance(stops, list)
        and 0 < len(stops) <= 64
        and all(isinstance(one, str) and one for one in stops)
    )
    if not (stops and is_sound) or sampling.get("n") not in (None, 1) or sampling.get("min_tokens"):
        return None
    return StopStrings(stops, form.opens_call, bool(sampling.get("include_stop_str_in_output")))


def _answer_schema(turn: Turn, mask: Mask) -> Json | None:
    """What `response_format` demands of a reply that makes no call. Empty if only vLLM can hold that."""
    if mask.tools and turn.sampling.get("use_beam_search"):
        raise RequestError("beam search can't be used with tools", "use_beam_search")
    match turn.sampling.get("response_format"), turn.sampling.get("structured_outputs"):
        case ((None | {"type": "text"}), None):
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}, None:
            return schema
        case None, {"json": dict(schema)}:
            return schema
        case {"type": "json_object"}, None:
            return {"type": "object"}
    if mask.mode == "required":  # no reply is without a call
        return None
    if mask.tools and mask.narrowed:
        problem = "with a narrowed set of tools, the reply's format must be a JSON schema or json_object"
        raise RequestError(problem, "response_format")
    return {}
