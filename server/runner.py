"""One run of the model: plan, compile, generate, record."""

import logging
from array import array
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial

from warmline.scheduler.hints import Hints
from warmline.scheduler.leases import TURN_SECONDS
from warmline.server import metrics
from warmline.server.backend import Order, PromptMismatch
from warmline.server.config import Config
from warmline.server.context.health import Health, assess
from warmline.server.context.sizes import Sizes
from warmline.server.engine.generation import Engine, Job
from warmline.server.engine.tap import Brake, Tap
from warmline.server.hinting import hints_for
from warmline.server.inspector.run import Run
from warmline.server.inspector.sight import Sight, Stretch, sight_of
from warmline.server.masking.compiler import MaskCompiler, ReplyGrammar
from warmline.server.masking.policy import Mask
from warmline.server.masking.reader import CallReader
from warmline.server.masking.tables import TableBuilder
from warmline.server.masking.validation import violation
from warmline.server.planner import roles
from warmline.server.planner.briefing import inlined
from warmline.server.planner.planner import Outcome, Plan, Planner
from warmline.server.reply import Diagnosis, End, Event, Report, Start
from warmline.server.threads import on
from warmline.server.turn import Change, Json, Message, Refusal, Role, Turn

logger = logging.getLogger("vllm.warmline")

# Fields of vLLM's that ask it to make the prompt in its own way.
_RENDERS_ITSELF = (
    "chat_template",
    "echo",
    "truncate_prompt_tokens",
    "add_special_tokens",
    "return_prompt_text",
)


@dataclass(frozen=True)
class _Prepared:
    job: Job
    plan: Plan | None
    grammar: ReplyGrammar | None
    diagnosis: Diagnosis | None
    changes: tuple[Change, ...]
    health: Future[Health | None]
    run: Run


