"""What the three protocols share."""

import json
import re
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import suppress
from secrets import token_hex
from typing import Annotated, Any, Literal, Protocol, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import from_json, to_json

from warmline.server.api import parity
from warmline.server.changes import Change, ChangeKind
from warmline.server.config import Options, describe
from warmline.server.planner.notes import tools_note
from warmline.server.reply import End, Event
from warmline.server.turn import Breakpoint, Json, Message, RequestError, Tool, TooLong, Turn, digest
from warmline.server.users import EndUser

MAX_MESSAGES = 20_000
MAX_TOOLS = 1024
MAX_SCHEMA_BYTES = 1 << 20
MAX_BREAKPOINTS = 4
MAX_ID = 1024

SECONDS = {"5m": 300, "30m": 1800, "1h": 3600, "12h": 43200, "24h": 86400, "in_memory": 300, "in-memory": 300}

# Claude Code's, new in every request. A gateway may join the instructions to its last field.
_BILLING_LINE = re.compile(r"(?m)^x-anthropic-billing-header:(?: ?\w+=[^\s;]*(?:;|(?=\r?$)))*[^\S\n]*\n?")
_SURROGATE = re.compile(rb"(?i)\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2})")
_ROUTE = re.compile(r"[0-9a-fA-F]{8}")
_STANDARD = ("user", "safety_identifier", "prompt_cache_key")
_SHORT = (*_STANDARD, "model", "request_id", "session_id", "cache_salt", "previous_response_id")
_TOOL_NAME = re.compile(r'[^\x00-\x1f"\\<>\[\]]{1,256}')

M = TypeVar("M", bound=BaseModel)


class Exchange(Protocol):
    """One request in one protocol. Making it raises `RequestError` if the request is malformed."""

    path: str
    id: str
    turn: Turn
    options: Options

    def replayable(self) -> Json:
        """The body, in a form that needs no earlier request."""

    def stream(self, events: AsyncIterator[Event]) -> AsyncIterator[str]: ...

    async def whole(self, events: AsyncIterator[Event]) -> Json: ...

    def stream_error(self, refusal: RequestError) -> str: ...

    def heartbeat(self) -> str:
        """An event that says nothing. Clients don't count a comment as a sign of life."""


class Shape(BaseModel):
    """Part of a request. Clients send many fields that mean nothing here, so unknown ones are let be."""

    model_config = ConfigDict(extra="allow")

    def unread(self, place: str) -> list[Change]:
        """For a part of a message, since the model sees none of those."""
        extra = self.__pydantic_extra__
        return parity.unread(extra, place) if extra else []


def _as_parts(value: Any) -> Any:
    if isinstance(value, list):
        return [{"type": "text", "text": part} if isinstance(part, str) else part for part in value]
    return [] if value is None else _as_parts([value]) if isinstance(value, str) else value


TextOrParts = BeforeValidator(_as_parts)
OrEmpty = BeforeValidator(lambda value: [] if value is None else value)


class CacheControl(Shape):
    """Anthropic's mark of a breakpoint."""

    type: Literal["ephemeral"] = "ephemeral"
    ttl: Literal["5m", "1h"] = "5m"


class CacheBreakpoint(Shape):
    """OpenAI's mark of a breakpoint."""

    ttl: Literal["30m", "12h"] | None = None


class Markable(Shape):
    """A part of a request that may mark a breakpoint. Gateways mix the vendors' marks, so both count."""

    cache_control: CacheControl | None = None
    prompt_cache_breakpoint: CacheBreakpoint | None = None

    def marks(self, index: int, default_ttl: str = "30m") -> list[Breakpoint]:
        if self.prompt_cache_breakpoint:
            return [Breakpoint(index, SECONDS[self.prompt_cache_breakpoint.ttl or default_ttl])]
        return [Breakpoint(index, SECONDS[self.cache_control.ttl])] if self.cache_control else []


class Request(Markable):
    """The fields that all three protocols have."""

    model: str | None = None
    stream: bool | None = False
    chat_template_kwargs: Json | None = None
    warmline: Annotated[Options, BeforeValidator(lambda value: {} if value is None else value)] = Options()

    def template_options(self, effort: str | None) -> Json:
        """As vLLM derives them."""
        derived = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        options = derived | (self.chat_template_kwargs or {})
        return {key: value for key, value in options.items() if value is not None}


