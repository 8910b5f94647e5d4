"""A request's whole way: mask, reduce, run the model, and run it again after each call to our own tools."""

import logging
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from warmline.server import metrics
from warmline.server.config import Config, Options
from warmline.server.context.budget import budget_for
from warmline.server.context.sizes import MEDIA_TOKENS
from warmline.server.context.store import Store, StoreError
from warmline.server.context.window import Measured, Question, Window
from warmline.server.joining import Joined
from warmline.server.masking.policy import Mask, resolve
from warmline.server.planner.planner import Plan
from warmline.server.reply import Compacted, End, Event, Pending, Start, Usage
from warmline.server.runner import Runner, on
from warmline.server.turn import Change, Message, Refusal, TooLong, Turn

logger = logging.getLogger("vllm.warmline")


class Service:
    def __init__(self, runner: Runner, config: Config, store: Store) -> None:
        self._runner, self._config, self._store = runner, config, store
        self._reducing = ThreadPoolExecutor(1)

    async def serve(
        self, turn: Turn, options: Options, reply_id: str, request: Any
    ) -> AsyncGenerator[Event, None]:
        """Raises `Refusal` before anything is sent, wherever that can be known."""
        turn, mask = self._settle(turn, options)
        scale = _Scale(self._runner)
        if (window := await self._open(turn, mask, options, scale)) is None:
            return await self._runner.start(turn, mask, reply_id, request, self._runner.longest)
        events = self._steps(turn, window, scale, reply_id, request)
        await anext(events)  # as far as the first `Pending`
        return events

    async def _steps(
        self, turn: Turn, window: Window, scale: "_Scale", reply_id: str, request: Any
    ) -> AsyncGenerator[Event, None]:
        reply, goes_on = Joined(turn, window.is_ours), True
        while goes_on:
            while question := await on(self._reducing, window.fit):
                yield Pending()  # a summary is slow, and a stream needs its heartbeats
                answer = await self._ask(question, reply, reply_id, request)
                await on(self._reducing, window.summarise, question, answer)
            handed = [Compacted(window.handed_over)] * (window.budget.hands_over and reply.has_only_summaries)
            if handed and turn.edits.summarising and turn.edits.summarising.pause:
                reply.pause(scale.conversation or turn.conversation)
                yield Start(reply.usage)
                yield handed[0]
                break

            shown, mask = await on(self._reducing, window.shown)
            uncut = scale.restart()
            events = await self._runner.start(
                reply.limited(shown),
                mask,
                reply_id,
                request,
                window.budget.window,
                uncut if window.was_cut else None,
            )
            async with aclosing(events):
                yield Pending()
                async for event in events:
                    for sent in reply.add(event, handed):
                        yield sent
            goes_on = await on(self._reducing, window.step, reply.last) and reply.may_go_on
        end = reply.end()
        yield await on(self._reducing, _closed, window, end)

    async def count(self, turn: Turn, options: Options) -> tuple[int, int]:
        """The prompt's tokens, with the cuts that are made or due and without. No summary is written."""
        turn, mask = self._settle(turn, options)
        whole = await self._runner.count(turn, mask)
        if (window := await self._open(turn, mask, options, _Scale(self._runner), counting=True)) is None:
            return whole, whole
        await on(self._reducing, window.fit)
        return await self._runner.count(*await on(self._reducing, window.shown)), whole

    async def stored(self, tenant: str, reference: str) -> str:
        try:
            text = await on(self._reducing, self._store.get, tenant, reference)
        except StoreError as error:
            raise Refusal(str(error), status=503) from None
        if text is None:
            raise Refusal(f"nothing is stored as {reference[:80]!r}. It may have expired.", status=404)
        return text

    def _settle(self, turn: Turn, options: Options) -> tuple[Turn, Mask]:
        """The mask follows the client's whole history, so a cut doesn't move a state machine."""
        turn = replace(turn, prefix=options.prefix or self._config.prefix)
        if self._runner.sizes is None and (options.context or turn.edits.clearing or turn.edits.summarising):
            if turn.edits.summarising and turn.edits.summarising.now:
                raise Refusal("this model has no Jinja chat template, so its context can't be summarised")
            turn = replace(turn, changes=(*turn.changes, Change("context_not_reduced", "model")))
        return turn, resolve(turn, options.tools, self._config)

    async def _open(
        self, turn: Turn, mask: Mask, options: Options, scale: "_Scale", counting: bool = False
    ) -> Window | None:
        """None if nothing asks for a reduction."""
        runner, sizes = self._runner, self._runner.sizes
        budget = budget_for(options.context, self._config.context, turn.edits, runner.longest)
        is_resumed = any(message.change for message in turn.history[:1])  # from a summary that we handed over
        if (
            sizes is None
            or not turn.history
            or not (budget.reduces or turn.edits.thinking_turns or is_resumed)
        ):
            return None
        return await on(
            self._reducing,
            lambda: Window(
                turn,
                mask,
                budget,
                self._store,
                sizes,
                scale.measure,
                can_call=runner.can_call,
                counting=counting,
            ),
        )

    async def _ask(self, question: Question, reply: Joined, reply_id: str, request: Any) -> str:
        runner, usage, message = self._runner, Usage(), Message("assistant")
        try:
            events = await runner.start(question.turn, question.mask, reply_id, request, runner.longest)
            async with aclosing(events):
                (end,) = [event async for event in events if isinstance(event, End)]
            usage, message = end.usage, end.endings[0].message
        except Refusal as refusal:
            if refusal.status != 400:  # the request itself would fare no better
                raise
            logger.warning("The engine refused to write a summary: %s", refusal)
        reply.add_summary(usage)
        return message.text or message.reasoning


class _Scale:
    """Measures one request's windows by planning them. The first plan is that of the uncut window."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._first: Plan | None = None

    @property
    def conversation(self) -> str:
        return self._first.conversation if self._first else ""

    def measure(self, turn: Turn, mask: Mask) -> Measured:
        images = sum("text" not in part for message in turn.messages for part in message.media)
        if images:
            turn = replace(turn, messages=tuple(replace(message, media=()) for message in turn.messages))
        try:
            plan = self._runner.draft(turn, mask)
        except TooLong as error:
            return Measured(error.tokens)
        self._first = self._first or plan
        return Measured(len(plan.tokens) + MEDIA_TOKENS * images, plan.loses_history)

    def restart(self) -> Plan | None:
        first, self._first = self._first, None
        return first


def _closed(window: Window, end: End) -> End:
    window.close(end.endings[0].message)
    for problem in window.problems:
        metrics.REDUCTION_FAULTS.labels(problem.kind).inc()
    report = end.report and replace(
        end.report, changes=tuple(dict.fromkeys([*end.report.changes, *window.problems]))
    )
    return replace(end, report=report, tally=window.tally())
