"""One run of the model: plan, compile, generate, record."""

import logging
from array import array
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

from warmline.scheduler.hints import Hints
from warmline.scheduler.leases import TURN_SECONDS
from warmline.server import metrics
from warmline.server.backends.backend import GenerationRequest, begun
from warmline.server.backends.engine import Engine, Generation, InterruptCheck, Job, PromptMismatch
from warmline.server.backends.hinting import hints_for
from warmline.server.changes import Change, ChangeKind
from warmline.server.config import Config
from warmline.server.context.health import assess
from warmline.server.context.sizes import Sizes
from warmline.server.inspector.snapshot import PromptSnapshot, TokenSpan, snapshot_of
from warmline.server.masking.compiler import MaskCompiler, ReplyGrammar
from warmline.server.masking.policy import Mask
from warmline.server.masking.reader import CallReader
from warmline.server.masking.tables import TableBuilder
from warmline.server.masking.validation import violation
from warmline.server.planner import roles
from warmline.server.planner.briefing import inlined
from warmline.server.planner.planner import Outcome, Plan, Planner
from warmline.server.reply import Diagnosis, End, Event, Health, Pending, Report, Start
from warmline.server.threads import on
from warmline.server.turn import Json, Message, RequestError, Role, Turn

logger = logging.getLogger("vllm.warmline")

# Fields of vLLM's that ask it to make the prompt in its own way.
_OWN_PROMPT = ("chat_template", "echo", "truncate_prompt_tokens", "add_special_tokens", "return_prompt_text")