class _Sampling(BaseModel):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    priority: int | None = Field(default=None, gt=-(1 << 63), lt=1 << 63)
    top_k: int | None = Field(default=None, lt=1 << 31)


class CacheOptions(Shape):
    """OpenAI's `prompt_cache_options`."""

    mode: Literal["implicit", "explicit"] = "implicit"
    ttl: Literal["30m", "12h"] = "30m"
    prewarm: bool = False
    comparison_response_id: str | None = None


class OpenAIRequest(Request):
    """The fields that Chat Completions and Responses share."""

    parallel_tool_calls: bool | None = True
    prompt_cache_key: str | None = Field(default=None, max_length=MAX_ID)
    prompt_cache_options: CacheOptions | None = None
    prompt_cache_retention: Literal["in_memory", "in-memory", "24h"] | None = None

    @property
    def cache(self) -> CacheOptions:
        return self.prompt_cache_options or CacheOptions()

    def breakpoints(self, explicit: Sequence[Breakpoint], last: int) -> tuple[Breakpoint, ...]:
        """The latest four count. Asking for caching at all puts an implicit one at the end."""
        implicit = self.marks(last)
        if self.prompt_cache_retention:
            implicit = [Breakpoint(last, SECONDS[self.prompt_cache_retention])]
        elif self.prompt_cache_options:
            implicit = [Breakpoint(last, SECONDS[self.cache.ttl])]
        return tuple([*explicit, *(implicit if self.cache.mode == "implicit" else ())][-MAX_BREAKPOINTS:])


def read(shape: type[M], value: Any, place: str = "") -> M:
    try:
        return shape.model_validate(value)
    except ValidationError as error:
        problem = describe(error, place)
        raise RequestError(problem, problem.partition(": ")[0]) from None


def conversation_id(headers: Mapping[str, str], named: str | None = None) -> str:
    """The most particular id wins: sub-agents share a session. `named` is the body's."""
    given = [
        *map(headers.get, ("thread-id", "x-session-id", "session-id")),
        named,
        headers.get("x-session-affinity"),
    ]
    if session := headers.get("x-claude-code-session-id"):
        given = ["/".join(filter(None, [session, headers.get("x-claude-code-agent-id")]))]
    if len(name := next(filter(None, given), "")) > MAX_ID:
        raise RequestError(f"the conversation's id is over {MAX_ID} characters")
    return name


def new_id(prefix: str, headers: Mapping[str, str]) -> str:
    """It begins with the router's hash of its conversation, so a request that names it can be sent there."""
    route = headers.get("x-warmline-route", "")
    return f"{prefix}_{route.lower() if _ROUTE.fullmatch(route) else token_hex(4)}{token_hex(8)}"


def identity(
    body: Json, headers: Mapping[str, str], session: str | None = None, cache_key: str | None = None
) -> Json:
    """The fields of a `Turn` that say whose it is. They outlive the request, so each has a limit."""
    name, users = conversation_id(headers, session), named_users(body)
    kept = {key: body.get(key) for key in _SHORT} | {"x-request-id": headers.get("x-request-id")}
    for key, value in (kept | {"metadata.user_id": users[-1]}).items():
        if len(str(value)) > MAX_ID:
            raise RequestError(f"{key}: it is over {MAX_ID} characters", key)
    given = sorted({json.dumps(user) for user in users if user not in (None, "")})
    standard = {"user": users[-1]} | {key: body[key] for key in _STANDARD if body.get(key)}
    return {
        "name": name or cache_key or "",
        "cache_key": "" if name else cache_key or "",
        "correlation": digest(one) if (one := headers.get("x-correlation-id")) else b"",
        "user": digest(*given).hex() if given else "",
        "end_user": EndUser.of(users),
        "standard": {key: str(value) for key, value in standard.items() if value}
        | ({"store": False} if body.get("store") is False else {}),
    }


def named_users(body: Json) -> list[Any]:
    """What each of the three fields for an end user holds."""
    metadata = body.get("metadata")
    user_id = metadata.get("user_id") if isinstance(metadata, dict) else None
    return [body.get("user"), body.get("safety_identifier"), user_id]


