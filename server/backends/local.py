"""One run of the model: plan, compile, generate, record."""

import asyncio
import logging
from array import array
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import Future
from contextlib import AsyncExitStack, aclosing, contextmanager, suppress
from dataclasses import replace
from functools import partial

from warmline.scheduler.hints import Hints
from warmline.server import metrics
from warmline.server.backends.backend import Caller, GenerationRequest, begun
from warmline.server.backends.engine import Engine, InterruptCheck, Job, PromptMismatch
from warmline.server.backends.hinting import hints_for, watching_thought
from warmline.server.backends.idle import IdleWork
from warmline.server.backends.media import with_usable_media
from warmline.server.backends.output import Output, Outputs
from warmline.server.backends.planners import Planners
from warmline.server.backends.recording import Assessment, Recording
from warmline.server.backends.room import Room
from warmline.server.changes import Change, ChangeKind
from warmline.server.config import Config
from warmline.server.context.sizes import Sizes
from warmline.server.masking.compiler import MaskCompiler
from warmline.server.masking.policy import NO_CALLS, Mask
from warmline.server.masking.tables import TableBuilder
from warmline.server.planner.briefing import inlined
from warmline.server.planner.miss import CUE_TOKENS, compare, shared_length
from warmline.server.planner.plan import Plan
from warmline.server.planner.planner import Planner
from warmline.server.planner.rewrites import NONE, Rewrites
from warmline.server.rendering import roles
from warmline.server.rendering.dropped import dropped
from warmline.server.rendering.effort import with_known_effort
from warmline.server.rendering.encoding import Unplannable
from warmline.server.reply import Diagnosis, End, Event, Gain, Pending, Start
from warmline.server.threads import TenantThreads
from warmline.server.turn import Message, RequestError, Role, Turn

logger = logging.getLogger("vllm.warmline")