class Runner:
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

    async def start(self, order: Order) -> AsyncGenerator[Event, None]:
        plan, changes = await self._plan(order.turn, order.mask)
        plan = plan.in_place_of(order.uncut) if plan and order.uncut else plan
        try:
            return await self._start(order, plan, changes)
        except PromptMismatch as mismatch:
            logger.error("Serving the plain rendering: %s", mismatch)
            metrics.PLANNER_FAULTS.inc()
            return await self._start(order, None, _plainly(order.turn, "planner"))

    async def _start(
        self, order: Order, plan: Plan | None, changes: tuple[Change, ...]
    ) -> AsyncGenerator[Event, None]:
        turn, mask = order.turn, order.mask
        grammar, table = await self._compile(turn, mask, plan)
        job = Job(
            turn=turn if plan else self._as_stock(turn),
            mask=mask,
            tokens=plan.tokens.tolist() if plan else None,
            hints=hints_for(turn, plan, grammar, self._compiler, self._engine.think_tags or ()),
            reader=self._reader(mask, grammar),
            brake=Brake(order.inbox, partial(self._is_safe, mask)) if order.inbox else None,
            table=table,
        )
        if order.inbox:
            order.inbox.answer_to(job.hints.conversation)
        diagnosis = await on(self._planning, self._diagnose, turn, plan) if turn.compare_with else None
        # It is assessed while the engine works.
        health = self._planning.submit(self._assess, plan, order.window or self.longest)
        tap, run = self._engine.tap(job), order.run
        run.conversation, run.has_begun = job.hints.conversation, tap.has_begun
        run.tokens, run.continues = len(plan.tokens) if plan else None, bool(job.hints.continues)
        run.defined = tuple(
            dict.fromkeys([*(plan.view.known if plan else ()), *(t.name for t in turn.tools)])
        )
        events = await self._engine.start(job, tap, order.caller.request)
        if grammar:
            metrics.MASKS.labels("device" if table else "host").inc()
        prepared = _Prepared(job, plan, grammar, diagnosis, changes, health, run)
        return self._finish(events, tap, prepared, order.caller.reply_id)

    async def forget(self, tenant: str, conversation: str) -> bool:
        """Releases its leases too. False if the ledger didn't know it."""
        await self._engine.release(tenant, conversation)
        return bool(
            self._planner and await on(self._planning, self._planner.ledger.forget, tenant, conversation)
        )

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
        return (
            len(plan.tokens)
            if plan
            else await self._engine.count(Job(inlined(turn), mask, None, Hints(), None))
        )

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
            except Refusal:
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
                raise Refusal(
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
        needs_host = (
            answer is not None or turn.sampling.get("stop_token_ids") or any(t.strict for t in mask.tools)
        )
        if self._tables and not needs_host:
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

    def _assess(self, plan: Plan | None, window: int) -> Health | None:
        if plan is None or self.sizes is None:
            return None
        briefed = [Message("system", (text,)) for text in plan.view.briefed.sections.values()]
        messages = (*plan.view.told.system, *briefed, *plan.lineage.history)
        return assess(messages, plan.view.known.values(), len(plan.tokens), window, self.sizes)

    async def _finish(
        self, events: AsyncGenerator[Event, None], tap: Tap, prepared: _Prepared, reply_id: str
    ) -> AsyncGenerator[Event, None]:
        async with aclosing(events):
            async for event in events:
                if isinstance(event, Start):
                    event = replace(event, diagnosis=prepared.diagnosis)
                elif isinstance(event, End):
                    # Recorded before the client hears of the end, since its next turn may follow at once.
                    event = replace(
                        event, report=await on(self._planning, self._record, prepared, event, tap, reply_id)
                    )
                yield event

    def _record(self, prepared: _Prepared, end: End, tap: Tap, reply_id: str) -> Report:
        plan, miss, health = prepared.plan, None, None
        changes = (*prepared.changes, *_violations(end, prepared.grammar))
        prepared.run.first_token_at = tap.first_token_at
        is_shown = self._planner and self._config.inspector.prompts
        if is_shown and not plan:
            prepared.run.sight = Sight([Stretch(array("I", tap.prompt))], [])
        if plan and self._planner and not prepared.job.turn.aside:
            try:
                miss = self._planner.miss(plan, end.usage.cached)
                for index, ending in enumerate(end.endings):
                    whole = ending.reason != "length" and not isinstance(ending.stop, str)
                    generated = [] if prepared.job.turn.prewarm else tap.generated[index]
                    generated = self._ended(plan, generated) if tap.interrupted else generated
                    outcome = Outcome(
                        reply_id, ending.message, generated, whole, end.usage.cached, ending.issued
                    )
                    self._planner.record(plan, outcome, TURN_SECONDS if prepared.job.hints.may_return else 0)
                health = prepared.health.result()
                if is_shown:
                    difference = self._planner.difference(plan, miss)
                    prepared.run.sight = sight_of(plan, prepared.job.turn.briefing.text, difference)
            except Exception:
                logger.exception("Recording a turn failed")
                metrics.PLANNER_FAULTS.inc()
        report = Report(prepared.job.hints.conversation, miss, changes, health)
        metrics.count(report, end.usage)
        return report


def _plainly(turn: Turn, reason: str) -> tuple[Change, ...]:
    return (*inlined(turn).changes, Change("served_plainly", reason))


def _unplannable(turn: Turn) -> str:
    """The place of something that only vLLM can turn into a prompt."""
    places = [message.where for message in turn.messages if message.media]
    places += [field for field in _RENDERS_ITSELF if turn.sampling.get(field)]
    return places[0] if places else ""


def _answer_schema(turn: Turn, mask: Mask) -> Json | None:
    """What `response_format` demands of a reply that makes no call."""
    if mask.tools and turn.sampling.get("use_beam_search"):
        raise Refusal("beam search can't be used with tools", "use_beam_search")
    match turn.sampling.get("response_format"), turn.sampling.get("structured_outputs"):
        case ((None | {"type": "text"}), None):
            return None
        case ({"type": "json_schema", "json_schema": {"schema": dict(schema)}}, None) | (
            None,
            {"json": dict(schema)},
        ):
            return schema
        case {"type": "json_object"}, None:
            return {"type": "object"}
    if mask.tools:
        raise Refusal(
            "with tools, the reply's format must be a JSON schema or json_object", "response_format"
        )
    return {}


def _violations(end: End, grammar: ReplyGrammar | None) -> list[Change]:
    """A bound that the grammar had to relax is checked here."""
    unchecked = grammar.unchecked if grammar else {}
    calls = [call for ending in end.endings for call in ending.message.calls if call.name in unchecked]
    found = [
        (call.name, violation(call.arguments, unchecked[call.name], unchecked[call.name])) for call in calls
    ]
    return [Change("schema_violated", f"{name}: {problem}") for name, problem in found if problem]
