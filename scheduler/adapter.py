"""vLLM's scheduler with our policy in it. Methods with an underscore in vLLM are private there."""

import copy
import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import RequestStatus

from warmline.scheduler import versions
from warmline.scheduler.cache import Cache
from warmline.scheduler.gate import GatedManager
from warmline.scheduler.gauges import Gauges
from warmline.scheduler.hints import ACTION, DOUBT, EMPTY, INTERRUPTED, LOADED, LOOPED, RELEASE, Hints
from warmline.scheduler.loops import Loops
from warmline.scheduler.masks import Masks
from warmline.scheduler.pacing import Pacing
from warmline.scheduler.policy import Policy
from warmline.scheduler.prefix import CachedPrefix
from warmline.scheduler.queue import QueueAdapter
from warmline.scheduler.settings import Settings
from warmline.scheduler.states import States
from warmline.scheduler.tier import Tier
from warmline.scheduler.waiting import Lane, QueueEntry

_TIMED_PREFILL = 128  # tokens in a step from which its time says how fast prefill is
_RECOUNT_S = 2.0  # a count goes through every leased block


class WarmlineScheduler(Scheduler):
    """The class for `--scheduler-cls`. It becomes `AsyncWarmlineScheduler` where vLLM would be async."""

    def __new__(cls, vllm_config: Any, *args: Any, **kwargs: Any) -> "WarmlineScheduler":
        is_async = cls is WarmlineScheduler and vllm_config.scheduler_config.async_scheduling
        return object.__new__(AsyncWarmlineScheduler if is_async else cls)

    def __init__(
        self,
        vllm_config: Any,
        *args: Any,
        settings: Settings | None = None,
        clock: Callable[[], float] = time.monotonic,
        **kwargs: Any,
    ) -> None:
        super().__init__(vllm_config, *args, **kwargs)
        # With free white space, a model can fill a reply with it. vLLM's flag refuses its default backend.
        vllm_config.structured_outputs_config.disable_any_whitespace = True
        self._settings, self._clock = settings or Settings.from_environment(), clock
        self._cache = Cache(self.kv_cache_manager)
        self._tier = Tier.of(self.connector, self.kv_cache_manager)
        self.admission = Policy(self._cache, self.block_size, self._settings, self._tier)
        self._entries: dict[str, QueueEntry] = {}
        self._hints: dict[str, Hints] = {}
        self._unmarked: dict[str, list[tuple[int, float]]] = {}  # breakpoints that are not computed yet
        self._to_look_up: dict[str, int] = {}  # turns that a tier may have, with their tokens on the GPU
        self._saving: set[str] = set()  # requests that have ended, and are being copied to RAM
        self._loaded: dict[str, list[int]] = {}  # by request, its tokens from RAM and from disk
        self._let_in = ""  # the last cold request that went in among the warm turns
        self._warm_running: set[str] = set()
        self._interrupted: set[str] = set()  # requests whose abort is on its way, and which will go on
        self._masks: Masks | None = None
        self._loops = Loops(self.structured_output_manager, vllm_config)
        folder = self._settings.gauges  # an engine on another host doesn't have it
        self._gauges = Gauges(folder) if folder and folder.is_dir() else None
        self._last_output = self._now = clock()
        self._shielding = False  # warm turns are running or waiting
        self._is_full = False  # requests wait for room, while others decode
        self._shared = -math.inf, 0  # when the leased blocks that requests hold were counted, and how many
        self._pacing = Pacing(self, self._settings.prefill_chunk)

        self.waiting = QueueAdapter(self.admission.queue, self._entries)
        self._states = States(
            self, self._cache, self.admission.leases, bool(self._tier and self._tier.needs_whole_blocks)
        )
        self._is_recurrent: bool = self.need_mamba_block_aligned_split
        self.kv_cache_manager: Any = GatedManager(
            self.kv_cache_manager,
            self._may_start,
            self._may_retry,
            self._states if self._cache.has_states else None,
        )
        self.scheduler_config: Any = copy.copy(self.scheduler_config)  # we set its chunk limit step by step
        self._publish()

    def add_request(self, request: Any) -> None:
        if request.request_id in self.requests:  # more input for a request that streams it
            super().add_request(request)
            return
        hints, now = Hints.of(request), self._clock()
        priority = request.priority if self.scheduler_config.policy == "priority" else 0
        entry = QueueEntry(request, hints.tenant, request.num_tokens, priority, Lane.COLD, now)
        self._entries[request.request_id], self._hints[request.request_id] = entry, hints
        limit = request.num_tokens - 1 if hints.continues or hints.breakpoints else 0
        entry.checkpoints = self._states.add(request, hints)
        cached = self._cache.prefix(request, limit, entry.checkpoints)
        self.admission.arrive(entry, hints, cached, now)
        if marks := [(min(tokens, request.num_tokens - 1), ttl) for tokens, ttl in hints.breakpoints]:
            self._unmarked[request.request_id] = sorted(marks)
        self._pacing.add(request)
        self._loops.add(request, hints)
        if hints.grammar:
            self._masks = self._masks or Masks(
                self.structured_output_manager, self.vllm_config, hints.markers
            )
            if not hints.finite:
                self._masks.attach(request, hints)
        if self._tier:
            self._tier.add(request, hints)
        super().add_request(request)
        if self.connector and hints.continues and entry.lane != Lane.WARM:
            self._to_look_up[request.request_id] = cached.tokens - cached.tokens % self.block_size

    def _look_up_in_tiers(self) -> None:
        """Only within `schedule`: a look-up takes the connector's lock, which the step's end gives back."""
        asked, self._to_look_up = self._to_look_up, {}
        for name, cached in asked.items():
            request = self.requests.get(name)
            if request is None or request.status != RequestStatus.WAITING or request.num_computed_tokens:
                continue
            loadable, _ = self.connector.get_num_new_matched_tokens(request, cached)
            if loadable is None:  # a disk's first answer is to ask again
                self._to_look_up[name] = cached
            else:
                self.admission.offloaded(self._entries[name], self._hints[name], cached + loadable, self._now)

    def _tend(self, tier: Tier) -> int:
        """The tier's part of a step. Returns the tokens of the GPU that no request holds or will need."""
        self._let_in_cold()
        if self.finished_req_ids or self._inflight_prefills:
            tier.name_spare(self.running, *self.admission.levels)
        blocks = self._cache.free() + self.admission.leases.blocks
        needed = sum(request.num_tokens - request.num_computed_tokens for request in self._inflight_prefills)
        return int(blocks * tier.block_tokens - needed)

    def _let_in_cold(self) -> None:
        """One at a time, so that a flood of prompts doesn't come before all warm turns."""
        last, entry = self.requests.get(self._let_in), self.admission.queue.first_cold()
        if entry and self.admission.queue.lanes[Lane.WARM] and not (last and not last.num_output_tokens):
            name = entry.request.request_id
            if name not in self._to_look_up and self.admission.let_in(entry, self._hints[name], self._now):
                self._let_in = name

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        self._now = self._clock()
        self._look_up_in_tiers()
        for leases in self.admission.levels:
            leases.expire(self._now)
        self.waiting.begin_step(self._now, self._tend(self._tier) if self._tier else None)
        self._is_full = self.admission.is_full(self._now) and len(self.running) > len(self._inflight_prefills)
        self._shielding = bool(self._warm_running or self.admission.queue.lanes[Lane.WARM] or self._is_full)
        chunk = self._pacing.begin_step(self._shielding, self._is_full and not self._tier)
        self.scheduler_config.long_prefill_token_threshold = chunk
        self.need_mamba_block_aligned_split = self._is_recurrent or bool(self._states)
        output = super().schedule(*args, **kwargs)
        if self._tier:
            self._loaded.update(self._tier.loads(output, self.requests))
        output.warmline_began = self._now
        output.warmline_load = self._pacing.load(output)
        return output

    def _may_start(self, request: Any, cached_tokens: int, cached: Any, reserved: int) -> bool:
        """`reserved` blocks must stay free, for other prompts to finish in."""
        if request.num_computed_tokens:  # it was admitted when its blocks began to load from a tier
            return True
        may_start = self._has_room(request, cached_tokens, cached, reserved)
        self.waiting.is_held |= not may_start
        return may_start

    def _has_room(self, request: Any, cached_tokens: int, cached: Any, reserved: int) -> bool:
        entry, hints = self._entries[request.request_id], self._hints[request.request_id]
        # Chunked prefills side by side would compute a shared prefix twice, and stall warm turns again.
        is_held = entry.lane >= Lane.MARKED and self._shielding and not entry.is_short
        if is_held and any(self._is_full or self._is_long_prefill(one) for one in self._inflight_prefills):
            return False
        if not (self.admission.leases or self.admission.kept or hints.may_return):
            return True
        blocks = self._cache.blocks_to_start(request, cached_tokens, cached) + reserved
        blocks += self._states.blocks_ahead(request, cached_tokens)
        return self.admission.make_room(entry, hints, blocks, self._is_idle(), self._now)

    def _is_idle(self) -> bool:
        return not (self.running or self._inflight_prefills or self._saving or versions.parked_loads(self))

    def _is_long_prefill(self, request: Any) -> bool:
        return request.status == RequestStatus.RUNNING and request.request_id not in self._warm_running

    def _may_retry(self, request: Any) -> bool:
        """After a failed allocation: frees a block more, if this request has a right to it."""
        if not (request.num_computed_tokens or request.status == RequestStatus.RUNNING or self._is_idle()):
            return False
        return self.admission.grow(self._cache.free() + 1, self._now)

    def _mamba_block_aligned_split(self, request: Any, tokens: int, *cached: int) -> int:
        """vLLM's hook for ending a chunk early. `cached` are a new request's hits, here and in a tier."""
        chunk = self._states.chunk(request, request.num_computed_tokens + sum(cached), tokens)
        if self._is_recurrent:  # it ends the chunk at the boundary itself, and at others of its own
            return int(super()._mamba_block_aligned_split(request, tokens, *cached))
        return chunk

    def _build_kv_connector_meta(self, connector: Any, step: Any) -> Any:
        with self._tier.saving_states(step) if self._tier and self._is_recurrent else nullcontext():
            return super()._build_kv_connector_meta(connector, step)

    def _update_after_schedule(self, scheduler_output: Any) -> None:
        scheduler_output.num_spec_tokens_to_schedule = self._pacing.drafts(scheduler_output)
        super()._update_after_schedule(scheduler_output)
        started = [new.req_id for new in scheduler_output.scheduled_new_reqs]
        for request_id in (*started, *versions.resumed_requests(scheduler_output)):
            entry = self._entries[request_id]
            self.admission.admitted(entry, self._hints[request_id], self._now)
            self._states.started(entry.request)
            if entry.lane == Lane.WARM:
                self._warm_running.add(request_id)

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        now = self._clock()
        load = scheduler_output.warmline_load
        if self.admission.has_begun:
            seconds = now - max(scheduler_output.warmline_began, self._last_output)
            self._pacing.took(load, seconds, model_runner_output.sampled_token_ids)
            if load.prefilled >= _TIMED_PREFILL:
                self.admission.returns.prefilled(load.prefilled, seconds, load.position)
                self.admission.paced(self._pacing.times.token_s)
        self._last_output = now
        news: dict[str, dict[str, Any]] = {
            name: {LOADED: tokens} for name, tokens in self._loaded.items() if self._hints[name].lease
        }
        news |= {name: news.get(name, {}) | {LOOPED: period} for name, period in self._loops.ended()}
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        # Any output may be the last that the front end reads, since it finds the stop strings.
        for one in (one for client in outputs.values() for one in client.outputs) if news else ():
            if one.request_id in news:
                one.kv_transfer_params = (one.kv_transfer_params or {}) | news[one.request_id]
        for name in list(self._saving):
            if not (self._tier and self._tier.is_saving(name) and self.admission.leases.get(name)):
                self._saving.remove(name)
                self.admission.leases.release(name)
        marked = self._hints if self._states else self._unmarked
        for request_id in marked.keys() & scheduler_output.num_scheduled_tokens.keys():
            self._mark(self.requests[request_id])
        self._loops.stepped()
        self._publish()
        return outputs

    def update_draft_token_ids(self, drafts: Any) -> None:
        """Drafts come this way only without async scheduling. With it they stay on the device."""
        drafts.draft_token_ids[:] = map(self._pacing.cut, drafts.req_ids, drafts.draft_token_ids)
        super().update_draft_token_ids(drafts)

    def _mark(self, request: Any) -> None:
        """Lease each breakpoint as soon as it is passed: a sliding window frees blocks as it moves on."""
        self._states.keep(request, computed := _computed(request))
        pending = self._unmarked.pop(request.request_id, [])
        while pending and pending[0][0] < computed:
            tokens, ttl = pending.pop(0)
            if (prefix := self._cache.prefix(request, tokens)).blocks:
                prefix = self._with_keys(request, prefix, prefix.tokens)
                key = ((prefix.in_tier and prefix.in_tier.blocks) or prefix.blocks)[-1]
                self.admission.mark(key, self._hints[request.request_id], prefix, ttl, self._clock())
        if pending:
            self._unmarked[request.request_id] = pending

    def _own_prefix(self, request: Any) -> CachedPrefix:
        """The tier may have a state that the GPU has lost."""
        computed, checkpoints = _computed(request), self._entries[request.request_id].checkpoints
        prefix = self._cache.own_prefix(request, computed, checkpoints)
        end = max([prefix.tokens, *(one for one in checkpoints if one <= computed)])
        return self._with_keys(request, prefix, end, checkpoints)

    def _with_keys(
        self, request: Any, prefix: CachedPrefix, end: int, checkpoints: Sequence[int] = ()
    ) -> CachedPrefix:
        return replace(prefix, in_tier=self._tier.prefix(request, end, checkpoints)) if self._tier else prefix

    def finish_requests(self, request_ids: str | Iterable[str] | None, *args: Any, **kwargs: Any) -> Any:
        """Our front end's signals arrive among the ids."""
        if not isinstance(request_ids, str | None):
            request_ids = list(request_ids)
            for name in request_ids:
                if name.startswith(INTERRUPTED):
                    lease = name.removeprefix(INTERRUPTED)
                    self._interrupted |= {own for own, hints in self._hints.items() if hints.lease == lease}
                elif name.startswith(RELEASE):
                    tenant, conversation = name.removeprefix(RELEASE).split(":", 1)
                    self.admission.forget(tenant, conversation)
                    if self._tier:
                        self._tier.forget(tenant, conversation)
                elif name.startswith(DOUBT):
                    self.admission.doubt(*name.removeprefix(DOUBT).split(":", 1))
                elif name.startswith(EMPTY):
                    self._cache.empty()
                    if name == f"{EMPTY}ram":
                        self.reset_connector_cache()
        finished = super().finish_requests(request_ids, *args, **kwargs)
        self._publish()
        return finished

    def get_kv_cache_usage(self) -> float:
        """As on stock vLLM, the share that requests hold: a lease gives way, so it is not load."""
        leases, (counted, shared) = self.admission.leases, self._shared
        if not self.running:
            self._shared = counted, (shared := 0)
        elif self._now - counted >= _RECOUNT_S:
            self._shared = self._now, (shared := leases.shared(self._cache.pins))
        used = self._cache.size - self._cache.free()
        return min(used - leases.blocks + shared, used) / self._cache.size

    def make_stats(self, *args: Any, **kwargs: Any) -> Any:
        if stats := super().make_stats(*args, **kwargs):
            stats.kv_cache_usage = self.get_kv_cache_usage()
        return stats

    def _publish(self) -> None:
        is_probing = self._hints and all(hints.is_probe for hints in self._hints.values())
        if self._gauges and not is_probing:
            ram, disk = (self._tier.ram_tokens, self._tier.disk_tokens) if self._tier else (0, 0)
            self._gauges.write(self.admission.figures() | {"ram_tier_tokens": ram, "disk_tier_tokens": disk})

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        hints = self._hints[request.request_id]
        # A stop string is found in the front end, and arrives here as an abort.
        abandoned = request.status in (RequestStatus.FINISHED_ABORTED, RequestStatus.FINISHED_ERROR) and not (
            request.num_output_tokens and request.sampling_params.stop
        )
        is_interrupted = request.request_id in self._interrupted
        if is_interrupted or not abandoned:
            self._mark(request)
        if is_interrupted or hints.may_return or hints.breakpoints:
            own, now = self._own_prefix(request), self._clock()
            if is_interrupted:
                self._interrupted.remove(request.request_id)
                self.admission.interrupted(hints, own, now)
            elif hints.may_return and not abandoned:
                tool, pace = self._called_tool(request, hints), self._entries[request.request_id].pace_s
                self.admission.finished(hints, own, tool, now, pace)
            if self._tier and self._tier.save(request, own.tokens):
                self._saving.add(request.request_id)
                self.admission.saving(request.request_id, hints, own, now)
        self._states.remove(request)
        if hints.leaves_no_cache:
            self._cache.discard(request)
        self.admission.leave(self._entries.pop(request.request_id))
        del self._hints[request.request_id]
        self._unmarked.pop(request.request_id, None)
        self._loaded.pop(request.request_id, None)
        self._pacing.remove(request)
        self._loops.remove(request)
        self._warm_running.discard(request.request_id)
        transfer, *others = super()._free_request(request, *args, **kwargs)
        return (self._with_report(transfer, request, hints) if hints.is_probe else transfer), *others

    def _with_report(self, transfer: Any, request: Any, hints: Hints) -> dict[str, Any]:
        """A connector's parameters are the one thing that travels from here to the front end."""
        report = {
            "prompt": list(request.prompt_token_ids),
            "block": self.block_size,
            "reply_stride": self._states.reply_stride,
            "caches": self.kv_cache_manager.enable_caching,
            "tiers": self._tier.names if self._tier else [],
            "copying": bool(self._tier and self._tier.is_copying),
            "leased": bool(self.admission.leases_of(hints.tenant, hints.conversation)),
        }
        return (transfer or {}) | {ACTION: report}

    def _called_tool(self, request: Any, hints: Hints) -> str:
        if self._masks and hints.call_pattern:
            return self._masks.called_tool(request, hints.call_pattern)
        return "unknown"  # calls in a format that we can't read are taken to be the rule

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """Our tiers are part of the cache, so they are always emptied with it."""
        for leases in self.admission.levels:
            leases.clear()
        is_reset = super().reset_prefix_cache(reset_running_requests, reset_connector)
        if is_reset and self._tier:
            self.reset_connector_cache()
            self._tier.clear_disk()
        return bool(is_reset)


class AsyncWarmlineScheduler(WarmlineScheduler, AsyncScheduler):
    """The same for async scheduling."""


def _computed(request: Any) -> int:
    return int(min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens - 1))
