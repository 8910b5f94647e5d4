"""A request's whole way: route, mask, reduce, run the model, and run it again after a step or a steer."""

import logging
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from warmline.server import metrics
from warmline.server.backend import Backend, Caller, Order, finish
from warmline.server.config import Config, Options
from warmline.server.context.budget import budget_for
from warmline.server.context.database import StoreError
from warmline.server.context.definitions import FORK
from warmline.server.context.store import Store
from warmline.server.context.tools import ServerTools
from warmline.server.context.window import Question, Window
from warmline.server.context.workspace.briefing import briefed
from warmline.server.context.workspace.files import Workspaces
from warmline.server.forks import Forks
from warmline.server.identity import Identities
from warmline.server.inspector.records import Records
from warmline.server.joining import Joined
from warmline.server.masking.policy import Mask, resolve
from warmline.server.parents import Parent, Parents
from warmline.server.reply import Compacted, End, Event, Iteration, Pending, Start, Usage
from warmline.server.routing import Router
from warmline.server.runner import Runner
from warmline.server.scale import Scale
from warmline.server.steering import Inbox, Inboxes
from warmline.server.threads import on
from warmline.server.turn import Change, Message, Refusal, Turn

logger = logging.getLogger("vllm.warmline")

T = TypeVar("T")


@dataclass(frozen=True)
class _Work:
    """What the runs of one request share."""

    turn: Turn
    window: Window
    scale: Scale
    backend: Backend
    reply: Joined
    caller: Caller


