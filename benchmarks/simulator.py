"""Runs traces through a scheduler on a virtual clock. Hits are real; times are a model."""

import heapq
import random
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from vllm.v1.core.sched.scheduler import Scheduler

from warmline.benchmarks.tiers import Disk, Link, with_tiers
from warmline.benchmarks.traces import Setup, Trace, TraceTurn
from warmline.benchmarks.weightless import attention, make_request, make_scheduler, sampled
from warmline.scheduler import versions
from warmline.scheduler.adapter import WarmlineScheduler
from warmline.scheduler.drafts import drafts_for
from warmline.scheduler.hints import Hints

# That a drafted token is right, if those before it were. Seven drafts then make the 2.15 tokens a step that
# drafts from a request's own text made on coding agents' replies.
_ACCEPTED = 0.537
_CUE = 5  # tokens that ask for the reply, at a prompt's end
_POLL_S = 0.002  # for a step that only tends to the connector


class LongestPrefixFirst(Scheduler):
    """A baseline scheduler, which sorts its queue by cached tokens whenever a request comes or goes."""

    _sorted = (0, 0)
    window: int | None = None  # requests at the head of the queue that are sorted
    least_usage = 0.0

    def schedule(self) -> Any:
        state, manager = (len(self.requests), len(self.waiting)), self.kv_cache_manager
        if (state != self._sorted or self.finished_req_ids) and manager.usage >= self.least_usage:
            find, order = manager.coordinator.find_longest_cache_hit, list(self.waiting)
            order[: self.window] = sorted(
                order[: self.window], key=lambda one: -find(one.block_hashes, one.num_tokens - 1)[1]
            )
            self.waiting.clear()
            self.waiting.extend(order)
            self._sorted = state
        return super().schedule()


class CacheAware(LongestPrefixFirst):
    """The rule of vLLM 0.36's `cache_aware_admission_window`, so that it runs on either release."""

    least_usage = 0.5


class TracedWarmline(WarmlineScheduler):
    """Our scheduler for traces, which say that a reply called a tool, but not which."""

    def _called_tool(self, request: Any, hints: Hints) -> str:
        return "tool" if request.calls else ""


SCHEDULERS = {
    "stock": Scheduler,
    "longest_prefix": LongestPrefixFirst,
    "cache_aware": CacheAware,
    "warmline": TracedWarmline,
}


