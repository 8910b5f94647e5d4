"""OpenAI's Chat Completions."""

from collections.abc import AsyncIterator, Mapping
from secrets import token_hex
from typing import Annotated, Any, Literal

from pydantic import Field

from warmline.server.api import common
from warmline.server.api.common import Markable, OrEmpty, Shape, TextOrParts, read, sse
from warmline.server.planner.template import chat_call
from warmline.server.reply import Delta, End, Ending, Event
from warmline.server.shapes import without
from warmline.server.turn import Call, Json, Message, Mode, RequestError, Role, Tool, ToolChoice, Turn

_CONTROLS = ("documents", "add_generation_prompt")  # of the template
_OURS = {"messages", "tools", "tool_choice", "parallel_tool_calls", "warmline", "stream", "cache_control"}


class Part(Markable):
    """A part of a message's content."""

    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None

    @property
    def as_text(self) -> str | None:
        return next((text for text in (self.text, self.refusal, self.thinking) if text is not None), None)


class Invocation(Shape):
    """The function that a call names, with its arguments."""

    name: str
    arguments: str | Json | None = None


class ToolCall(Shape):
    """A call in an assistant's message."""

    id: str | None = None
    function: Invocation


class ChatMessage(Markable):
    """A message of the request."""

    role: Role | Literal["function"]
    content: Annotated[list[Part], TextOrParts] = Field(default_factory=list)
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], OrEmpty] = Field(default_factory=list)
    tool_call_id: str | None = None
    name: str | None = None


class Function(Shape):
    """A tool's definition."""

    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class ChatTool(Markable):
    """An entry of `tools`, or a tool that `tool_choice` names."""

    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Shape):
    """The subset of tools in a `tool_choice`."""

    mode: Literal["auto", "required"] = "auto"
    tools: list[ChatTool]


class StreamOptions(Shape):
    """The request's `stream_options`."""

    include_usage: bool | None = False


class ChatRequest(common.OpenAIRequest):
    """The body of a Chat Completions request."""

    messages: list[ChatMessage] = Field(min_length=1, max_length=common.MAX_MESSAGES)
    tools: Annotated[list[ChatTool], OrEmpty] = Field(default_factory=list)
    tool_choice: Any = None
    reasoning_effort: str | None = None
    stream_options: StreamOptions | None = None
    continue_final_message: bool = False
    session_id: str | None = None


class Chat:
    """An `Exchange` in Chat Completions."""

    path = "/v1/chat/completions"

    def __init__(self, body: Json, headers: Mapping[str, str]) -> None:
        request, self._body = read(ChatRequest, body), body
        self.id = f"chatcmpl-{headers.get('x-request-id') or body.get('request_id') or token_hex(12)}"
        self.options = request.warmline
        self._wants_usage = bool(request.stream_options and request.stream_options.include_usage)
        ttl = request.cache.ttl
        marks = [mark for tool in request.tools for mark in tool.marks(-1, ttl)]
        for index, message in enumerate(request.messages):
            marks += [mark for part in (*message.content, message) for mark in part.marks(index, ttl)]
        functions = (tool.function for tool in request.tools)
        tools = [Tool(one.name, one.description, one.parameters, one.strict) for one in functions]
        controls = {key: body[key] for key in _CONTROLS if body.get(key) is not None}
        self.turn = Turn(
            messages=tuple(_message(message, f"messages[{i}]") for i, message in enumerate(request.messages)),
            tools=common.check_tools(tools),
            choice=_choice(request.tool_choice, request.parallel_tool_calls is not False),
            model=request.model or "",
            **common.identity(body, headers, request.session_id, request.prompt_cache_key),
            breakpoints=request.breakpoints(marks, len(request.messages) - 1),
            prefill=request.continue_final_message,
            prewarm=request.cache.prewarm,
            stream=bool(request.stream),
            template_options=request.template_options(request.reasoning_effort) | controls,
            sampling=common.check_sampling(without(body, *_OURS)),
        )

    def replayable(self) -> Json:
        return self._body

    async def whole(self, events: AsyncIterator[Event]) -> Json:
        (end,) = [event async for event in events if isinstance(event, End)]
        for choice, ending in zip(end.chunk["choices"], end.endings, strict=True):
            message = ending.message
            choice["finish_reason"] = ending.reason
            choice["message"]["content"] = message.text or (None if message.calls else "")
            choice["message"]["reasoning"] = message.reasoning or None
            choice["message"].pop("tool_calls", None)
            if message.calls:
                choice["message"]["tool_calls"] = [chat_call(call) for call in message.calls]
        return end.chunk | {"id": self.id, "usage": _usage(end)} | common.report(end)

    async def stream(self, events: AsyncIterator[Event]) -> AsyncIterator[str]:
        async for event in events:
            if isinstance(event, Delta):
                yield sse(event.chunk | {"id": self.id}, named=False)
            elif isinstance(event, End):
                base = without(event.chunk, "usage") | {"id": self.id}
                choices = [one for at, ending in enumerate(event.endings) for one in _closing(at, ending)]
                chunks = [base | {"choices": [choice]} for choice in choices]
                if self._wants_usage:
                    chunks.append(base | {"choices": [], "usage": _usage(event)})
                chunks[-1] |= common.report(event)
                yield "".join(sse(chunk, named=False) for chunk in chunks) + "data: [DONE]\n\n"

    def stream_error(self, refusal: RequestError) -> str:
        return sse(common.openai_error(refusal), named=False) + "data: [DONE]\n\n"