class Service:
    def __init__(self, runner: Runner, config: Config, store: Store, workspaces: Workspaces) -> None:
        self._runner, self._config, self.store, self.workspaces = runner, config, store, workspaces
        self._storing = ThreadPoolExecutor(1)
        self._router = Router(config, runner, store)
        self._in_store: dict[str, bool] = {}  # by tenant; the plain requests of the others skip the store
        self.identities, self.inboxes = Identities(), Inboxes()
        self.records = Records(config.inspector)
        self.parents = Parents(config.planner.parents_mb << 20)
        self.forks = Forks(self._router, self._storing)

    async def serve(self, turn: Turn, options: Options, caller: Caller) -> AsyncGenerator[Event, None]:
        """Raises `Refusal` before anything is sent, wherever that can be known."""
        turn, mask = await self._settle(turn, options)
        self.identities.claim(turn)
        backend, scale = self._router.backend(turn), Scale(self._runner)
        if (window := await self._open(turn, mask, options, scale)) is None:
            events = self._run(backend, Order(turn, mask, caller))
        else:
            events = self._runs(_Work(turn, window, scale, backend, Joined(turn, window.is_ours), caller))
        await anext(events)  # as far as the first `Pending`
        return events

    async def _runs(self, work: _Work) -> AsyncGenerator[Event, None]:
        turn, window, reply, goes_on = work.turn, work.window, work.reply, True
        with self.inboxes.open(turn, work.caller.reply_id) as inbox:
            while goes_on:
                while question := await self._in(window, window.fit):
                    yield Pending()  # a summary is slow, and a stream needs its heartbeats
                    await self.blocking(window.summarise, question, await self._ask(work, question))
                hands_over = window.budget.hands_over and reply.has_only_summaries
                handed = [Compacted(window.handed_over)] * hands_over
                if handed and turn.edits.summarising and turn.edits.summarising.pause:
                    inbox.close()
                    reply.pause(work.scale.conversation or turn.conversation)
                    yield Start(reply.usage)
                    yield handed[0]
                    break

                shown, mask = await self._in(window, window.shown)
                uncut = work.scale.restart()
                uncut = uncut if window.was_cut else None
                order = Order(reply.limited(shown), mask, work.caller, window.budget.window, uncut, inbox)
                async with aclosing(self._run(work.backend, order)) as events:
                    async for event in events:
                        for sent in reply.add(event, handed):
                            yield sent
                goes_on = await self._step(
                    work, Parent(reply.conversation, shown, reply.last, window.tools), inbox
                )
        end = reply.end()
        if self._router.has_aliases:
            await self.blocking(self._router.remember, turn, end.endings[0].message)
        yield await self._in(window, _closed, window, end)

    async def _run(self, backend: Backend, order: Order) -> AsyncGenerator[Event, None]:
        with self.records.running(order.turn) as run:
            async with aclosing(await backend.start(replace(order, run=run))) as events:
                yield Pending()
                async for event in events:
                    if isinstance(event, End):
                        self.identities.issue(order.turn.tenant, order.caller.reply_id, event)
                        self.records.add(run, order.turn, order.mask, event)
                    yield event

    async def _step(self, work: _Work, parent: Parent, inbox: Inbox) -> bool:
        """Runs the calls that are ours and takes in what was steered. True if the model is to run again."""
        window, reply, forked = work.window, work.reply, []
        self.parents.add(parent)
        for call in reply.last.calls:
            if call.name == FORK.name and window.is_ours(call.name):
                result, runs = await self.forks.answer(parent, call, work.caller)
                forked.append(result)
                for usage in runs:
                    reply.add_aside(Iteration("fork", usage))
        stepped = await self._in(window, window.step, reply.last, forked)
        is_ours = all(window.is_ours(call.name) for call in reply.last.calls)
        goes_on = reply.may_go_on and is_ours and (stepped or bool(inbox.waiting))
        if not goes_on:
            inbox.close()
        if messages := inbox.take():
            role = work.backend.interjecting_role(replace(work.turn, messages=window.messages))
            self._in_store[work.turn.tenant] = True
            await self.blocking(window.steer, messages, role, not goes_on)
        return goes_on

    async def count(self, turn: Turn, options: Options) -> tuple[int, int]:
        """The prompt's tokens, with the cuts that are made or due and without. No summary is written."""
        turn, mask = await self._settle(turn, options)
        whole = await self._runner.count(turn, mask)
        if (window := await self._open(turn, mask, options, Scale(self._runner), counting=True)) is None:
            return whole, whole
        await self._in(window, window.fit)
        shown = await self._in(window, window.shown)
        return whole if shown == (turn, mask) else await self._runner.count(*shown), whole

    async def forget(self, tenant: str, conversation: str) -> bool:
        """All that is in memory, and its leases. False if nothing was known of it."""
        if self.inboxes.find(tenant, conversation):
            raise Refusal(f"a reply is running for {conversation[:80]!r}", status=409)
        self.identities.forget(tenant, conversation)
        known = [self.records.forget(tenant, conversation), self.parents.forget(tenant, conversation)]
        return await self._runner.forget(tenant, conversation) or any(known)

    async def blocking(self, function: Callable[..., T], *args: Any) -> T:
        """On the thread of the store and the workspaces."""
        try:
            return await on(self._storing, function, *args)
        except StoreError as error:
            raise Refusal(str(error), status=507) from None

    async def _in(self, window: Window, function: Callable[..., T], *args: Any) -> T:
        """A plain request never waits behind another's cut."""
        return function(*args) if window.is_plain else await self.blocking(function, *args)

    async def _settle(self, turn: Turn, options: Options) -> tuple[Turn, Mask]:
        """The mask follows the client's whole history, so a cut doesn't move a state machine."""
        turn = replace(self.identities.identified(turn), prefix=options.prefix or self._config.prefix)
        if self._router.has_aliases:
            turn = await self.blocking(self._router.settled, turn)
        if name := self._config.workspace if options.workspace is None else options.workspace:
            turn = await self.blocking(briefed, turn, self.workspaces.get(turn.tenant, name))
        if self._runner.sizes is None:
            if name or options.fork_tool or (turn.edits.summarising and turn.edits.summarising.now):
                raise Refusal(
                    "this model has no Jinja chat template, which workspaces, forks and summaries need"
                )
            if options.context or turn.edits.clearing or turn.edits.summarising:
                turn = replace(turn, changes=(*turn.changes, Change("context_not_reduced", "model")))
        return turn, resolve(turn, options.tools, self._config)

    async def _open(
        self, turn: Turn, mask: Mask, options: Options, scale: Scale, counting: bool = False
    ) -> Window | None:
        """None if the request can only be passed on."""
        if self._runner.sizes is None or not turn.history:
            return None
        backend, config, name = self._router.backend(turn), self._config, turn.briefing.workspace
        budget = budget_for(options.context, config.context, turn.edits, backend.longest)
        tools = ServerTools(
            self.store,
            turn.tenant,
            self._runner.sizes,
            limit=min(budget.settings.read_tokens, budget.window // 10),
            max_steps=budget.settings.max_steps,
            workspace=self.workspaces.get(turn.tenant, name) if name else None,
            forks=config.fork_tool if options.fork_tool is None else options.fork_tool,
            can_call=backend.can_call,
        )
        window = Window(turn, mask, budget, tools, scale.measure, counting)
        if turn.tenant not in self._in_store:
            self._in_store.setdefault(turn.tenant, await on(self._storing, self.store.may_hold, turn.tenant))
        if not window.is_plain or (self._in_store[turn.tenant] and len(turn.history) > 1):
            await self.blocking(window.recall)
        return window

    async def _ask(self, work: _Work, question: Question) -> str:
        usage, message = Usage(), Message("assistant")
        try:
            end = await finish(
                self._router.for_summaries(work.turn), Order(question.turn, question.mask, work.caller)
            )
            usage, message = end.usage, end.endings[0].message
        except Refusal as refusal:
            if refusal.status in (404, 503):  # the request itself would fare no better
                raise
            logger.warning("No summary was written: %s", refusal)
        work.reply.add_aside(Iteration("summary", usage))
        return message.text or message.reasoning


def _closed(window: Window, end: End) -> End:
    window.close(end.endings[0].message, end.endings[0].issued)
    for problem in window.problems:
        metrics.REDUCTION_FAULTS.labels(problem.kind).inc()
    report = end.report and replace(
        end.report, changes=tuple(dict.fromkeys([*end.report.changes, *window.notices, *window.problems]))
    )
    return replace(end, report=report, tally=window.tally())