# Fields of vLLM's that ask it to make the prompt in its own way.
_OWN_PROMPT = "chat_template echo truncate_prompt_tokens add_special_tokens return_prompt_text".split()
_OWN_PROMPT += ["mm_processor_kwargs", "media_io_kwargs"]
_FETCHED = 256 << 20  # characters of base64, for one request
_WORTH_PREFILLING = 512  # tokens that the next turn would lose
_ANSWER_TOKENS, _THOUGHT_TOKENS = 48, 512  # for a case of the measuring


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
        self._engine, self._config, self._planner, self._compiler = engine, config, planner, compiler
        self._outputs, self._idle = Outputs(engine, compiler, tables), IdleWork()
        self._planners = Planners(planner, config.planner.ledger_mb << 20) if planner else None
        self._planning = TenantThreads()
        self.sizes = Sizes(planner.encoder.count) if planner else None
        self.rewrites: dict[str, Rewrites] = {}  # that `auto` allows, by adapter; "" is the model itself
        self.room = Room()
        self.recording = Recording(engine, self._planners, self.sizes, config.inspector.prompts)
        # Hears of a tenant's work outside any turn.
        self.on_cost: Callable[[str, Gain], None] = lambda *_: None
        self.unrecorded = engine.unrecorded
        self.longest = engine.limits.context - 1
        self._shows_tools = planner is None or planner.traits.tools != "not shown"
        self.can_call = bool(planner and self._shows_tools and (compiler or engine.parses_calls))

    async def fitted(self, turn: Turn) -> Turn:
        """The turn with its images read, and with only the media and the effort that the model takes."""
        turn = with_usable_media(turn, self._engine.media_limits)
        if self._planner is None or self.sizes is None:
            return turn
        images, fetched, broken = {}, dict(turn.fetched), {}
        for url in dict.fromkeys(
            url for one in turn.history if one.media for url in one.urls if url and url not in turn.images
        ):
            try:
                if url not in fetched and (data := await self._engine.fetch(url)):
                    if len(data) + sum(map(len, fetched.values())) > _FETCHED:
                        raise RequestError(f"the request's links lead to over {_FETCHED * 3 >> 22} MB in all")
                    fetched[url] = data
                if image := await self._engine.image(fetched.get(url, url), turn.tenant):
                    images[url] = image
            except Exception as error:  # a decoder may raise anything
                if url in turn.messages[-1].urls:  # its sender can still mend it
                    raise
                broken[url] = str(error)[:200] or type(error).__name__
        self.sizes.note_images(images)
        turn = with_usable_media(turn, self._engine.media_limits, broken) if broken else turn
        turn = replace(turn, images={**turn.images, **images}, fetched=fetched) if images or fetched else turn
        return with_known_effort(turn, self._planner.traits.efforts)

    async def start(self, request: GenerationRequest) -> AsyncGenerator[Event, None]:
        request = replace(request, turn=await self.fitted(request.turn))
        with request.caller.timeline.step("plan"):
            plan, changes = await self._plan(request.turn, request.mask)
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
        if self._planner:
            is_kept = any(change.kind == ChangeKind.REASONING_KEPT for change in changes)
            changes += tuple(dropped(turn, self._planner.traits, is_kept))
        run.defined = tuple(
            dict.fromkeys([*(plan.view.known if plan else ()), *(one.name for one in turn.tools)])
        )
        sees_tools = bool(run.defined) and (self._shows_tools or self._compiler is not None)
        with request.caller.timeline.step("mask"):
            output = await self._outputs.of(turn, mask, await self._cue(turn, plan), sees_tools)
        job = self._job(request, plan, output)
        diagnosis = (
            await self._planning.run(turn.tenant, self._diagnose, turn, plan) if turn.compare_with else None
        )
        assessing = self._planning.of(turn.tenant).submit(
            self.recording.assess, plan, request.window or self.longest
        )
        proxy = self._engine.proxy(job)
        run.lease, run.has_begun = job.hints.lease, proxy.has_begun
        run.tokens, run.continues = len(plan.tokens) if plan else None, bool(job.hints.continues)
        with self._running(request, plan, job, assessing):
            async with aclosing(await self._engine.start(job, proxy, request.caller.request)) as events:
                if output.grammar:
                    metrics.MASKS.labels("device" if output.table else "host").inc()
                yield Pending()
                async for event in events:
                    if isinstance(event, Start):
                        event = replace(event, diagnosis=diagnosis)
                    elif isinstance(event, End):
                        # Recorded before the client hears of the end, since its next turn may follow at once.
                        with request.caller.timeline.step("record"):
                            seen = (
                                assessing.result()
                                if assessing.done()
                                else await asyncio.wrap_future(assessing)
                            )
                            event = await self._planning.run(
                                turn.tenant, self.recording.record, request, plan, job, proxy, event, seen
                            )
                        run.is_recorded = True
                        assert event.report
                        found = await self._outputs.violations(turn.tenant, output, event)
                        if proxy.looped:
                            where = f"it repeated a passage of {proxy.looped} tokens"
                            found.append(Change(ChangeKind.THOUGHT_ENDED, where))
                        report = replace(event.report, changes=(*changes, *found))
                        metrics.count(report, run.charged(event.usage), run.gain, turn.tenant)
                        if turn.aside:
                            self.on_cost(turn.tenant, run.gain)
                        self._look_ahead(plan, job, event)
                        event = replace(event, report=report)
                    yield event

    @contextmanager
    def _running(
        self, request: GenerationRequest, plan: Plan | None, job: Job, assessing: Future[Assessment]
    ) -> Iterator[None]:
        hints, run = job.hints, request.run
        with (
            self._idle.running((hints.tenant, hints.conversation)),
            self.room.running(hints, run.tokens or 0),
        ):
            try:
                yield
            except BaseException as cause:
                if plan and not (job.turn.aside or run.is_recorded):
                    assessing.add_done_callback(partial(self.recording.given_up, plan))
                    if plan.previous and not isinstance(cause, Exception):  # its client has left
                        request.caller.timeline.miss = compare(plan.previous, plan).change(
                            self._engine.limits.block
                        )
                raise

    def _job(self, request: GenerationRequest, plan: Plan | None, output: Output) -> Job:
        turn, inbox, planner = request.turn, request.inbox, self._planner
        may_stop = planner and partial(self._outputs.may_stop, request.mask, planner.encoder.decode)
        hints = hints_for(turn, plan, output.grammar, self._compiler, self._engine.think_tags or ())
        if planner and output.thoughts and self._config.mask.end_loops:
            hints = watching_thought(hints, output.thoughts(), planner.encoder.tokens)
        return Job(
            turn=turn if plan else self._as_stock(turn),
            mask=request.mask,
            tokens=plan.tokens if plan else None,
            hints=hints,
            reader=output.reader,
            check=InterruptCheck(inbox, may_stop) if inbox and may_stop else None,
            table=output.table,
            thoughts=output.thoughts,
            in_thought=output.in_thought,
            images=plan.images if plan and turn.images else (),
            stops=output.stops,
            trace=request.caller.timeline.headers(),
        )

    async def _cue(self, turn: Turn, plan: Plan | None) -> str:
        if plan:
            return plan.prompt.pieces[-1].text if plan.prompt.pieces else ""
        with suppress(RequestError):  # vLLM may still take it
            if self._planner and self._engine.think_tags:
                return await self._planning.run(turn.tenant, self._planner.cue, turn)
        return turn.messages[-1].text if turn.prefill else ""

    def _look_ahead(self, plan: Plan | None, job: Job, end: End) -> None:
        """After the reply that ends a tool loop, whose reasoning the next user message will drop."""
        turn, planner, reply = job.turn, self._planner, end.endings[0].message
        if not (plan and planner and self._config.planner.prefill_ahead) or turn.aside or turn.prewarm:
            return
        is_last = turn.messages[-1].role == "tool" and reply.text and not reply.calls
        if is_last and planner.traits.reasoning == "dropped at a new user message":
            after = turn.conversation.after(job.hints.lease, end.usage.prompt)
            following = replace(
                turn, messages=(*turn.messages, reply, Message("user", (".",))), conversation=after
            )
            work = partial(self._prefill, replace(job, turn=following, check=None, stops=None))
            self._idle.add((turn.tenant, job.hints.conversation), work)

    async def _prefill(self, earlier: Job) -> None:
        """Its blocks take the place of the earlier job's, under the same lease."""
        plan, _ = await self._plan(earlier.turn, earlier.mask, counting=True)
        if plan is None or len(plan.tokens) > self.longest:
            return
        if len(plan.tokens) - shared_length(plan.tokens, earlier.tokens or array("I")) < _WORTH_PREFILLING:
            return
        turn = earlier.turn.as_aside({"cache_salt": earlier.turn.sampling.get("cache_salt")})
        hints = Hints(turn.tenant, earlier.hints.conversation, earlier.hints.lease, may_return=True)
        hints = replace(hints, checkpoints=[*plan.checkpoints[:1], len(plan.tokens) - CUE_TOKENS])
        job = Job(
            replace(turn, prewarm=True),
            NO_CALLS,
            plan.tokens,
            hints,
            earlier.reader,
            images=plan.images,
        )
        async with aclosing(await self._engine.start(job, self._engine.proxy(job), None)) as events:
            (end,) = [event async for event in events if isinstance(event, End)]
        metrics.AHEAD.inc(computed := end.usage.prompt - end.usage.cached)
        metrics.gained(cost := Gain(planner=-computed), turn.tenant)
        self.on_cost(turn.tenant, cost)

    async def answer(self, plan: Plan, prefills: asyncio.Semaphore, adapter: str) -> Message:
        """A short, greedy reply of which nothing is counted or kept. `prefills` is held until it begins."""
        turn, mask, cue = plan.request.turn, plan.request.mask, plan.prompt.pieces[-1].text
        may_think = self._engine.think_tags and self._engine.think_tags[1] not in cue
        sampling = {"temperature": 0, "max_tokens": _ANSWER_TOKENS + _THOUGHT_TOKENS * bool(may_think)}
        turn = replace(turn.as_aside(sampling), stream=True, model=adapter)
        output = await self._outputs.of(turn, mask, cue, bool(plan.view.known))
        job = self._job(GenerationRequest(turn, mask, Caller("", None)), plan, output)
        job = replace(job, hints=replace(job.hints, continues="", is_probe=True, leaves_no_cache=True))
        async with AsyncExitStack() as stack:
            async with prefills:
                events = await self._engine.start(job, self._engine.proxy(job), None)
                await anext(await stack.enter_async_context(aclosing(events)))
            (end,) = [event async for event in events if isinstance(event, End)]
        return end.endings[0].message

    async def forget(self, tenant: str, conversation: str) -> bool:
        """Releases its leases too. False if the ledger didn't know it."""
        self._let_go(tenant, conversation)
        await self._engine.release(tenant, conversation)
        ledger = self._planner and self.planner_of(tenant).ledger
        return bool(ledger and await self._planning.run(tenant, ledger.forget, conversation))

    async def doubt(self, tenant: str, conversation: str) -> None:
        self._let_go(tenant, conversation)
        await self._engine.doubt(tenant, conversation)

    def _let_go(self, tenant: str, conversation: str) -> None:
        self._idle.drop((tenant, conversation))
        self.room.forget(tenant, conversation)

    def planner_of(self, tenant: str) -> Planner:
        assert self._planners
        return self._planners.planner(tenant)

    def interjecting_role(self, turn: Turn) -> Role:
        """At a user's message some templates drop the reasoning before it, and so lose the cache."""
        traits = self._planner and self._planner.traits
        drops = traits and traits.reasoning == "dropped at a new user message"
        is_kept = not drops or (traits and traits.reasoning_switch and turn.prefix == "stable")
        return "user" if is_kept or not any(message.reasoning for message in turn.messages) else "system"

    async def count(self, turn: Turn, mask: Mask) -> int:
        plan, _ = await self._plan(turn, mask, counting=True)
        job = Job(inlined(turn), mask, None, Hints(), None)
        return len(plan.tokens) if plan else await self._engine.count(job)

    def draft(self, turn: Turn, mask: Mask) -> Plan:
        """A plan of any length, from which nothing is learned. It blocks, so it is not for the event loop."""
        return self.planner_of(turn.tenant).plan(turn, mask, self._measured(turn), counting=True)

    async def _plan(
        self, turn: Turn, mask: Mask, counting: bool = False
    ) -> tuple[Plan | None, tuple[Change, ...]]:
        if self._planner is None:
            return None, _plainly(turn, "model")
        if field := next(filter(turn.sampling.get, _OWN_PROMPT), None):
            return None, _plainly(turn, field)
        try:
            make = partial(self.planner_of(turn.tenant).plan, counting=counting)
            plan = await self._planning.run(
                turn.tenant, make, turn, mask, self._measured(turn), queue=turn.queue
            )
            return plan, (*plan.request.turn.changes, *plan.changes)
        except Unplannable as place:
            return None, _plainly(turn, str(place))
        except RequestError:
            raise
        except Exception:  # a fault of ours costs speed, not the answer
            logger.exception("Planning failed; serving the plain rendering")
            metrics.PLANNER_FAULTS.inc()
            return None, _plainly(turn, "planner")

    def _measured(self, turn: Turn) -> Rewrites:
        """An adapter is another model, and so is one with new weights under the same name."""
        if turn.model not in self._engine.adapters:
            return self.rewrites.get("", NONE)
        return replace(self.rewrites.get(turn.model, NONE), weights=self._engine.weights.get(turn.model, ""))

    def _as_stock(self, turn: Turn) -> Turn:
        if self._planner is None:
            return turn
        return replace(turn, messages=tuple(roles.as_stock(inlined(turn).messages, self._planner.traits)))

    def _diagnose(self, turn: Turn, plan: Plan | None) -> Diagnosis:
        if not (plan and self._planner):
            return Diagnosis("unavailable")
        planner = self.planner_of(turn.tenant)
        if (earlier := planner.ledger.by_reply(turn.compare_with or "")) is None:
            return Diagnosis("not_found")
        # Both vendors compare the prompts; an eviction is not a change, and only our own field tells of it.
        comparison = compare(earlier, plan)
        miss = comparison.change(self._engine.limits.block)
        return Diagnosis("miss" if miss else "hit", miss, comparison.reusable)


def _plainly(turn: Turn, reason: str) -> tuple[Change, ...]:
    return (*inlined(turn).changes, Change(ChangeKind.SERVED_PLAINLY, reason))
