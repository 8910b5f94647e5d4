"""Runs a job through vLLM's own Chat handler, whichever protocol it came in."""

import asyncio
import copy
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import ValidationError
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.serve import create_error_response
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.exceptions import GenerationError
from vllm.inputs import tokens_input
from vllm.parser import ParserManager
from vllm.utils.mistral import is_mistral_tokenizer
from vllm.v1.engine.exceptions import EngineDeadError

from warmline.scheduler.hints import DOUBT, RELEASE
from warmline.server.backends import engine
from warmline.server.backends.chunks import ChunkReader
from warmline.server.backends.engine import Job, PromptMismatch
from warmline.server.config import describe
from warmline.server.engine import stream
from warmline.server.engine.fields import confined, confined_part
from warmline.server.engine.images import Images
from warmline.server.engine.links import Links
from warmline.server.engine.proxy import EngineProxy, tell_schedulers
from warmline.server.engine.ranks import Ranks
from warmline.server.masking.policy import Mask
from warmline.server.planner.plan import Limits
from warmline.server.rendering.template import chat_message
from warmline.server.reply import End, Event
from warmline.server.shapes import without
from warmline.server.turn import Image, Json, RequestError, Turn

_LIMITS = ("max_tokens", "max_completion_tokens")
_HANDED = 16  # of a planned prompt's last tokens, for a handler that has no parser to read it
_OF_THE_PROMPT = ("use_beam_search", "routed_experts_prompt_start", "prompt_logprob_start")
_BANS = ("min_tokens", "bad_words", "allowed_token_ids")