def _message(message: ChatMessage, where: str) -> Message:
    texts = [text for part in message.content if (text := part.as_text)]
    has_media = any(part.as_text is None for part in message.content)
    for index, part in enumerate(message.content):
        if part.type == "text" and part.as_text is None and not part.model_extra:
            raise RequestError(f"{where}.content[{index}].text: Field required", where)
    return Message(
        role="tool" if message.role == "function" else message.role,
        parts=common.instructions(texts) if message.role in ("system", "developer") else tuple(texts),
        reasoning=message.reasoning or message.reasoning_content or "",
        calls=tuple(
            Call(call.id or "", call.function.name, common.arguments(call.function.arguments))
            for call in message.tool_calls
        ),
        call_id=message.tool_call_id or "",
        name=message.name or "",
        media=tuple(part.model_dump(exclude_unset=True) for part in message.content) if has_media else (),
        where=where,
    )


def _choice(value: Any, parallel: bool) -> ToolChoice:
    match value:
        case None | "auto" | "required" | "none":
            mode: Mode = value or "auto"
            return ToolChoice(mode, parallel=parallel)
        case {"type": "allowed_tools"}:
            allowed = read(AllowedTools, value.get("allowed_tools"), "tool_choice.allowed_tools")
            names = tuple(tool.function.name for tool in allowed.tools)
            return ToolChoice(allowed.mode, names, parallel=parallel)
        case dict():
            return ToolChoice("required", (read(ChatTool, value, "tool_choice").function.name,), named=True)
    raise RequestError(
        'tool_choice must be "auto", "required", "none", a function or allowed_tools', "tool_choice"
    )


def _closing(index: int, ending: Ending) -> list[Json]:
    calls = [{"index": number} | chat_call(call) for number, call in enumerate(ending.message.calls)]
    deltas: list[Json] = [{"delta": {"tool_calls": [call]}, "finish_reason": None} for call in calls]
    deltas.append({"delta": {}, "finish_reason": ending.reason, "stop_reason": ending.stop})
    return [{"index": index, "logprobs": None} | delta for delta in deltas]


def _usage(end: End) -> Json:
    usage, given = end.usage, end.chunk["usage"]
    details = {"cached_tokens": usage.cached, "cache_write_tokens": usage.written}
    thought = {"completion_tokens_details": {"reasoning_tokens": usage.reasoning}} if usage.reasoning else {}
    return (
        dict(given)
        | thought
        | {
            "completion_tokens": usage.output,
            "total_tokens": usage.prompt + usage.output,
            "prompt_tokens_details": (given.get("prompt_tokens_details") or {}) | details,
        }
    )
