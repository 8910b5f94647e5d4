"""A request's whole way: route, mask, reduce, run the model, and run it again after a step or a steer."""

import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from warmline.server import metrics
from warmline.server.backends.backend import Backend, Caller, GenerationRequest, begun, finish
from warmline.server.backends.local import LocalBackend
from warmline.server.changes import Change, ChangeKind
from warmline.server.config import Config, Options
from warmline.server.context.briefing import briefed
from warmline.server.context.budget import budget_for
from warmline.server.context.definitions import FORK
from warmline.server.context.store import Store
from warmline.server.context.tools import ServerTools
from warmline.server.context.window import Question, Window
from warmline.server.context.workspace.files import Workspaces
from warmline.server.context.workspace.visible import VisibleFiles
from warmline.server.database import StoreError
from warmline.server.inspector.records import Records
from warmline.server.masking.policy import Mask, resolve
from warmline.server.rendering.results import paired
from warmline.server.reply import Compacted, End, Event, Iteration, Pending, Start, Usage
from warmline.server.serving.accumulator import ReplyAccumulator
from warmline.server.serving.conversations import Conversations
from warmline.server.serving.counter import measured
from warmline.server.serving.fork_points import ForkPoint, ForkPoints
from warmline.server.serving.forks import Forks
from warmline.server.serving.observing import observe
from warmline.server.serving.routing import Router
from warmline.server.threads import TenantThreads
from warmline.server.timeline import Timeline
from warmline.server.turn import Message, RequestError, Turn

logger = logging.getLogger("vllm.warmline")

T = TypeVar("T")