class VllmEngine(engine.Engine):
    """The `Engine` that vLLM's Chat handler makes."""

    def __init__(self, handler: Any, limits: Limits, reasoning_parser: str, ranks: Ranks | None) -> None:
        """`handler` is vLLM's `OpenAIServingChat`."""
        self._handler, self._ranks, self.limits = handler, ranks, limits
        self.ranks: Sequence[int | None] = range(ranks.count) if ranks else [None]
        self.images: Images | None = None
        self.links = Links()
        self.trusted: Collection[str] = ()  # tenants whose requests may name blocks to transfer
        tokenizer, processor = handler.renderer.tokenizer, handler.renderer.mm_processor
        self.adapters = handler.models.lora_requests
        self.weights: dict[str, str] = {}
        self.media_limits = dict(processor.info.allowed_mm_limits) if processor else {}
        # We say "none" wherever the calls are ours to read, so our routes do what this flag asks for.
        self._handler = handler = copy.copy(handler)
        handler.online_renderer = copy.copy(handler.online_renderer)
        handler.online_renderer.exclude_tools_when_tool_choice_none = False
        self.parses_calls = bool(handler.parser_cls and handler.parser_cls.tool_parser_cls)
        self.holds_names = self.parses_calls and bool(handler.parser_cls.tool_parser_cls.structural_tag_model)
        self._reasoning_only = ParserManager.get_parser(reasoning_parser_name=reasoning_parser or None)
        reasoner = self._reasoning_only(tokenizer).reasoning_parser if self._reasoning_only else None
        self._thinks, self._is_mistral = reasoner is not None, is_mistral_tokenizer(tokenizer)
        if reasoner and reasoner.reasoning_start_str and reasoner.reasoning_end_str:
            self.think_tags = (reasoner.reasoning_start_str, reasoner.reasoning_end_str)

    @asynccontextmanager
    async def unrecorded(self) -> AsyncIterator[None]:
        """vLLM's output handler finds its loggers in `_logger_ref`, which is private."""
        client = self._handler.engine_client
        client._run_output_handler()
        client._logger_ref[0] = None
        try:
            yield
        finally:
            with suppress(EngineDeadError):
                await client.is_sleeping()  # a round trip, so the last step's figures have come in
            client._logger_ref[0] = client.logger_manager

    async def fetch(self, url: str) -> str:
        with as_request_errors():
            return await self.links.as_data(url)

    async def image(self, url: str, tenant: str) -> Image | None:
        with as_request_errors():
            return await self.images.read(url, tenant) if self.images else None

    def proxy(self, job: Job) -> EngineProxy:
        client = self._handler.engine_client
        return EngineProxy(client, job.hints, self._ranks, job.check, job.tokens, job.table)

    async def start(self, job: Job, proxy: EngineProxy, http_request: Any) -> AsyncGenerator[Event, None]:
        with as_request_errors():
            if self.images and job.tokens and job.images:
                images = [(at, job.turn.fetched.get(url, url), image) for at, url, image in job.images]
                proxy.with_images = await self.images.prompt(job.tokens.tolist(), images)
                proxy.with_pixels = partial(self.images.prompt, job.tokens.tolist(), images, whole=True)
            proxy.in_thought, proxy.stops, handler = job.in_thought, job.stops, self._handler_for(job, proxy)
            proxy.trace = job.trace
            request = self._request(await self._within_window(job))
            if job.tokens is not None:
                is_read = handler.parser_cls or any(getattr(request, name, None) for name in _OF_THE_PROMPT)
                proxy.handed = job.tokens[0 if is_read else -_HANDED :].tolist()
                request.kv_transfer_params = (request.kv_transfer_params or {}) | {
                    "prompt_token_ids": proxy.handed
                }
            if is_direct := job.turn.stream and stream.is_plain(handler, request):
                handler.chat_completion_stream_generator = partial(stream.direct, copy.copy(handler))
            with _blaming_fields(job):
                result = await handler.create_chat_completion(request, http_request)
                if (task := asyncio.current_task()) and task.cancelling():  # vLLM makes an error of that
                    raise asyncio.CancelledError
                _checked(result)
        return self._events(job, result if is_direct or not job.turn.stream else stream.parsed(result), proxy)

    async def _within_window(self, job: Job) -> Job:
        """Clients ask for as many tokens as their vendor's model gives, and vLLM would refuse that."""
        sampling = job.turn.sampling
        if not (limits := {key: sampling[key] for key in _LIMITS if sampling.get(key)}):
            return job
        room = max(
            self.limits.context - (await self.count(job) if job.tokens is None else len(job.tokens)), 1
        )
        clamped = {key: min(most, room) for key, most in limits.items()}
        return replace(job, turn=replace(job.turn, sampling={**sampling, **clamped}))

    async def count(self, job: Job) -> int:
        job = replace(
            job, turn=replace(job.turn, sampling=without(job.turn.sampling, *_LIMITS, "min_tokens"))
        )
        with as_request_errors():
            _, (prompt,) = _checked(await self._handler.render_chat_request(self._request(job)))
        return len(prompt["prompt_token_ids"])

    async def release(self, tenant: str, conversation: str) -> None:
        await tell_schedulers(self._handler.engine_client, f"{RELEASE}{tenant}:{conversation}")

    async def doubt(self, tenant: str, conversation: str) -> None:
        await tell_schedulers(self._handler.engine_client, f"{DOUBT}{tenant}:{conversation}")

    def _handler_for(self, job: Job, proxy: EngineProxy) -> Any:
        """A shallow copy for this request; the handler keeps no state of its own."""
        handler = copy.copy(self._handler)
        handler.engine_client = proxy
        if job.reader or job.thoughts:
            handler.parser_cls = None if job.thoughts else self._reasoning_only
            handler.online_renderer = copy.copy(handler.online_renderer)
            handler.online_renderer.parser = handler.parser_cls  # a tool parser would add its own grammar
        if job.hints.leaves_no_cache:  # vLLM's renderer has nothing to do for it, and would count it
            handler.online_renderer = copy.copy(handler.online_renderer)
            handler.online_renderer.render_chat = _planned_prompt
        return handler

    def _request(self, job: Job) -> Any:
        turn = job.turn
        given = {key: value for key, value in turn.sampling.items() if value is not None}
        body = confined(given, turn.tenant, turn.tenant in self.trusted, self.weights.get(turn.model, ""))
        body |= {"model": turn.model or None, "stream": turn.stream}
        body["chat_template_kwargs"] = None if self._is_mistral else dict(turn.template_options)
        if turn.stream:
            body["stream_options"] = dict(body.get("stream_options", {})) | {"include_usage": True}
        if turn.prefill:
            body |= {"add_generation_prompt": False, "continue_final_message": True}
        if turn.prewarm:
            body |= {"max_tokens": 1, "max_completion_tokens": 1, "min_tokens": 0, "n": 1}
        if job.stops:
            del body["stop"]
        if not self._thinks:
            body.pop("thinking_token_budget", None)
        if job.hints.grammar:  # a request has one grammar, and ours includes the reply's format
            body = without(body, "response_format", "structured_outputs")
        if job.hints.grammar or job.thoughts:  # their tags may be control tokens
            body |= {"skip_special_tokens": False, "spaces_between_special_tokens": False}

        # With the prompt made and the calls ours to read, vLLM needs neither the history nor the tools.
        needed = job.tokens is None or (job.reader is None and not job.images)
        last = (replace(turn.messages[-1], media=(), calls=()),)
        body["messages"] = [
            chat_message(replace(one, media=tuple(_part(part, turn) for part in one.media)))
            for one in (turn.messages if needed else last)
        ]
        if turn.tools and (job.tokens is None or job.reader is None):
            is_narrowed = job.mask.narrowed and job.mask.tools and not job.reader  # by vLLM's structural tags
            body["tools"] = [tool.definition() for tool in (job.mask.tools if is_narrowed else turn.tools)]
            body["tool_choice"] = _stock_choice(job.mask) if self.parses_calls and not job.reader else "none"
            body["parallel_tool_calls"] = job.mask.max_calls > 1
        return ChatCompletionRequest.model_validate(body)

    async def _events(self, job: Job, result: Any, proxy: EngineProxy) -> AsyncGenerator[Event, None]:
        shows_reasoning = job.turn.sampling.get("include_reasoning") is not False
        chunks = ChunkReader(job.reader, job.turn.prewarm, job.thoughts, shows_reasoning)
        if not job.turn.stream:
            for event in chunks.add(result.model_dump(), proxy.usage):
                yield self._placed(event, job)
            return
        with as_request_errors(), _blaming_fields(job):
            async with aclosing(result):
                async for chunk in result:
                    if isinstance(chunk, str):
                        if delta := chunks.add_text(chunk):
                            yield delta
                    elif "error" in chunk:
                        raise _refusal(chunk["error"])
                    else:
                        for event in chunks.add(chunk, proxy.usage):
                            yield self._placed(event, job)

    def _placed(self, event: Event, job: Job) -> Event:
        """Says of an end whether the window had less room than the request asked for."""
        if not isinstance(event, End):
            return event
        asked = max(job.turn.sampling.get(key) or 0 for key in _LIMITS)
        return replace(
            event, fills_window=asked > event.usage.output >= self.limits.context - event.usage.prompt
        )


