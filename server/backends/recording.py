"""What the ledger, the inspector and the metrics learn from a run of the local engine."""

import logging
import threading
from array import array
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from cachetools import TTLCache

from warmline.scheduler.leases import MAX_LEASES, TURN_SECONDS
from warmline.server import metrics
from warmline.server.backends.backend import GenerationRequest
from warmline.server.backends.engine import Engine, Generation, Job
from warmline.server.backends.planners import Planners
from warmline.server.context.health import assess
from warmline.server.context.sizes import Sizes
from warmline.server.inspector.gain import Baseline, Visit, gain_of
from warmline.server.inspector.snapshot import PromptSnapshot, snapshot_of
from warmline.server.planner.difference import difference
from warmline.server.planner.ledger import Opening, Written, beginning_of
from warmline.server.planner.miss import compare
from warmline.server.planner.plan import Plan
from warmline.server.planner.planner import Planner
from warmline.server.planner.stock import StockPrompt
from warmline.server.rendering.encoding import TokenSpan
from warmline.server.reply import CachedIn, End, Gain, Health, Report, Usage
from warmline.server.turn import Message, Turn, hashed

logger = logging.getLogger("vllm.warmline")


@dataclass(frozen=True)
class Assessment:
    """What can be worked out while the engine runs."""

    health: Health | None = None
    visit: Visit | None = None
    opening: Opening | None = None