class Service:
    """Serves turns, whichever protocol they came in. `_way` shows how."""

    def __init__(self, local: LocalBackend, config: Config, store: Store, workspaces: Workspaces) -> None:
        self._local, self._config, self.store, self.workspaces = local, config, store, workspaces
        self._storing, self.sizes = TenantThreads(), local.sizes
        self._router = Router(config, local, store)
        self._in_store: dict[str, bool] = {}  # by tenant; the plain requests of the others skip the store
        self.records = Records(config.inspector)
        local.on_cost, self.estimated = self.records.charge, local.recording.baseline.estimated
        metrics.TOKEN_S.set_function(self.records.token_s)
        self.fork_points = ForkPoints(config.planner.parents_mb << 20)
        self.conversations = Conversations(local, config.planner.ledger_mb, self.fork_points, self.records)
        self.inboxes = self.conversations.inboxes
        self.forks = Forks(self._router, self._storing)

    async def serve(self, turn: Turn, options: Options, caller: Caller) -> AsyncGenerator[Event, None]:
        """Raises `RequestError` before anything is sent, wherever that can be known."""
        return await begun(self._way(turn, options, caller))

    async def _way(self, turn: Turn, options: Options, caller: Caller) -> AsyncGenerator[Event, None]:
        # 1. Resolve its conversation, and settle where it runs and which tools it may call.
        timeline = caller.timeline
        with timeline.step("settle"):
            turn, hashes = await self.conversations.resolved(turn)
            timeline.conversation = turn.conversation.id
            turn, mask = await self._settle(turn, options)
        self.conversations.names.note(turn)
        backend, conversation = self._router.backend(turn), turn.conversation

        # 2. Recall what earlier turns cut from its history, and added.
        with timeline.step("recall"):
            window = await self._open(turn, mask, options)
        if window is None:
            request = GenerationRequest(paired(turn), mask, caller)
            async with aclosing(self._run(backend, request)) as events:
                async for event in events:
                    if isinstance(event, End):
                        self.conversations.served(hashes, request.after(event), caller.reply_id, event)
                        timeline.is_answered = True
                    yield event
            return

        reply = ReplyAccumulator(turn, window.is_ours)
        with self.inboxes.open(turn, caller.reply_id) as inbox:
            while True:
                # 3. Reduce it to its budget.
                while question := await self._fit(window, timeline):
                    yield Pending()  # a summary is slow, and a stream needs its heartbeats
                    with timeline.step("summary"):
                        summary = await self._ask(question, reply, caller)
                        await self._in(window, window.summarise, question, summary)
                hands_over = window.budget.hands_over and reply.has_only_summaries
                handed = [Compacted(window.handed_over)] if hands_over else []
                if handed and turn.edits.summarising and turn.edits.summarising.pause:
                    inbox.close()
                    reply.pause(conversation.id)
                    yield Start(reply.usage)
                    yield handed[0]
                    break

                # 4. Run the model. The local backend plans, compiles, generates and records.
                shown, mask = await self._in(window, window.shown)
                request = GenerationRequest(reply.limited(shown), mask, caller, window.budget.window, inbox)
                async with aclosing(self._run(backend, request, window)) as events:
                    async for event in events:
                        if isinstance(event, End):
                            window.follow(conversation := request.after(event))
                        for sent in reply.add(event, handed):
                            yield sent

                # 5. Run the calls that are ours, and take in what was steered. Either may need another run.
                point = ForkPoint(replace(shown, conversation=conversation), reply.last, window.tools)
                self.conversations.reached(turn, point)
                stepped = await self._step(window, reply, point, caller)
                is_ours = all(window.is_ours(call.name) for call in reply.last.calls)
                goes_on = reply.may_go_on and is_ours and (stepped or bool(inbox.waiting))
                if not goes_on:
                    inbox.close()
                if messages := inbox.take():
                    role = backend.interjecting_role(replace(turn, messages=window.messages))
                    self._in_store[turn.tenant] = True
                    await self.blocking(window.steer, messages, role, not goes_on, tenant=turn.tenant)
                if not goes_on:
                    break

        # 6. Keep what the next turn will need.
        end = reply.end()
        if self._router.has_aliases:
            self._router.remember(turn, end.endings[0].message)
        end = await self._in(window, _closed, window, end)
        self.conversations.served(hashes, conversation, caller.reply_id, end)
        timeline.is_answered = True
        yield end

    async def _fit(self, window: Window, timeline: Timeline) -> Question | None:
        with nullcontext() if window.is_plain else timeline.step("reduce"):
            return await self._in(window, window.fit)

    async def _run(
        self, backend: Backend, request: GenerationRequest, window: Window | None = None
    ) -> AsyncGenerator[Event, None]:
        """One run, of which the inspector hears."""
        turn, timeline = request.turn, request.caller.timeline
        with self.records.running(turn, request.run) as run, timeline.step("run") as span:
            run.reply_id, run.is_cut = request.caller.reply_id, bool(window and window.was_cut)
            async with aclosing(await backend.start(request)) as events:
                yield Pending()
                async for event in events:
                    if isinstance(event, End):
                        observe(run, event, turn.tenant, window, timeline, span)
                        self.records.add(run, turn, request.mask, event)
                    yield event

    async def _step(self, window: Window, reply: ReplyAccumulator, point: ForkPoint, caller: Caller) -> bool:
        """True if the reply called only our tools, and the model may go on from their results."""
        forked, ours = [], [call for call in reply.last.calls if window.is_ours(call.name)]
        with caller.timeline.step("tools") if ours else nullcontext():
            for call in ours:
                if call.name == FORK.name:
                    result, runs = await self.forks.answer(point, call, caller)
                    forked.append(result)
                    for usage in runs:
                        reply.add_aside(Iteration("fork", usage))
            return await self._in(window, window.step, reply.last, forked)

    async def count(self, turn: Turn, options: Options) -> tuple[int, int]:
        """The prompt's tokens, with the cuts that are made or due and without. No summary is written."""
        turn, _ = await self.conversations.resolved(turn)
        turn, mask = await self._settle(turn, options)
        whole = await self._local.count(plain := paired(turn), mask)
        if (window := await self._open(turn, mask, options, counting=True)) is None:
            return whole, whole
        await self._in(window, window.fit)
        shown = await self._in(window, window.shown)
        return whole if shown == (plain, mask) else await self._local.count(*shown), whole

    async def blocking(self, function: Callable[..., T], *args: Any, tenant: str = "", queue: str = "") -> T:
        """On one of the tenant's threads for the store and the workspaces."""
        try:
            return await self._storing.run(tenant, function, *args, queue=queue)
        except StoreError as error:
            raise RequestError(str(error), status=507) from None

    async def _in(self, window: Window, function: Callable[..., T], *args: Any) -> T:
        """A plain request never waits behind another's cut."""
        return (
            function(*args)
            if window.is_plain
            else await self.blocking(function, *args, tenant=window.tools.tenant, queue=window.queue)
        )

    async def _settle(self, turn: Turn, options: Options) -> tuple[Turn, Mask]:
        """The mask follows the client's whole history, so a cut doesn't move a state machine."""
        turn = replace(
            turn,
            prefix=options.prefix or self._config.prefix,
            volatile=tuple(options.volatile),
        )
        if self._router.has_aliases:
            turn = await self.blocking(self._router.settled, turn, tenant=turn.tenant)
        if name := self._config.workspace if options.workspace is None else options.workspace:
            turn = await self.blocking(briefed, turn, self._files(turn, name), tenant=turn.tenant)
        if self._router.backend(turn) is self._local:
            turn = await self._local.fitted(turn)
        if self._local.sizes is None:
            if name or options.fork_tool or (turn.edits.summarising and turn.edits.summarising.now):
                raise RequestError(
                    "this model's prompts can't be planned, which workspaces, forks and summaries need"
                )
            if options.context or turn.edits.clearing or turn.edits.summarising:
                turn = replace(turn, changes=(*turn.changes, Change(ChangeKind.CONTEXT_NOT_REDUCED, "model")))
        return turn, resolve(turn, options.tools, self._config)

    def _files(self, turn: Turn, workspace: str) -> VisibleFiles:
        return VisibleFiles(self.workspaces, turn.tenant, workspace, turn.end_user)

    async def _open(self, turn: Turn, mask: Mask, options: Options, counting: bool = False) -> Window | None:
        """None if the request can only be passed on."""
        if self._local.sizes is None or not turn.history:
            return None
        backend, config, name = self._router.backend(turn), self._config, turn.briefing.workspace
        budget = budget_for(options.context, config.context, turn.edits, backend.longest)
        tools = ServerTools(
            self.store,
            turn.tenant,
            self._local.sizes,
            limit=min(budget.settings.read_tokens, budget.window // 10),
            max_steps=budget.settings.max_steps,
            workspace=self._files(turn, name) if name else None,
            forks=config.fork_tool if options.fork_tool is None else options.fork_tool,
            can_call=backend.can_call,
        )
        window = Window(turn, mask, budget, tools, partial(measured, self._local), counting)
        known = self._in_store.get(turn.tenant)
        if known is None or (config.store.shared and not known):  # another replica may have written
            holds = await self._storing.run(turn.tenant, self.store.may_hold, turn.tenant)
            self._in_store[turn.tenant] = holds or self._in_store.get(turn.tenant, False)
        if not window.is_plain or (self._in_store[turn.tenant] and len(turn.history) > 1):
            await self.blocking(window.recall, tenant=turn.tenant)
        return window

    async def _ask(self, question: Question, reply: ReplyAccumulator, caller: Caller) -> str:
        usage, message = Usage(), Message("assistant")
        try:
            backend = self._router.for_summaries(question.turn)
            end = await finish(backend, GenerationRequest(question.turn, question.mask, caller))
            usage, message = end.usage, end.endings[0].message
        except RequestError as refusal:
            if refusal.status in (404, 503):  # the request itself would fare no better
                raise
            logger.warning("No summary was written: %s", refusal)
        reply.add_aside(Iteration("summary", usage))
        return message.text or message.reasoning


def _closed(window: Window, end: End) -> End:
    window.close(end.endings[0].message, end.endings[0].issued)
    for problem in window.problems:
        metrics.REDUCTION_FAULTS.labels(problem.kind).inc()
    added = *window.notices, *window.tools.written, *window.problems
    report = end.report and replace(end.report, changes=tuple(dict.fromkeys([*end.report.changes, *added])))
    return replace(end, report=report, tally=window.tally())
