"""Sizes each step's prefill chunks and drafts, by what steps have been measured to cost."""

from typing import Any

from warmline.scheduler import versions
from warmline.scheduler.drafts import DraftBudget, drafts_for, most_drafts
from warmline.scheduler.timing import StepLoad, StepTimes

# A chunk's time, in decoding steps: with room for all, and while requests wait for room.
_STRETCH, _STRETCH_WHEN_FULL = 8, 1


class Pacing:
    """The sizes of one scheduler's chunks and drafts. It reads that scheduler, and never changes it."""

    def __init__(self, scheduler: Any, fixed_chunk: int | None) -> None:
        self._scheduler, self._fixed = scheduler, fixed_chunk
        self._limit = scheduler.scheduler_config.long_prefill_token_threshold  # the operator's, or 0
        self.times, self._drafts = StepTimes(), DraftBudget()
        self._unsplit: dict[str, int] = {}  # by request, the tokens of an image that must fit in one step
        self._context = 0  # tokens of the running requests, as this step begins
        config = scheduler.vllm_config.speculative_config
        table = [tuple(row) for row in getattr(config, "num_speculative_tokens_per_batch_size", None) or ()]
        self._has_our_table = table == most_drafts(scheduler.num_spec_tokens)

    def add(self, request: Any) -> None:
        if request.mm_features and self._scheduler.scheduler_config.disable_chunked_mm_input:
            self._unsplit[request.request_id] = max(one.mm_position.length for one in request.mm_features)

    def remove(self, request: Any) -> None:
        self._unsplit.pop(request.request_id, None)
        self._drafts.forget(request.request_id)

    def begin_step(self, is_shielding: bool, is_full: bool) -> int:
        """The most that one prefill gets of this step, or 0 for no limit."""
        own = self._scheduler
        self._context = sum([request.num_computed_tokens for request in own.running])
        if not (is_shielding and own.scheduler_config.enable_chunked_prefill):
            return int(self._limit)
        places = [request.num_computed_tokens for request in own._inflight_prefills]
        position = sum(places) / len(places) if places else self._context / max(len(own.running), 1)
        share = (_STRETCH_WHEN_FULL if is_full else _STRETCH) / max(len(places), 1)
        chunk = self._fixed or self.times.chunk(self._context, position, share)
        chunk = min(chunk, self._limit or chunk, own.max_num_scheduled_tokens // 2)
        # With less, vLLM would split an image that must stay whole, or never advance.
        least = max([1 + own.num_spec_tokens, versions.chunk_alignment(own), *self._unsplit.values()])
        return int(max(chunk, least + own.num_prefill_lookahead + 1))

    def drafts(self, step: Any) -> int:
        """For each request to draft after this step. An operator's own table holds as it is."""
        most = int(step.num_spec_tokens_to_schedule)
        own = drafts_for(len(step.num_scheduled_tokens), self._context)
        return min(most, own) if self._has_our_table else most

    def load(self, step: Any) -> StepLoad:
        """Of the step that has just been scheduled."""
        counts, requests = step.num_scheduled_tokens, self._scheduler.requests
        decoded = len(counts) + sum(map(len, step.scheduled_spec_decode_tokens.values()))
        prefilled, position = step.total_num_scheduled_tokens - decoded, 0.0
        if prefilled:
            ends = ((requests[name].num_computed_tokens, size) for name, size in counts.items() if size > 1)
            position = sum((end - size / 2) * size for end, size in ends) / step.total_num_scheduled_tokens
        return StepLoad(decoded, prefilled, self._context, position)

    def took(self, load: StepLoad, seconds: float, sampled: list[list[int]]) -> None:
        self.times.add(load, seconds)
        if self._scheduler.num_spec_tokens and load.decoded and not load.prefilled:
            self._drafts.stepped(sum(map(len, sampled)))

    def cut(self, name: str, draft: list[int]) -> list[int]:
        request = self._scheduler.requests.get(name)
        if request is None or request.is_finished():
            return draft
        return draft[: self._drafts.length(name, request.output_token_ids, draft, self.times.token_share)]