def _part(part: Json, turn: Turn) -> Json:
    """vLLM gets what was fetched, in place of the link."""
    image = part.get("image_url")
    image = image if isinstance(image, dict) else {"url": image}
    if data := isinstance(image.get("url"), str) and turn.fetched.get(image["url"]):
        part = part | {"image_url": image | {"url": data}}
    return confined_part(part, turn.tenant)


async def _planned_prompt(request: Any, **_: Any) -> tuple[list[Any], list[Any]]:
    return [], [
        tokens_input(request.kv_transfer_params.pop("prompt_token_ids"), cache_salt=request.cache_salt)
    ]


@contextmanager
def _blaming_fields(job: Job) -> Iterator[None]:
    """A run fails if the request forbids all that its grammar allows, such as the end after a call."""
    try:
        yield
    except (RequestError, GenerationError) as error:
        field = next(filter(job.turn.sampling.get, _BANS), None)
        if not (field and job.hints.grammar and getattr(error, "status", 500) == 500):
            raise
        raise RequestError(f"{field} forbids every token that the tool mask allows", field) from None


def _stock_choice(mask: Mask) -> str | Json:
    return {"type": "function", "function": {"name": mask.tools[0].name}} if mask.named else mask.mode


def _refusal(error: Json) -> RequestError:
    return RequestError(error["message"], error.get("param"), error["code"])


def _checked(result: Any) -> Any:
    if isinstance(result, ErrorResponse):
        raise _refusal(result.error.model_dump())
    return result


@contextmanager
def as_request_errors() -> Iterator[None]:
    """vLLM's errors as ours, with the status that vLLM would give them."""
    try:
        yield
    except (RequestError, PromptMismatch):
        raise
    except EngineDeadError:
        raise RequestError("the engine has died, and the server is stopping", status=503) from None
    except ValidationError as error:
        raise RequestError(describe(error)) from None
    except Exception as error:
        refusal = _refusal(create_error_response(error).error.model_dump())
        if refusal.status == 500:
            raise
        raise refusal from None
