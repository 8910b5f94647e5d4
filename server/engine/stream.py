"""A streamed reply as Chat chunks, taken from the engine's output."""

import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

from pydantic_core import from_json
from vllm.exceptions import GenerationError

from warmline.server.turn import Json

_EXTRAS = ("logprobs", "echo", "return_token_ids", "return_prompt_text", "use_beam_search")


def is_plain(handler: Any, request: Any) -> bool:
    """Whether its chunks would hold nothing but the text, so that vLLM has nothing to add to them."""
    counts_each = request.stream_options.continuous_usage_stats or handler.enable_force_include_usage
    asks_more = counts_each or (request.n or 1) > 1 or any(getattr(request, name) for name in _EXTRAS)
    return not (asks_more or handler.parser_cls or handler.enable_log_outputs)


async def parsed(lines: AsyncGenerator[str, None]) -> AsyncGenerator[Json, None]:
    """For a stream that vLLM writes."""
    async with aclosing(lines):
        async for line in lines:
            if line.startswith("data: {"):
                yield from_json(line[6:])


async def direct(
    handler: Any,
    request: Any,
    outputs: AsyncGenerator[Any, None],
    request_id: str,
    model: str,
    *args: Any,
    **options: Any,
) -> AsyncGenerator[Json | str, None]:
    """In place of the handler's `chat_completion_stream_generator`, which then writes only the usage.

    Between the first chunk and the last, it gives bare text.
    """
    base = {"id": request_id, "object": "chat.completion.chunk", "created": int(time.time()), "model": model}

    def chunk(delta: Json, finish: str | None = None, stop: str | int | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish, "stop_reason": stop}
        return base | {"choices": [choice]}

    tokens: list[int] = []
    first: Any = None
    async with aclosing(outputs):
        async for output in outputs:
            (choice,) = output.outputs
            if choice.finish_reason == "error":
                raise GenerationError("Internal server error")
            if first is None:
                first = output
                yield chunk({"role": handler.get_chat_request_role(request), "content": ""})
            tokens += choice.token_ids
            if choice.finish_reason:
                yield chunk({"content": choice.text}, choice.finish_reason, choice.stop_reason)
            elif choice.text:
                yield choice.text

    async def whole() -> AsyncIterator[Any]:
        choice.token_ids, choice.text, output.prompt_token_ids = tokens, "", first.prompt_token_ids
        output.num_cached_tokens = first.num_cached_tokens
        output.num_cache_creation_tokens = first.num_cache_creation_tokens
        yield output

    write = type(handler).chat_completion_stream_generator
    *_, usage, _done = [
        one async for one in write(handler, request, whole(), request_id, model, *args, **options)
    ]
    yield from_json(usage[6:]) | {"created": base["created"]}