def instructions(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(filter(None, (_BILLING_LINE.sub("", text) for text in texts)))


def parsed(data: bytes, **options: Any) -> Any:
    """JSON, where half of a surrogate pair reads as U+FFFD: a client that cuts a text may cut an emoji."""
    try:
        return from_json(data, **options)
    except ValueError:
        return from_json(_SURROGATE.sub(lambda match: rb"\ufffd" if match[1] else match[0], data), **options)


def arguments(value: str | Json | None, changes: list[Change] | None = None, where: str = "") -> Json:
    """Templates need an object. A cut call keeps what it has, and other text is one argument."""
    if not isinstance(value, str) or not value.strip():
        return value if isinstance(value, dict) else {}
    with suppress(ValueError):
        if isinstance(whole := parsed(value.encode()), dict) or whole is None:
            return whole or {}
    if changes is not None:
        changes.append(Change(ChangeKind.ARGUMENTS_REPAIRED, where))
    with suppress(ValueError):
        inner = parsed(value.encode(), allow_partial="trailing-strings")
        inner = parsed(inner.encode()) if isinstance(inner, str) else inner  # encoded twice
        if isinstance(inner, dict) and inner:
            return inner
    return {"arguments": value}


def texts_and_media(parts: Sequence[Json]) -> tuple[tuple[str, ...], tuple[Json, ...]]:
    """A message's `parts` and `media`, from parts in Chat's form."""
    texts = tuple(part["text"] for part in parts if part["type"] == "text")
    return texts, tuple(parts) if len(parts) > len(texts) else ()


def definitions(tools: Sequence[Tool], where: str) -> Message:
    """Tools that arrive in mid-history are defined in that place, so the head stays as it was."""
    return Message("system", (tools_note(tools),), where=where)


def check_tools(tools: Sequence[Tool]) -> tuple[Tool, ...]:
    if len(tools) > MAX_TOOLS:
        raise RequestError(f"there are {len(tools)} tools, and the limit is {MAX_TOOLS}", "tools")
    tools = list({(tool.meaning, tool.strict): tool for tool in tools}.values())
    for name, count in Counter(tool.name for tool in tools).items():
        if count > 1:
            raise RequestError(f"two tools are named {name!r}, and they differ", "tools")
        if not _TOOL_NAME.fullmatch(name):
            problem = "must be 1 to 256 characters, with no quotes, brackets or control characters"
            raise RequestError(f"the tool name {name[:80]!r} {problem}", "tools")
    for tool in tools:
        if len(tool.schema_text) > MAX_SCHEMA_BYTES:
            raise RequestError(f"the schema of tool {tool.name!r} is over {MAX_SCHEMA_BYTES} bytes", "tools")
    return tuple(tools)


def hosted_choice(name: str) -> RequestError:
    return RequestError(
        f"tool_choice names {name[:80]!r}, a hosted tool, which only its vendor's servers can run. "
        "Define it as a function that your client runs, or choose another tool.",
        "tool_choice",
    )


def check_sampling(fields: Json) -> Json:
    """vLLM checks the rest, but only after we have read these."""
    fields = fields | read(_Sampling, fields).model_dump(exclude_unset=True)
    for key in ("response_format", "structured_outputs"):
        if len(json.dumps(fields.get(key))) > MAX_SCHEMA_BYTES:
            raise RequestError(f"the reply's format is over {MAX_SCHEMA_BYTES} bytes", key)
    return fields


def passed_on(body: Json) -> Json:
    return {key: body[key] for key in parity.PASSED_ON if body.get(key) is not None}


def report(end: End) -> Json:
    return {"warmline": end.report.json()} if end.report else {}


def sse(data: Json, named: bool = True) -> str:
    name = f"event: {data['type']}\n" if named else ""
    # ASCII, since some clients also split lines at U+2028 and its like.
    return f"{name}data: {to_json(data, ensure_ascii=True).decode()}\n\n"


def openai_error(refusal: RequestError) -> Json:
    kind = "invalid_request_error" if refusal.status < 500 else "server_error"
    error = {"message": str(refusal), "type": kind, "param": refusal.param, "code": None}
    if (refusal.param, refusal.status) == ("previous_response_id", 404):
        error["code"] = "previous_response_not_found"  # on which a client sends its whole history again
    if isinstance(refusal, TooLong):
        error["code"] = "context_length_exceeded"
        error["message"] = (
            f"This model's maximum context length is {refusal.limit} tokens. However, your messages "
            f"resulted in {refusal.tokens} tokens. Please reduce the length of the messages."
        )
    return {"error": error}