class Recording:
    """The recorder of all tenants' runs. It is safe for several threads."""

    def __init__(
        self, engine: Engine, planners: Planners | None, sizes: Sizes | None, keeps_prompts: bool
    ) -> None:
        self._engine, self._planners, self._sizes = engine, planners, sizes
        self._keeps_prompts = keeps_prompts
        self.baseline, self._block = Baseline(engine.limits, sizes), engine.limits.block
        self._given_up: TTLCache[Hashable, tuple[int, int]] = TTLCache(MAX_LEASES, TURN_SECONDS)
        self._lock = threading.Lock()

    def assess(self, plan: Plan | None, window: int) -> Assessment:
        if not (plan and self._planners and self._sizes):
            return Assessment()
        briefed = [Message("system", (text,)) for text in plan.view.briefed.sections.values()]
        messages, tools = (
            (*plan.request.head.system, *briefed, *plan.request.history),
            plan.view.known.values(),
        )
        try:
            health = assess(messages, tools, len(plan.tokens), window, self._sizes)
            if (turn := plan.request.turn).aside:
                return Assessment(health)
            stock = self._planners.planner(turn.tenant).as_stock(plan)
            return Assessment(health, self._arrive(stock, turn), stock.opening)
        except Exception:  # a fault of ours costs no answer
            logger.exception("Assessing a turn failed")
            return Assessment()

    def given_up(self, plan: Plan, assessing: Future[Assessment]) -> None:
        """For a run that never ended. What it computed is charged to its retry."""
        if not assessing.cancelled() and (visit := assessing.result().visit):
            self.baseline.leave(visit, array("I"), 0)
            with self._lock:
                self._given_up.setdefault(_attempt(plan), visit.computed)

    def record(
        self,
        request: GenerationRequest,
        plan: Plan | None,
        job: Job,
        made: Generation,
        end: End,
        seen: Assessment,
    ) -> End:
        """Adds the run's report."""
        run, (ram, disk) = request.run, made.loaded
        planner = self._planners and self._planners.planner(job.turn.tenant)
        cached_in = CachedIn(end.usage.cached - ram - disk, ram, disk)
        report = Report(job.hints.conversation, None, (), cached_in=cached_in)
        run.first_token_at = made.first_token_at
        run.drafted, run.queue_s, run.prefill_s = made.drafted, made.queue_s, made.prefill_s
        if self._keeps_prompts and planner and not plan:
            run.snapshot = PromptSnapshot([TokenSpan(array("I", made.prompt))], [])
        if job.thoughts and planner:
            thought = sum(planner.encoder.count(one.message.reasoning) for one in end.endings)
            end = replace(end, usage=replace(end.usage, reasoning=min(thought, end.usage.output)))
        if job.turn.aside:  # no client asked for it
            run.gain = Gain(planner=end.usage.cached - end.usage.prompt)
            return replace(end, report=report)
        try:
            visit = seen.visit or self._arrive(
                StockPrompt(prompt := array("I", made.prompt), prompt), job.turn
            )
            self.baseline.leave(
                visit, array("I", () if job.turn.prewarm else made.generated[0]), made.queue_s
            )
            usage, modelled = self._with_attempts(plan, end.usage, visit.computed)
            if plan and planner:
                report = replace(report, miss=planner.miss(plan, usage.cached), context=seen.health)
                self._keep(planner, request, plan, job, made, end, seen.opening)
                if self._keeps_prompts:
                    diff = difference(plan, report.miss, planner.encoder.decode)
                    run.snapshot = snapshot_of(plan, job.turn.briefing.text, diff)
            if plan or not any(one.media for one in job.turn.messages):
                run.gain = gain_of(modelled, usage, report)
            run.redone = end.usage.cached - usage.cached
        except Exception:
            logger.exception("Recording a turn failed")
            metrics.PLANNER_FAULTS.inc()
        return replace(end, report=report)

    def _with_attempts(
        self, plan: Plan | None, usage: Usage, modelled: tuple[int, int]
    ) -> tuple[Usage, tuple[int, int]]:
        """With only as much cached as there was before any attempt that was given up."""
        with self._lock:
            if not (plan and (first := self._given_up.pop(_attempt(plan), None))):
                return usage, modelled
        shared = compare(plan.previous, plan).shared // self._block * self._block if plan.previous else 0
        return replace(usage, cached=min(usage.cached, max(shared, usage.prompt - first[1]))), first

    def _keep(
        self,
        planner: Planner,
        request: GenerationRequest,
        plan: Plan,
        job: Job,
        made: Generation,
        end: End,
        opening: Opening | None,
    ) -> None:
        assert self._planners
        replies = []
        for index, ending in enumerate(end.endings):
            whole = ending.reason != "length" and not isinstance(ending.stop, str)
            tokens = [] if job.turn.prewarm else made.generated[index]
            tokens = self._ended(planner, plan, tokens) if made.interrupted else tokens
            replies.append(Written(ending.message, array("I", tokens), whole and not job.turn.prefill))
        if request.run.is_cut:  # no later turn will go on from the longer windows
            planner.ledger.forget(job.hints.conversation)
        lease_s = TURN_SECONDS if job.hints.may_return else 0
        planner.record(
            plan,
            request.run.lease,
            request.caller.reply_id,
            replies,
            end.usage.cached,
            lease_s,
            opening,
        )
        self._planners.balance()

    def _ended(self, planner: Planner, plan: Plan, tokens: Sequence[int]) -> list[int]:
        """An interrupted reply's tokens as those of a whole one. The last, its stop token, is never read."""
        encoder = planner.encoder
        thinking = self._engine.thinking(plan.prompt.pieces[-1].text + encoder.decode(tokens))
        return [*tokens, *(encoder.tokens(thinking.end) if thinking and thinking.begun else ()), 0]

    def _arrive(self, stock: StockPrompt, turn: Turn) -> Visit:
        salt = hashed(
            turn.tenant, str(turn.sampling.get("cache_salt")), self._engine.weights.get(turn.model, "")
        )
        line = turn.conversation.secret if turn.cache_key else turn.conversation.id
        return self.baseline.arrive(stock, (turn.tenant, line), salt)


def _attempt(plan: Plan) -> Hashable:
    """The same for a request and its retry, even if its clock has moved on."""
    turn = plan.request.turn
    follows = (
        turn.conversation.previous.lease if turn.conversation.previous else beginning_of((), turn.history)
    )
    return turn.tenant, follows, len(turn.history)
