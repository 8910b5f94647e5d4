"""Stands in for the engine in one request: sends the hints in, notes what comes out, and can stop it."""

import logging
import math
import time
from array import array
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from copy import deepcopy
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import EngineCoreRequest, EngineCoreRequestType
from vllm.v1.engine.detokenizer import IncrementalDetokenizer
from vllm.v1.kv_hints.protocol import KvHintAction, KvHintsEnvelope

from warmline.scheduler import versions
from warmline.scheduler.hints import ACTION, INTERRUPTED, LOADED, LOOPED, MARKERS, TABLE, Hints
from warmline.server.backends.engine import Generation, InterruptCheck, PromptMismatch
from warmline.server.backends.stops import StopStrings
from warmline.server.engine.images import resending
from warmline.server.engine.ranks import Ranks
from warmline.server.reply import Usage
from warmline.server.turn import Json

_SEED = 16  # tokens of a prompt's end, which decide how the reply's first is spelled
_CARRIED = ("lora_request", "trace_headers", "priority", "data_parallel_rank", "session_id", "kv_hints")

# vLLM takes a request that is already made, but would rather make it itself.
logging.getLogger("vllm.v1.engine.async_llm").addFilter(
    lambda record: not str(record.msg).startswith("Passing EngineCoreRequest")
)


