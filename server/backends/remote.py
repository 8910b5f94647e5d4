"""Another OpenAI-compatible server as a backend."""

import asyncio
import logging
import os
import re
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

import httpx
from pydantic_core import from_json

from warmline.server.backends.backend import GenerationRequest, begun
from warmline.server.backends.chunks import ChunkReader
from warmline.server.changes import Change, ChangeKind
from warmline.server.config import BackendSettings
from warmline.server.masking.policy import Mask
from warmline.server.planner.briefing import inlined
from warmline.server.rendering.template import chat_message
from warmline.server.reply import Delta, End, Event, Pending, Report, Usage
from warmline.server.shapes import without
from warmline.server.turn import Json, RequestError, Role, Turn, digest

logger = logging.getLogger("vllm.warmline")

_STANDARD = "temperature top_p max_tokens max_completion_tokens stop seed n logit_bias logprobs".split()
_STANDARD += "presence_penalty frequency_penalty top_logprobs response_format reasoning_effort".split()
_VLLMS = "top_k min_p repetition_penalty ignore_eos min_tokens priority structured_outputs".split()
_OPTIONAL = ("cache_salt", "prompt_cache_key", "safety_identifier", "user", "store")  # a backend may refuse
_READ_HERE = {*_OPTIONAL, "model", "metadata", "session_id", "request_id", "stream_options", "max_tokens"}
_READ_HERE |= {"chat_template_kwargs", "continue_final_message", "prompt_cache_options"}
_CLIENTS_FAULTS = (400, 413, 422, 429)  # any other status is the operator's to mend
_FAILED = ("abort", "aborted", "cancelled", "error", "insufficient_system_resource")  # as reasons to finish
_REFUSAL_S = 2.0
_MAX_LISTED = 32

T = TypeVar("T")


class _Silence:
    """The time spent waiting for a backend since it last wrote something. A keep-alive is nothing."""

    def __init__(self, limit_s: float) -> None:
        self._limit_s, self._seconds = limit_s, 0.0

    async def within(self, waiting: Awaitable[T]) -> T:
        """Raises TimeoutError at the limit."""
        began = time.monotonic()
        async with asyncio.timeout(self._limit_s - self._seconds):
            result = await waiting
        self._seconds += time.monotonic() - began
        return result

    def end(self) -> None:
        self._seconds = 0