class Simulation:
    """One run of traces through a scheduler, on a virtual clock."""

    def __init__(self, traces: Sequence[Trace], setup: Setup) -> None:
        self._traces, self._setup = traces, setup
        self.now = 0.0
        kind: Any = SCHEDULERS[setup.policy]
        if setup.policy == "warmline":
            kind = partial(kind, settings=setup.settings, clock=lambda: self.now)
        hardware, is_ours = setup.hardware, setup.policy == "warmline"
        page = self._page = hardware.page(setup.block)
        self._unit = setup.block if is_ours or setup.fine_hits else page
        self._disk = Disk(setup.disk_tokens // page, hardware.load_s(page, True), self)
        if setup.cpu_tokens:
            disk = self._disk if setup.disk_tokens else None
            kind = partial(with_tiers, kind, setup.cpu_tokens // page, is_ours, disk)
        layers = [attention(page), *[versions.recurrent_layer(page)] * hardware.state_groups]
        options = {"max_num_seqs": setup.requests, "long_prefill_token_threshold": setup.chunk}
        self._scheduler = make_scheduler(
            kind,
            layers,
            setup.kv_tokens // page,
            setup.step_tokens,
            self._unit * (self._unit < page),
            **options,
        )
        self._draw = random.Random(0)
        if setup.window:
            self._scheduler.window = setup.window
        self._link = Link(hardware.load_s(page))
        self._due: list[tuple[float, int, int, float]] = []  # when, trace, turn, and since when it has waited
        self._active: dict[str, tuple[int, int]] = {}
        self._unanswered: dict[str, float] = {}
        self._unbegun = deque(range(len(traces)))
        self._outside: deque[tuple[int, float]] = deque()
        self._inside = 0
        self._waits: list[float] = []
        self._prefilled = self._turns = 0
        self._turns_an_hour: float | None = None  # until the first place stays empty

    def run(self) -> dict[str, float]:
        for _ in range(self._setup.conversations):
            self._begin()
        while self._due or self._active:
            while self._due and self._due[0][0] <= self.now:
                self._send(*heapq.heappop(self._due)[1:])
            if self._active or self._scheduler.has_requests():
                self._step()
            else:
                self.now = self._due[0][0]
        p50, p99, worst = np.percentile(self._waits, [50, 99, 100]).round(2).tolist()
        return {
            "makespan_s": round(self.now, 1),
            "turns_an_hour": round(self._turns_an_hour or 0),
            "prefill_tokens": self._prefilled,
            "loaded_tokens": self._link.loaded_blocks * self._page,
            "ttft_p50_s": p50,
            "ttft_p99_s": p99,
            "ttft_max_s": worst,
        }

    def _begin(self) -> None:
        if self._unbegun:
            self._outside.append((self._unbegun.popleft(), self.now))
        if self._outside and self._inside < (self._setup.cap or len(self._traces)):
            number, since = self._outside.popleft()
            self._inside += 1
            start = self._start_of(number)
            heapq.heappush(self._due, (start, number, 0, since + start - self.now))

    def _start_of(self, number: int) -> float:
        return self.now

    def _hashes(self, number: int, turn: TraceTurn) -> list[bytes]:
        return turn.hashes

    def _answered(self, request: Any, wait: float) -> None:
        self._waits.append(wait)

    def _send(self, number: int, index: int, since: float) -> None:
        turn, name = self._traces[number][index], f"{number}/{index}"
        hashes, hints = self._hashes(number, turn), self._hints(number, index)
        each = self._unit // self._setup.block
        request = make_request(name, turn.prompt, turn.output, hashes[each - 1 :: each], self._unit, hints)
        request.calls = turn.calls
        self._active[name], self._unanswered[name] = (number, index), since
        self._scheduler.add_request(request)

    def _hints(self, number: int, index: int) -> Hints:
        """What the front end would send. None of it looks ahead."""
        trace = self._traces[number]

        def lease(turn: int) -> str:
            return f"turn {number}/{turn}"  # not its request's id, which names a lease too

        def rival(turn: int) -> str:
            return lease(turn - 1) if turn and trace[turn].parent != turn - 1 else ""

        parent = trace[index].parent
        return Hints(
            conversation=str(number),
            lease=lease(index),
            may_return=True,
            continues="" if parent is None else lease(parent),
            history_tokens=0 if parent is None else trace[parent].prompt,
            rival=rival(index),
            supersedes="" if parent is None else rival(parent),
            checkpoints=[trace[index].shared, trace[index].prompt - _CUE],
        )

    def _step(self) -> None:
        scheduler = self._scheduler
        step = scheduler.schedule()
        requests = [scheduler.requests[name] for name in step.num_scheduled_tokens]
        self.now = self._link.begin(step, self.now)
        if not requests and not step.preempted_req_ids:  # all are held: nothing changes for a while
            events = (queue[0][0] for queue in (self._due, self._link.jobs, self._disk.jobs) if queue)
            self.now = max(self.now, min([self.now + (_POLL_S if scheduler.connector else 0.1), *events]))
        else:
            self.now += self._seconds(requests, step)
        output = sampled(scheduler, step)
        output.kv_connector_output = self._link.finished(self.now)
        for at, name in enumerate(step.num_scheduled_tokens):
            for _ in step.scheduled_spec_decode_tokens.get(name, ()):
                if self._draw.random() >= _ACCEPTED:
                    break
                output.sampled_token_ids[at].append(0)
        scheduler.update_from_output(step, output)
        if self._setup.speculates and requests:
            self._draft(requests)
        for request in requests:
            if request.num_output_tokens and request.request_id in self._unanswered:
                self._answered(request, self.now - self._unanswered.pop(request.request_id))
            if request.is_finished():
                self._finish(request)

    def _draft(self, requests: Sequence[Any]) -> None:
        """Stock vLLM goes by the batch alone."""
        context = sum(request.num_computed_tokens for request in requests)
        drafts = drafts_for(len(requests), context if self._setup.policy == "warmline" else 0)
        for request in requests:
            if not request.is_prefill_chunk:
                request.spec_token_ids = [0] * drafts

    def _seconds(self, requests: Sequence[Any], step: Any) -> float:
        spans, drafted = [], step.scheduled_spec_decode_tokens
        for request in requests:
            end = request.num_computed_tokens
            start = end - step.num_scheduled_tokens[request.request_id]
            if (end - start > 1 and request.request_id not in drafted) or end <= request.num_prompt_tokens:
                self._prefilled += end - start
            spans.append((start, end))
        return self._setup.hardware.step_s(spans, max(map(len, drafted.values()), default=0))

    def _finish(self, request: Any) -> None:
        number, index = self._active.pop(request.request_id)
        self._turns += 1
        if index + 1 < len(self._traces[number]):
            due = self.now + self._traces[number][index + 1].pause_s
            heapq.heappush(self._due, (due, number, index + 1, due))
        else:
            if not self._unbegun and self._turns_an_hour is None:
                self._turns_an_hour = 3600 * self._turns / self.now
            self._inside -= 1
            self._begin()