class EngineProxy(Generation):
    """vLLM's engine client, as the Chat handler sees it in one run."""

    def __init__(
        self,
        client: Any,
        hints: Hints,
        ranks: Ranks | None,
        check: InterruptCheck | None,
        planned: "array[int] | None" = None,
        table: bytes | None = None,
    ) -> None:
        """`table` is the packed grammar, if the mask is enforced on the device."""
        self._client, self._hints, self._ranks, self._check = client, hints, ranks, check
        self._planned, self._table = planned, table
        self.with_images: Any = None  # the prompt, if it has any; the handler then has only its tokens
        self.with_pixels: Callable[[], Awaitable[Any]] | None = None  # makes it with every image's data
        self.handed: list[int] = []  # the part of a planned prompt that the handler got
        self.in_thought: bool | None = None  # as in `Job`
        self.stops: StopStrings | None = None
        self.trace: Mapping[str, str] | None = None
        self._read, self._text = 0, ""  # of an unstreamed reply: the characters `stops` has had, and gave
        self.report: Json = {}  # the scheduler's, on a request of the self-test
        self.generated: defaultdict[int, list[int]] = defaultdict(list)
        self.usage = Usage()
        self._request_id = ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def has_begun(self) -> bool:
        """Whether the engine has made a token, which for an unstreamed reply we are not told."""
        return bool(self.generated) or any(not state.is_prefilling for state in self._states())

    def generate(self, prompt: Any, params: Any, request_id: str, **options: Any) -> AsyncIterator[Any]:
        """vLLM checks a request when its stream is first read, which is too late for a 400. So this does."""
        request_id = self._request_id = f"{request_id}-{self._hints.lease}"  # two clients' ids may clash
        action = KvHintAction(request_id, ACTION, "1", vars(self._hints))
        options["kv_hints"] = KvHintsEnvelope("0.1", request_id, [action])
        is_traced = self._client.observability_config.otlp_traces_endpoint
        options["trace_headers"] = (self.trace or options.get("trace_headers")) if is_traced else None
        if self.in_thought is not None:  # vLLM's own grammars begin after the thought
            options["reasoning_ended"] = not self.in_thought
        if self._planned is not None:
            self._fit(prompt, params, self._planned)
        if self.with_images:
            prompt = self.with_images | {key: prompt[key] for key in ("cache_salt",) if key in prompt}
        if self._table:
            params.extra_args = (params.extra_args or {}) | {TABLE: self._table, MARKERS: self._hints.markers}
        detokenizer, carried = (
            self._detokenizer(params),
            {key: options[key] for key in _CARRIED if key in options},
        )
        made = partial(self._client.input_processor.process_inputs, supported_tasks=("generate",), **carried)
        if self._planned and not self.with_images:
            prompt = self._whole(made(request_id, prompt, params), self._planned)
            params = prompt.sampling_params
        elif params.output_kind == RequestOutputKind.DELTA:
            made(request_id, prompt, deepcopy(params))
        return self._outputs(prompt, params, detokenizer, **options)

    def _fit(self, prompt: Any, params: Any, planned: "array[int]") -> None:
        expected = planned.tolist() if self.with_images else self.handed
        if (given := (self.with_images or prompt).get("prompt_token_ids") or []) != expected:
            raise PromptMismatch(f"{len(expected)} tokens were planned, and vLLM made {len(given)} others")
        if (room := self._client.model_config.max_model_len - len(planned)) < params.max_tokens:
            params.max_tokens, params.min_tokens = room, min(params.min_tokens, room)

    def _whole(self, request: Any, planned: "array[int]") -> Any:
        """vLLM checks each token that it gets in Python, so it may have got only the last ones."""
        if len(request.prompt_token_ids) < len(planned):
            self._client.renderer.validate_token_ids([int(np.asarray(planned).max())])
            request.prompt_token_ids = planned.tolist()
        return request

    def _detokenizer(self, params: Any) -> Any:
        """In place of vLLM's own, where that would decode the whole prompt before the first token."""
        has_logprobs = params.logprobs is not None or params.prompt_logprobs is not None
        if not (versions.DECODES_PROMPTS and self._planned) or params.stop or params.n > 1 or has_logprobs:
            return None
        params.detokenize, tail = False, self._planned[-_SEED:].tolist()
        request = SimpleNamespace(
            request_id=self._request_id, sampling_params=params, prompt_token_ids=tail, prompt_embeds=None
        )
        return IncrementalDetokenizer.from_new_request(self._client.renderer.tokenizer, request)

    def _generate(self, prompt: Any, *args: Any, **options: Any) -> Any:
        def run(own: Any) -> Any:
            return self._client.generate(own, *args, **options)

        return resending(run, prompt, self.with_pixels) if self.with_pixels else run(prompt)

    async def _outputs(
        self, prompt: Any, params: Any, detokenizer: Any, **options: Any
    ) -> AsyncIterator[Any]:
        in_deltas, check, sent = params.output_kind == RequestOutputKind.DELTA, self._check, time.monotonic()
        if self.stops and not in_deltas:
            self._watch(params)
        if check and not in_deltas:
            check.inbox.on_message = partial(self._watch, params)
            if check.inbox.waiting:
                check.inbox.on_message()
        with self._rank(options.get("data_parallel_rank")) as options["data_parallel_rank"]:
            if isinstance(prompt, EngineCoreRequest):
                prompt.data_parallel_rank = options["data_parallel_rank"]
            async with aclosing(self._generate(prompt, params, self._request_id, **options)) as outputs:
                async for output in outputs:
                    if not self.generated:
                        self.usage, self.prompt = _usage(output), output.prompt_token_ids or ()
                        if in_deltas or output.metrics:  # which --disable-log-stats takes away
                            waited = output.metrics.first_token_latency if output.metrics else math.inf
                            self.first_token_at = min(sent + waited, time.monotonic())
                        if (times := output.metrics) and times.scheduled_ts:
                            self.queue_s = max(times.scheduled_ts - times.queued_ts, 0)
                            self.prefill_s = max(times.first_token_ts - times.scheduled_ts, 0)
                    if news := output.kv_transfer_params:
                        loaded, self.looped = news.pop(LOADED, self.loaded), news.pop(LOOPED, self.looped)
                        self.loaded = loaded if sum(loaded) <= self.usage.cached else self.loaded
                        output.kv_transfer_params = news or None
                    if self._hints.is_probe:
                        self.report = (output.kv_transfer_params or {}).get(ACTION, {})
                    for choice in output.outputs:
                        known = self.generated[choice.index]
                        new = choice.token_ids if in_deltas else choice.token_ids[len(known) :]
                        known += new
                        if detokenizer:
                            detokenizer.update(list(new), choice.finish_reason == "stop")
                            choice.text = detokenizer.get_next_output_text(choice.finished(), in_deltas)
                        if drafts := choice.spec_decode_metrics:
                            self.drafted += sum(taken * steps for taken, steps in enumerate(drafts.histogram))
                    is_stopped = self._is_stopped(output.outputs[0], in_deltas)
                    if not output.finished and (is_stopped or (check and check.is_due(self.generated[0]))):
                        await self._interrupt(output)
                        self.interrupted = not is_stopped
                        break
                    yield output
                else:
                    return
        yield output

    def _is_stopped(self, choice: Any, in_deltas: bool) -> bool:
        """Cuts the text at a stop string."""
        if not self.stops:
            return False
        text, self._read = choice.text[0 if in_deltas else self._read :], len(choice.text)
        self._text = ("" if in_deltas else self._text) + self.stops.feed(text, choice.finished())
        choice.text = self._text
        if self.stops.matched is not None:
            choice.finish_reason, choice.stop_reason = "stop", self.stops.matched
        return self.stops.matched is not None

    def _watch(self, params: Any) -> None:
        """vLLM shows nothing of an unstreamed reply until it ends."""
        params.output_kind = RequestOutputKind.CUMULATIVE
        for state in self._states():
            if state.output_kind == RequestOutputKind.FINAL_ONLY:
                state.output_kind = RequestOutputKind.CUMULATIVE

    def _states(self) -> list[Any]:
        """The tables used here are private."""
        processor = self._client.output_processor
        return [processor.request_states[own] for own in processor.external_req_ids.get(self._request_id, ())]

    async def _interrupt(self, output: Any) -> None:
        """Closing vLLM's generator aborts the request, and the scheduler is told first that it will go on."""
        await tell_schedulers(self._client, INTERRUPTED + self._hints.lease)
        (choice,) = output.outputs
        choice.token_ids, choice.finish_reason = list(choice.token_ids), "stop"
        output.finished = True

    @contextmanager
    def _rank(self, asked: int | None) -> Iterator[int | None]:
        if self._ranks is None or asked is not None:
            yield asked
        else:
            with self._ranks.place((self._hints.tenant, self._hints.conversation)) as rank:
                yield rank


async def tell_schedulers(client: Any, signal: str) -> None:
    """As the id of a request to abort. The public way drops an unknown id under data parallelism."""
    core = client.engine_core
    for engine in () if client.errored else core.core_engines:
        await core._send_input(EngineCoreRequestType.ABORT, [signal], engine)


def _usage(output: Any) -> Usage:
    prompt, cached = len(output.prompt_token_ids or ()), output.num_cached_tokens or 0
    return Usage(prompt, cached, written=min(output.num_cache_creation_tokens or 0, prompt - cached))