class RemoteBackend:
    """The `Backend` for an OpenAI-compatible server."""

    can_call = True

    def __init__(self, name: str, settings: BackendSettings, longest: int) -> None:
        """`longest` stands for the backend's longest prompt, if the settings give none."""
        self._name, self._settings, self.longest = name, settings, settings.context or longest
        self._refused = defaultdict[str, set[str]](set)  # by tenant, so that none can unsalt another
        key = os.environ[settings.api_key_env] if settings.api_key_env else ""
        self._client = httpx.AsyncClient(
            base_url=settings.url,
            headers={"authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(None, connect=10),
            limits=httpx.Limits(max_connections=None),
        )

    def interjecting_role(self, turn: Turn) -> Role:
        return "user"

    async def start(self, request: GenerationRequest) -> AsyncGenerator[Event, None]:
        return await begun(self._events(replace(request, turn=inlined(request.turn))))

    async def _events(self, request: GenerationRequest) -> AsyncGenerator[Event, None]:
        turn, body = request.turn, self._body(request.turn, request.mask)
        conversation = turn.conversation.id
        run = request.run
        run.has_begun = lambda: run.first_token_at is not None
        session = {"x-session-id": digest(turn.tenant, conversation).hex()}  # for a router's cache affinity
        reader, names = ChunkReader(None, silent=turn.prewarm), {tool.name for tool in request.mask.tools}
        headers = session | request.caller.timeline.headers()
        with self._faults():
            silence = _Silence(self._settings.timeout_s)
            sending = asyncio.ensure_future(silence.within(self._send(turn.tenant, body, headers)))
            try:
                # A refusal comes soon, and sets the status. A stream that waits longer needs heartbeats.
                is_prompt = (await asyncio.wait([sending], timeout=_REFUSAL_S))[0]
                if not is_prompt:
                    yield Pending()
                response = await sending
                if not response.is_success:
                    raise self._refusal(response.status_code, await silence.within(response.aread()))
                if is_prompt:
                    yield Pending()
                async for chunk in self._chunks(response, turn.stream, silence):
                    if turn.stream and not run.has_begun():
                        run.first_token_at = time.monotonic()
                    self._check_reasons(chunk)
                    for event in reader.add(chunk, _usage(chunk["usage"])):
                        if isinstance(event, Delta):
                            self._check_names([piece.name for piece in event.calls], names)
                        elif isinstance(event, End):
                            self._check(event, names, request.mask, body.get("n") or 1, reader)
                            changes = (
                                *turn.changes,
                                *self._left_out(turn, body),
                                Change(ChangeKind.ROUTED, self._name),
                            )
                            event = replace(event, report=Report(conversation, None, changes))
                        yield event
            finally:
                if not sending.cancel() and not sending.cancelled() and not sending.exception():
                    await sending.result().aclose()

    async def _send(self, tenant: str, body: Json, headers: dict[str, str]) -> httpx.Response:
        """An optional field that the backend refuses by name is left out, for good if that helps."""
        refused = set(self._refused[tenant])
        while True:
            asked = without(body, *refused)
            sent = self._client.build_request("POST", "chat/completions", json=asked, headers=headers)
            response = await self._client.send(sent, stream=True)
            if response.is_success:
                self._refused[tenant] |= refused
            if response.status_code not in (400, 422):
                return response
            words = set(re.findall(r"\w+", (await response.aread()).decode(errors="replace")))
            if not (named := words.intersection(_OPTIONAL, asked)):
                return response
            refused |= named

    def _left_out(self, turn: Turn, body: Json) -> list[Change]:
        fields = [key for key, value in turn.sampling.items() if value and key not in {*body, *_READ_HERE}]
        fields += sorted(self._refused[turn.tenant].intersection(body))
        fields += ["cache_control"] * bool(turn.breakpoints)
        if not self._settings.vllm:
            derived = ("enable_thinking", "reasoning_effort") if "reasoning_effort" in body else ()
            fields += [key for key in turn.template_options if key not in derived]
            fields += [f"{one.where}.reasoning" for one in turn.messages if one.reasoning][-1:]
        changes = (Change(ChangeKind.FIELD_IGNORED, field[:64]) for field in dict.fromkeys(fields))
        return [change for change in changes if change not in turn.changes][:_MAX_LISTED]

    def _body(self, turn: Turn, mask: Mask) -> Json:
        """A backend can't be given a mask, so it is given only the tools that are allowed."""
        is_vllm, messages = self._settings.vllm, [chat_message(message) for message in turn.messages]
        fields = _STANDARD + _VLLMS if is_vllm else _STANDARD
        body = {key: turn.sampling[key] for key in fields if turn.sampling.get(key) is not None}
        if "max_completion_tokens" in body:
            body.pop("max_tokens", None)
        body |= turn.standard
        if turn.tenant:  # the backend has one key for all tenants
            body["prompt_cache_key"] = digest("key", turn.tenant, body.get("prompt_cache_key", "")).hex()
        if is_vllm or turn.tenant or turn.sampling.get("cache_salt"):
            body["cache_salt"] = digest(turn.tenant, str(turn.sampling.get("cache_salt"))).hex()
        if is_vllm:
            body["chat_template_kwargs"] = dict(turn.template_options)
            body |= {"add_generation_prompt": False, "continue_final_message": True} if turn.prefill else {}
        elif turn.prefill or turn.sampling.get("structured_outputs"):
            raise RequestError(f"the backend {self._name!r} takes no prefill and no structured_outputs")
        else:
            messages = [without(one, "reasoning") for one in messages]
        if turn.prewarm:
            body = {key: value for key, value in body.items() if "_tokens" not in key} | {"max_tokens": 1}
        if mask.tools:
            functions = ({k: v for k, v in tool.definition()["function"].items() if v} for tool in mask.tools)
            body["tools"] = [{"type": "function", "function": function} for function in functions]
            body["tool_choice"] = mask.mode
            body |= {"parallel_tool_calls": False} if mask.max_calls == 1 else {}
        body |= {"stream": True, "stream_options": {"include_usage": True}} if turn.stream else {}
        return body | {"model": self._settings.model, "messages": messages}

    async def _chunks(
        self, response: httpx.Response, streamed: bool, silence: _Silence
    ) -> AsyncIterator[Json]:
        """In vLLM's form, where the usage comes once, last, and alone."""
        if not streamed:
            whole = from_json(await silence.within(response.aread()))
            yield _tidied(whole, "message") | {"object": "chat.completion"}
            return
        last: Json = {}
        usage, lines = None, _lines(response)
        while (line := await silence.within(anext(lines, None))) is not None:
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                last = from_json(data) | {"object": "chat.completion.chunk"}
                if last.get("error"):
                    raise self._refusal(500, data)
                usage = last.get("usage") or usage
                if last.get("choices"):
                    chunk: Json = _tidied(last, "delta") | {"usage": None}
                    if any(any(without(one["delta"], "role").values()) for one in chunk["choices"]):
                        silence.end()
                    yield chunk
        yield _tidied(last | {"choices": [], "usage": usage}, "delta")

    def _check_reasons(self, chunk: Json) -> None:
        for reason in (choice.get("finish_reason") for choice in chunk["choices"]):
            if reason in _FAILED:
                raise RequestError(f"the backend {self._name!r} ended its reply with {reason!r}", status=502)

    def _check(self, end: End, allowed: set[str], mask: Mask, choices: int, reader: ChunkReader) -> None:
        calls = [call.name for ending in end.endings for call in ending.message.calls]
        if len(end.endings) < max(choices, reader.begun):
            raise RequestError(f"the backend {self._name!r} broke off its reply", status=502)
        self._check_names(calls, allowed)
        if reader.broken:
            problem = f"called {reader.broken[0]!r} with arguments that are no JSON object"
            raise RequestError(f"the backend {self._name!r} {problem}", status=502)
        if mask.mode == "required" and not calls and end.endings[0].reason != "length":
            raise RequestError(f"the backend {self._name!r} made no call, and one is required", status=502)

    def _check_names(self, called: list[str], allowed: set[str]) -> None:
        if refused := set(called) - allowed:
            raise RequestError(
                f"the backend {self._name!r} called {min(refused)!r}, which is not allowed", status=502
            )

    def _refusal(self, status: int, body: bytes) -> RequestError:
        """Only a client's own fault is passed on: the others' words may quote the operator's key."""
        if status not in _CLIENTS_FAULTS:
            return RequestError(f"the backend {self._name!r} failed with status {status}", status=502)
        text = body[:600].decode(errors="replace")
        return RequestError(f"the backend {self._name!r} refused the request: {text}", status=status)

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            problem = f"wrote nothing for {self._settings.timeout_s:g} s, which is its timeout_s"
            raise RequestError(f"the backend {self._name!r} {problem}", status=504) from None
        except httpx.HTTPError as error:
            logger.warning("The backend %r failed: %r", self._name, error)
            raise RequestError(
                f"the backend {self._name!r} didn't answer: {type(error).__name__}", status=502
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise RequestError(
                f"the backend {self._name!r} sent no Chat Completions reply", status=502
            ) from error


async def _lines(response: httpx.Response) -> AsyncIterator[bytes]:
    """httpx's own would also end a line at U+2028, which JSON may hold."""
    rest = b""
    async for data in response.aiter_bytes():
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            yield line
    yield rest


def _tidied(chunk: Json, part: str) -> Json:
    for choice in chunk["choices"]:
        own = choice[part] = choice.get(part) or {}
        if reasoning := own.pop("reasoning_content", None):
            own["reasoning"] = reasoning
    chunk.pop("warmline", None)
    return chunk | {"usage": {"prompt_tokens": 0, "completion_tokens": 0} | (chunk.get("usage") or {})}


def _usage(counts: Json | None) -> Usage:
    counts = counts or {}
    cached = (counts.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return Usage(counts.get("prompt_tokens") or 0, cached)
