"""Runs a job through vLLM's own Chat handler, whichever protocol it came in."""

import copy
import json
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.serve import create_error_response
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.parser import ParserManager
from vllm.v1.engine.exceptions import EngineDeadError

from warmline.scheduler.hints import Hints, release_signal
from warmline.server.backend import PromptMismatch
from warmline.server.config import describe
from warmline.server.engine.assembly import Assembly
from warmline.server.engine.fields import confined, confined_part
from warmline.server.engine.ranks import Ranks
from warmline.server.engine.tap import Brake, Tap, tell_schedulers
from warmline.server.masking.compiler import Thinking
from warmline.server.masking.policy import Mask
from warmline.server.masking.reader import CallReader
from warmline.server.planner.planner import Limits
from warmline.server.planner.template import chat_message
from warmline.server.reply import Event
from warmline.server.turn import Json, Refusal, Turn


@dataclass(frozen=True)
class Job:
    turn: Turn
    mask: Mask
    tokens: list[int] | None  # None has vLLM render the turn
    hints: Hints
    reader: Callable[[], CallReader] | None  # None leaves calls to vLLM's parser and grammars
    brake: Brake | None = None
    table: bytes | None = None  # the packed grammar, if the mask is enforced on the device


class Engine:
    def __init__(self, handler: Any, limits: Limits, reasoning_parser: str, ranks: Ranks | None) -> None:
        """`handler` is vLLM's `OpenAIServingChat`."""
        self._handler, self._ranks, self.limits = handler, ranks, limits
        self.ranks: Sequence[int | None] = range(ranks.count) if ranks else [None]
        tokenizer = handler.renderer.tokenizer
        self.parses_calls = bool(handler.parser_cls and handler.parser_cls.tool_parser_cls)
        self._reasoning_only = ParserManager.get_parser(reasoning_parser_name=reasoning_parser or None)
        reasoner = self._reasoning_only(tokenizer).reasoning_parser if self._reasoning_only else None
        self._thinks = reasoner is not None
        self.think_tags: tuple[str, str] | None = None
        if reasoner and reasoner.reasoning_start_str and reasoner.reasoning_end_str:
            self.think_tags = (reasoner.reasoning_start_str, reasoner.reasoning_end_str)

    def thinking(self, prompt_tail: str) -> Thinking | None:
        if self.think_tags is None:
            return None
        start, end = self.think_tags
        return Thinking(start, end, begun=prompt_tail.rfind(start) > prompt_tail.rfind(end))

    def tap(self, job: Job) -> Tap:
        return Tap(self._handler.engine_client, job.hints, self._ranks, job.brake, job.tokens, job.table)

    async def start(self, job: Job, tap: Tap, http_request: Any) -> AsyncGenerator[Event, None]:
        """For an unstreamed reply it returns only at the end."""
        with refusals():
            result = await self._handler_for(job, tap).create_chat_completion(
                self._request(job), http_request
            )
        return self._events(job, _checked(result), tap)

    async def count(self, job: Job) -> int:
        with refusals():
            _, (prompt,) = _checked(await self._handler.render_chat_request(self._request(job)))
        return len(prompt["prompt_token_ids"])

    async def release(self, tenant: str, conversation: str) -> None:
        await tell_schedulers(self._handler.engine_client, release_signal(tenant, conversation))

    def _handler_for(self, job: Job, tap: Tap) -> Any:
        """A shallow copy for this request; the handler keeps no state of its own."""
        handler = copy.copy(self._handler)
        handler.engine_client = tap
        if job.reader:
            handler.parser_cls = self._reasoning_only
        return handler

    def _request(self, job: Job) -> Any:
        turn = job.turn
        body = confined(
            {key: value for key, value in turn.sampling.items() if value is not None}, turn.tenant
        )
        body |= {
            "model": turn.model or None,
            "stream": turn.stream,
            "chat_template_kwargs": dict(turn.template_options),
        }
        if turn.stream:
            body["stream_options"] = dict(body.get("stream_options", {})) | {"include_usage": True}
        if turn.prefill:
            body |= {"add_generation_prompt": False, "continue_final_message": True}
        if turn.prewarm:
            body |= {"max_tokens": 1, "max_completion_tokens": 1, "min_tokens": 0, "n": 1}
        if not self._thinks:
            body.pop("thinking_token_budget", None)
        if job.hints.grammar:  # a request has one grammar, and ours includes the reply's format
            body = {
                key: value
                for key, value in body.items()
                if key not in ("response_format", "structured_outputs")
            }
            body["skip_special_tokens"] = False

        # With the prompt made and the calls ours to read, vLLM needs neither the history nor the tools.
        needed = job.tokens is None or job.reader is None
        body["messages"] = [
            chat_message(replace(one, media=tuple(confined_part(part, turn.tenant) for part in one.media)))
            for one in (turn.messages if needed else turn.messages[-1:])
        ]
        if needed and turn.tools:
            body["tools"] = [tool.definition() for tool in turn.tools]
            body["tool_choice"] = _stock_choice(job.mask) if self.parses_calls and not job.reader else "none"
            body["parallel_tool_calls"] = job.mask.max_calls > 1
        request = ChatCompletionRequest.model_validate(body)
        if job.tokens is not None:
            request.kv_transfer_params = (request.kv_transfer_params or {}) | {"prompt_token_ids": job.tokens}
        return request

    async def _events(self, job: Job, result: Any, tap: Tap) -> AsyncGenerator[Event, None]:
        assembly = Assembly(job.reader, silent=job.turn.prewarm)
        if not job.turn.stream:
            for event in assembly.add(result.model_dump(), tap.usage):
                yield event
            return
        async with aclosing(result):
            async for line in result:
                if line.startswith("data: {"):
                    chunk = json.loads(line[6:])
                    if "error" in chunk:
                        raise _refusal(chunk["error"])
                    for event in assembly.add(chunk, tap.usage):
                        yield event


def _stock_choice(mask: Mask) -> str | Json:
    return {"type": "function", "function": {"name": mask.tools[0].name}} if mask.named else mask.mode


def _refusal(error: Json) -> Refusal:
    return Refusal(error["message"], error.get("param"), error["code"])


def _checked(result: Any) -> Any:
    if isinstance(result, ErrorResponse):
        raise _refusal(result.error.model_dump())
    return result


@contextmanager
def refusals() -> Iterator[None]:
    """vLLM's errors as ours, with the status that vLLM would give them."""
    try:
        yield
    except (Refusal, PromptMismatch):
        raise
    except EngineDeadError:
        raise Refusal("the engine has died, and the server is stopping", status=503) from None
    except ValidationError as error:
        raise Refusal(describe(error)) from None
    except Exception as error:
        refusal = _refusal(create_error_response(error).error.model_dump())
        if refusal.status == 500:
            raise
        raise refusal from None