class LocalBackend:
    """The `Backend` for this server's own engine. `_run` shows a run's way."""

    def __init__(
        self,
        engine: Engine,
        config: Config,
        planner: Planner | None,
        compiler: MaskCompiler | None,
        tables: TableBuilder | None = None,
    ) -> None:
        self._tables = tables
        self._engine, self._config, self._planner, self._compiler = engine, config, planner, compiler
        # A thread each: the event loop stays free, neither needs locks, and a hard schema delays no plan.
        self._planning, self._compiling = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self.sizes = Sizes(lambda text: len(planner.encoder.tokens(text))) if planner else None
        self.longest = engine.limits.context - 1
        self.can_call = engine.parses_calls and planner is not None and planner.traits.tools != "not shown"

    async def start(self, request: GenerationRequest) -> AsyncGenerator[Event, None]:
        plan, changes = await self._plan(request.turn, request.mask)
        plan = plan.in_place_of(request.uncut) if plan and request.uncut else plan
        try:
            return await begun(self._run(request, plan, changes))
        except PromptMismatch as mismatch:
            logger.error("Serving the plain rendering: %s", mismatch)
            metrics.PLANNER_FAULTS.inc()
            return await begun(self._run(request, None, _plainly(request.turn, "planner")))

    async def _run(
        self, request: GenerationRequest, plan: Plan | None, changes: tuple[Change, ...]
    ) -> AsyncGenerator[Event, None]:
        turn, mask, run = request.turn, request.mask, request.run
        grammar, table = await self._compile(turn, mask, plan)
        job = Job(
            turn=turn if plan else self._as_stock(turn),
            mask=mask,
            tokens=plan.tokens.tolist() if plan else None,
            hints=hints_for(turn, plan, grammar, self._compiler, self._engine.think_tags or ()),
            reader=self._reader(mask, grammar),
            check=InterruptCheck(request.inbox, partial(self._is_safe, mask)) if request.inbox else None,
            table=table,
        )
        if request.inbox:
            request.inbox.answer_to(job.hints.conversation)
        diagnosis = await on(self._planning, self._diagnose, turn, plan) if turn.compare_with else None
        health = self._planning.submit(self._assess, plan, request.window)  # while the engine works
        proxy = self._engine.proxy(job)
        run.conversation, run.has_begun = job.hints.conversation, proxy.has_begun
        run.tokens, run.continues = len(plan.tokens) if plan else None, bool(job.hints.continues)
        known = plan.view.known if plan else {}
        run.defined = tuple(dict.fromkeys([*known, *(tool.name for tool in turn.tools)]))
        async with aclosing(await self._engine.start(job, proxy, request.caller.request)) as events:
            if grammar:
                metrics.MASKS.labels("device" if table else "host").inc()
            yield Pending()
            async for event in events:
                if isinstance(event, Start):
                    event = replace(event, diagnosis=diagnosis)
                elif isinstance(event, End):
                    # Recorded before the client hears of the end, since its next turn may follow at once.
                    found = await on(self._planning, self._record, request, plan, job, proxy, event, health)
                    report = replace(found, changes=(*changes, *_violations(event, grammar)))
                    metrics.count(report, event.usage)
                    event = replace(event, report=report)
                yield event

    async def forget(self, tenant: str, conversation: str) -> bool:
        """Releases its leases too. False if the ledger didn't know it."""
        await self._engine.release(tenant, conversation)
        ledger = self._planner and self._planner.ledger
        return bool(ledger and await on(self._planning, ledger.forget, tenant, conversation))

    def interjecting_role(self, turn: Turn) -> Role:
        """At a user's message some templates drop the reasoning before it, and so lose the cache."""
        traits = self._planner and self._planner.traits
        drops = traits and traits.reasoning == "dropped at a new user message"
        is_kept = not drops or (traits and traits.reasoning_switch and turn.prefix == "stable")
        return "user" if is_kept or not any(message.reasoning for message in turn.messages) else "system"

    def _is_safe(self, mask: Mask, tokens: Sequence[int]) -> bool:
        """Not before any text, not inside a character, and not once a call may have begun."""
        assert self._planner
        text = self._planner.encoder.decode(tokens)
        start, end = self._engine.think_tags or ("", "")
        if not text.replace(start, "").replace(end, "").strip() or text.endswith("\ufffd"):
            return False
        text = text.rpartition(end)[2] if end else text
        return not mask.tools or bool(self._compiler and self._compiler.format.opening(text) == len(text))

    def _ended(self, plan: Plan, tokens: Sequence[int]) -> list[int]:
        """An interrupted reply's tokens as those of a whole one. The last, its stop token, is never read."""
        assert self._planner
        encoder = self._planner.encoder
        thinking = self._engine.thinking(plan.prompt.pieces[-1].text + encoder.decode(tokens))
        return [*tokens, *(encoder.tokens(thinking.end) if thinking and thinking.begun else ()), 0]

    async def count(self, turn: Turn, mask: Mask) -> int:
        plan, _ = await self._plan(turn, mask, counting=True)
        job = Job(inlined(turn), mask, None, Hints(), None)
        return len(plan.tokens) if plan else await self._engine.count(job)

    def draft(self, turn: Turn, mask: Mask) -> Plan:
        """A plan of any length, from which nothing is learned. It blocks, so it is not for the event loop."""
        assert self._planner
        return self._planning.submit(self._planner.plan, turn, mask, counting=True).result()

    async def _plan(
        self, turn: Turn, mask: Mask, counting: bool = False
    ) -> tuple[Plan | None, tuple[Change, ...]]:
        reason = _unplannable(turn) if self._planner else "model"
        if self._planner and not reason:
            try:
                plan = await on(self._planning, partial(self._planner.plan, counting=counting), turn, mask)
                return plan, (*plan.lineage.turn.changes, *plan.changes)
            except RequestError:
                raise
            except Exception:  # a fault of ours costs speed, not the answer
                logger.exception("Planning failed; serving the plain rendering")
                metrics.PLANNER_FAULTS.inc()
                reason = "planner"
        return None, _plainly(turn, reason)

    def _as_stock(self, turn: Turn) -> Turn:
        if self._planner is None:
            return turn
        return replace(turn, messages=tuple(roles.as_stock(inlined(turn).messages, self._planner.traits)))

    async def _compile(
        self, turn: Turn, mask: Mask, plan: Plan | None
    ) -> tuple[ReplyGrammar | None, bytes | None]:
        """The grammar, and its table if it is enforced on the device.

        There is none if nothing needs masking, or vLLM's own grammars are all that is asked for.
        """
        if self._compiler is None:
            if mask.narrowed or (mask.mode == "required" and not self._engine.parses_calls):
                raise RequestError(
                    "this model's call format is unknown, so a tool mask can't be enforced", "tool_choice"
                )
            return None, None
        answer = _answer_schema(turn, mask)
        visible = turn.tools or (plan and plan.view.known)
        is_vllms = not visible or turn.prewarm or (mask.mode == "none" and answer is not None)
        if is_vllms and not turn.aside:  # our grammar bounds white space too, so that a summary ends
            return None, None
        tail = plan.prompt.pieces[-1].text if plan and plan.prompt.pieces else ""
        compile_mask = partial(
            self._compiler.compile,
            thinking=self._engine.thinking(tail),
            answer=answer,
            prefill=turn.messages[-1].text if turn.prefill else "",
            checked_later=turn.aside,
        )
        # A table holds no schema, and only the model's own stop tokens.
        is_strict = answer is not None or any(tool.strict for tool in mask.tools)
        if self._tables and not (is_strict or turn.sampling.get("stop_token_ids")):
            finite = await on(self._compiling, partial(compile_mask, finite=True), mask)
            if table := await on(self._compiling, self._tables.table, finite.grammar, finite.prefill):
                return finite, table
        return await on(self._compiling, compile_mask, mask), None

    def _reader(self, mask: Mask, grammar: ReplyGrammar | None) -> Callable[[], CallReader] | None:
        if self._compiler is None:
            return None
        return partial(CallReader, self._compiler.format, mask.tools, grammar.prefill if grammar else "")

    def _diagnose(self, turn: Turn, plan: Plan | None) -> Diagnosis:
        if not (plan and self._planner):
            return Diagnosis("unavailable")
        if (earlier := self._planner.ledger.by_reply(turn.tenant, turn.compare_with or "")) is None:
            return Diagnosis("not_found")
        # Both vendors compare the prompts; an eviction is not a change, and only our own field tells of it.
        comparison = self._planner.compare(plan, earlier)
        miss = comparison.change(self._engine.limits.block)
        return Diagnosis("miss" if miss else "hit", miss, comparison.reusable)

    def _assess(self, plan: Plan | None, window: int | None) -> Health | None:
        if plan is None or self.sizes is None:
            return None
        briefed = [Message("system", (text,)) for text in plan.view.briefed.sections.values()]
        messages, tools = (*plan.view.told.system, *briefed, *plan.lineage.history), plan.view.known.values()
        return assess(messages, tools, len(plan.tokens), window or self.longest, self.sizes)

    def _record(
        self, request: GenerationRequest, plan: Plan | None, job: Job, made: Generation, end: End, health: Any
    ) -> Report:
        """Tells the ledger and the inspector of a run. `health` is the future of `_assess`."""
        run, planner, is_shown = request.run, self._planner, self._config.inspector.prompts
        run.first_token_at, report = made.first_token_at, Report(job.hints.conversation, None, ())
        if is_shown and planner and not plan:
            run.snapshot = PromptSnapshot([TokenSpan(array("I", made.prompt))], [])
        if not (plan and planner) or job.turn.aside:
            return report
        try:
            report = replace(report, miss=planner.miss(plan, end.usage.cached))
            for index, ending in enumerate(end.endings):
                whole = ending.reason != "length" and not isinstance(ending.stop, str)
                tokens = [] if job.turn.prewarm else made.generated[index]
                tokens = self._ended(plan, tokens) if made.interrupted else tokens
                reply_id, cached = request.caller.reply_id, end.usage.cached
                outcome = Outcome(reply_id, ending.message, tokens, whole, cached, ending.issued)
                planner.record(plan, outcome, TURN_SECONDS if job.hints.may_return else 0)
            report = replace(report, context=health.result())
            if is_shown:
                difference = planner.difference(plan, report.miss)
                run.snapshot = snapshot_of(plan, job.turn.briefing.text, difference)
        except Exception:
            logger.exception("Recording a turn failed")
            metrics.PLANNER_FAULTS.inc()
        return report


def _plainly(turn: Turn, reason: str) -> tuple[Change, ...]:
    return (*inlined(turn).changes, Change(ChangeKind.SERVED_PLAINLY, reason))


def _unplannable(turn: Turn) -> str:
    """The place of something that only vLLM can turn into a prompt."""
    places = [message.where for message in turn.messages if message.media]
    places += [field for field in _OWN_PROMPT if turn.sampling.get(field)]
    return places[0] if places else ""


def _answer_schema(turn: Turn, mask: Mask) -> Json | None:
    """What `response_format` demands of a reply that makes no call."""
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
    if mask.tools:
        raise RequestError(
            "with tools, the reply's format must be a JSON schema or json_object", "response_format"
        )
    return {}


def _violations(end: End, grammar: ReplyGrammar | None) -> list[Change]:
    """A bound that the grammar had to relax is checked here."""
    unchecked = grammar.unchecked if grammar else {}
    calls = [call for ending in end.endings for call in ending.message.calls if call.name in unchecked]
    found = [(one.name, violation(one.arguments, unchecked[one.name], unchecked[one.name])) for one in calls]
    return [Change(ChangeKind.SCHEMA_VIOLATED, f"{name}: {problem}") for name, problem in found if problem]
