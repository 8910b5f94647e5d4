"""Sends conversations to a server, several at once, and times each streamed reply."""

import asyncio
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from secrets import token_hex

import httpx

from warmline.benchmarks.workloads import Conversation, Json, Step

# The Responses API sends these before the engine has seen the request.
_EARLY = ("response.created", "response.in_progress", "ping")


@dataclass(frozen=True)
class Load:
    """How hard to drive a server."""

    concurrency: int
    output_tokens: int
    pause_s: float = 0.0


@dataclass(frozen=True)
class Sample:
    """The measurements of one turn."""

    conversation: int
    turn: int
    first_token_s: float = 0.0
    prompt: int = 0
    cached: int = 0
    output: int = 0
    error: str = ""
    seconds: float = 0.0  # until the reply's end


def connect(url: str, api_key: str | None = None) -> httpx.AsyncClient:
    return httpx.AsyncClient(
        base_url=url.rstrip("/").removesuffix("/v1"),
        headers={"authorization": f"Bearer {api_key}"} if api_key else {},
        timeout=httpx.Timeout(3600, connect=10),
        limits=httpx.Limits(max_connections=None, keepalive_expiry=2),  # under uvicorn's 5 s
    )


async def served_model(client: httpx.AsyncClient) -> str:
    return str((await client.get("/v1/models")).raise_for_status().json()["data"][0]["id"])


async def replay(
    client: httpx.AsyncClient, conversations: Sequence[Conversation], load: Load, tick: Callable[[], None]
) -> tuple[list[Sample], float]:
    """The samples and the seconds that it all took. A salt of its own makes each replay start cold."""
    fixed = {"model": await served_model(client), "cache_salt": token_hex(16)}
    samples: list[Sample] = []
    pending = iter(enumerate(conversations))

    async def agent() -> None:
        for number, steps in pending:
            for turn, step in enumerate(steps):
                await asyncio.sleep(load.pause_s if turn else 0)
                body = to_send(step, load.output_tokens) | fixed
                samples.append(await timed(client, step, body, number, turn))
                tick()

    start = time.perf_counter()
    await asyncio.gather(*(agent() for _ in range(load.concurrency)))
    return samples, time.perf_counter() - start


def to_send(step: Step, tokens: int) -> Json:
    """Replies have one length, so that a server can't gain by saying less."""
    body = {key: value for key, value in step.body.items() if key != "max_completion_tokens"}
    body |= {"stream": True, "ignore_eos": True, "temperature": 0}
    if step.path.endswith("completions"):
        body["stream_options"] = {"include_usage": True}
    return body | {"max_output_tokens" if step.path.endswith("responses") else "max_tokens": tokens}


async def timed(client: httpx.AsyncClient, step: Step, body: Json, number: int, turn: int) -> Sample:
    start, first = time.perf_counter(), 0.0
    usage: Json = {}
    try:
        async with client.stream("POST", step.path, json=body, headers=step.headers) as response:
            if response.is_error:
                await response.aread()
                return Sample(number, turn, error=f"{response.status_code} {response.text[:300]}")
            async for line in response.aiter_lines():
                if not line.startswith("data: {"):
                    continue
                event = json.loads(line[6:])
                inner = event.get("response") or event.get("message") or event
                if inner.get("error"):
                    return Sample(number, turn, error=str(inner["error"])[:300])
                if not first and not _says_nothing(event):
                    first = time.perf_counter() - start
                usage |= {key: value for key, value in (inner.get("usage") or {}).items() if value}
    except httpx.TransportError as error:
        return Sample(number, turn, error=repr(error))
    if not usage:
        return Sample(number, turn, error="the reply has no usage")
    return Sample(number, turn, first, *_counts(usage), seconds=time.perf_counter() - start)


def _says_nothing(event: Json) -> bool:
    """A heartbeat is no first token."""
    choices = event.get("choices") or ()
    is_empty = "choices" in event and not any(one.get("delta") or one.get("finish_reason") for one in choices)
    return is_empty or event.get("type") in _EARLY


def _counts(usage: Json) -> tuple[int, int, int]:
    """Prompt, cached and output tokens. Anthropic's three kinds of input are disjoint."""
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    inputs = ("prompt_tokens", "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    return (
        sum(usage.get(key, 0) for key in inputs),
        details.get("cached_tokens") or usage.get("cache_read_input_tokens", 0),
        usage.get("completion_tokens") or usage.get("output_tokens", 0),
    )
