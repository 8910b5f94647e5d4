"""Reads a request of OpenAI's Chat Completions."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args
from weakref import WeakValueDictionary

from pydantic import Field, SkipValidation
from pydantic_core import to_json

from warmline.server.api import common, parity, unusable
from warmline.server.api.common import Markable, OrEmpty, Shape, TextOrParts, read
from warmline.server.api.responses_tools import InputFormat, custom_tool
from warmline.server.changes import Change, ChangeKind
from warmline.server.shapes import without
from warmline.server.turn import Call, Json, Message, Mode, RequestError, Role, Tool, ToolChoice, Turn, digest

_CONTROLS = ("documents", "add_generation_prompt")  # of the template
_MEDIA = (
    "image_url",
    "image_embeds",
    "input_audio",
    "audio_url",
    "audio_embeds",
    "video_url",
    "video_embeds",
)
_ROLES: dict[str, Role] = {role: role for role in get_args(Role)}
_ROLES |= {
    "function": "tool",
    "ipython": "tool",
    "observation": "tool",
    "model": "assistant",
    "ai": "assistant",
}
_OURS = {"messages", "tools", "tool_choice", "parallel_tool_calls", "warmline", "stream", "cache_control"}
# The messages that a ledger still has, so that a history which is sent again is not read again.
_READ: WeakValueDictionary[bytes, Message] = WeakValueDictionary()


class Part(Markable):
    """A part of a message's content."""

    type: str = "text"
    text: str | None = None

    @property
    def as_text(self) -> str | None:
        """None unless it is text, or a refusal."""
        refusal = (self.model_extra or {}).get("refusal")
        return refusal if self.text is None and isinstance(refusal, str) else self.text


class Invocation(Shape):
    """The function that a call names, with its arguments."""

    name: str
    arguments: str | Json | None = None


class Custom(Shape):
    """A tool that takes bare text, or a call to one."""

    name: str
    input: str = ""
    description: str | None = None
    format: Json | None = None


class ToolCall(Shape):
    """A call in an assistant's message."""

    id: str | None = None
    function: Invocation | None = None
    custom: Custom | None = None


class ChatMessage(Markable):
    """A message of the request."""

    role: str = Field(min_length=1, max_length=64)
    content: Annotated[list[Part], TextOrParts] = Field(default_factory=list)
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], OrEmpty] = Field(default_factory=list)
    function_call: Invocation | None = None
    refusal: str | None = None
    audio: Json | None = None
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

    type: str = "function"
    function: Function | None = None
    custom: Custom | None = None

    def name(self, place: str) -> str:
        if self.type not in ("function", "custom"):
            raise common.hosted_choice(self.type)
        if (own := self.custom if self.type == "custom" else self.function) is None:
            raise RequestError(
                f"{place}.{'custom' if self.type == 'custom' else 'function'}: Field required", place
            )
        return own.name


class AllowedTools(Shape):
    """The subset of tools in a `tool_choice`."""

    mode: Literal["auto", "required"] = "auto"
    tools: list[ChatTool]


class StreamOptions(Shape):
    """The request's `stream_options`."""

    include_usage: bool | None = False


class ChatRequest(common.OpenAIRequest):
    """The body of a Chat Completions request."""

    messages: list[SkipValidation[ChatMessage]] = Field(min_length=1, max_length=common.MAX_MESSAGES)
    tools: Annotated[list[ChatTool], OrEmpty] = Field(default_factory=list)
    tool_choice: Any = None
    reasoning_effort: str | None = None
    stream_options: StreamOptions | None = None
    continue_final_message: bool = False
    session_id: str | None = None


def to_turn(request: ChatRequest, body: Json, headers: Mapping[str, str], tenant: str) -> Turn:
    ttl = request.cache.ttl
    marks = [mark for tool in request.tools for mark in tool.marks(-1, ttl)]
    changes = parity.CHAT.check(body)
    tools = [tool for at, one in enumerate(request.tools) if (tool := _tool(one, f"tools[{at}]", changes))]
    choice = _choice(request.tool_choice, request.parallel_tool_calls is not False)
    hosted = {one.type for one in request.tools} - {"function", "custom", *(tool.name for tool in tools)}
    if named := hosted.intersection(choice.names or ()):
        raise common.hosted_choice(min(named))
    controls = {key: body[key] for key in _CONTROLS if body.get(key) is not None}
    messages = []
    for index, raw in enumerate(request.messages):
        if (message := _READ.get(key := digest(f"{tenant} {index}", to_json(raw)))) is None:
            given, before = read(ChatMessage, raw, where := f"messages[{index}]"), len(changes) + len(marks)
            marks += [mark for part in (*given.content, given) for mark in part.marks(index, ttl)]
            message = _message(given, where, changes)
            if len(changes) + len(marks) == before:
                _READ[key] = message
        messages.append(message)
    return Turn(
        messages=tuple(messages),
        tools=common.check_tools(tools),
        choice=choice,
        model=request.model or "",
        **common.identity(body, headers, request.session_id, request.prompt_cache_key),
        breakpoints=request.breakpoints(marks, len(request.messages) - 1),
        prefill=request.continue_final_message,
        prewarm=request.cache.prewarm,
        stream=bool(request.stream),
        template_options=request.template_options(request.reasoning_effort) | controls,
        sampling=common.check_sampling(without(body, *_OURS, *parity.CHAT.ignored.split())),
        changes=parity.condensed(changes),
    )


def _tool(tool: ChatTool, place: str, changes: list[Change]) -> Tool | None:
    if tool.type not in ("function", "custom"):
        changes.append(Change(ChangeKind.HOSTED_TOOL_IGNORED, place))
        return None
    name = tool.name(place)
    changes += [one for part in (tool, tool.function, tool.custom) if part for one in part.unread(place)]
    if tool.type == "custom" and tool.custom:
        grammar = read(InputFormat, (tool.custom.format or {}).get("grammar") or {}, f"{place}.custom.format")
        return custom_tool(name, tool.custom.description, grammar, place, changes)
    assert tool.function
    return Tool(name, tool.function.description, tool.function.parameters, tool.function.strict)


def _message(message: ChatMessage, where: str, changes: list[Change]) -> Message:
    role, thoughts, parts = _ROLES.get(message.role.lower(), "user"), [], []
    if role != message.role and message.role != "function":
        changes.append(Change(ChangeKind.CONTENT_REPLACED, f"{where}.role"))
    changes += message.unread(where)
    for index, part in enumerate(message.content):
        if part.type == "text" and part.text:  # nearly all are
            changes += part.unread(f"{where}.content[{index}]")
            parts.append({"type": "text", "text": part.text})
            continue
        given, place = part.model_dump(exclude_unset=True), f"{where}.content[{index}]"
        if part.type in ("thinking", "reasoning") and role == "assistant":
            thoughts.append(str(given.get(part.type) or part.text or ""))
        elif part.text is None and any(given.get(key) is not None for key in _MEDIA):
            parts.append({"type": next(key for key in _MEDIA if given.get(key) is not None)} | given)
            if isinstance(image := given.get("image_url"), dict):
                changes += parity.unread(without(image, "url"), f"{place}.image_url")
        elif part.type == "text" and part.text is None and not part.model_extra:
            raise RequestError(f"{place}.text: Field required", where)
        elif (text := part.as_text) is not None:
            parts += [{"type": "text", "text": text}] if text else []
        else:
            parts.append({"type": "text", "text": unusable.as_text(given)})
            changes.append(Change(ChangeKind.CONTENT_REPLACED, place))
    if message.refusal or message.audio:
        parts.append(
            {
                "type": "text",
                "text": message.refusal or unusable.as_text({**(message.audio or {}), "type": "audio"}),
            }
        )
        changes.append(Change(ChangeKind.CONTENT_REPLACED, where))
    texts, media = common.texts_and_media(parts)
    legacy = [ToolCall(function=message.function_call)] if message.function_call else []
    if legacy and message.tool_calls:
        changes.append(Change(ChangeKind.FIELD_IGNORED, f"{where}.function_call"))
    return Message(
        role=role,
        parts=common.instructions(texts) if role in ("system", "developer") else texts,
        reasoning=message.reasoning or message.reasoning_content or "".join(thoughts),
        calls=tuple(
            _call(call, f"{where}.tool_calls[{at}]", changes)
            for at, call in enumerate(message.tool_calls or legacy)
        ),
        call_id=message.tool_call_id or "",
        name=message.name or "",
        media=media,
        where=where,
    )


def _call(call: ToolCall, place: str, changes: list[Change]) -> Call:
    if own := call.function or call.custom:
        changes += [*call.unread(place), *own.unread(place)]
    if call.function:
        return Call(
            call.id or "", call.function.name, common.arguments(call.function.arguments, changes, place)
        )
    if call.custom:
        return Call(call.id or "", call.custom.name, {"input": call.custom.input})
    if (kind := (call.model_extra or {}).get("type", "function")) in ("function", "custom"):
        raise RequestError(f"{place}.{kind}: Field required", place)
    changes.append(Change(ChangeKind.CONTENT_REPLACED, place))  # it stays a call, since a result answers it
    return Call(call.id or "", str(kind)[:64], {"input": unusable.as_text(call.model_dump())})


def _choice(value: Any, parallel: bool) -> ToolChoice:
    match value:
        case None | "auto" | "required" | "none":
            mode: Mode = value or "auto"
            return ToolChoice(mode, parallel=parallel)
        case {"type": "auto" | "required" | "none" as mode}:
            return ToolChoice(mode, parallel=parallel)
        case {"type": "allowed_tools"}:
            allowed = read(AllowedTools, value.get("allowed_tools"), "tool_choice.allowed_tools")
            names = tuple(tool.name("tool_choice.allowed_tools") for tool in allowed.tools)
            return ToolChoice(allowed.mode, names, parallel=parallel)
        case dict():
            return ToolChoice(
                "required", (read(ChatTool, value, "tool_choice").name("tool_choice"),), named=True
            )
    raise RequestError(
        'tool_choice must be "auto", "required", "none", a function or allowed_tools', "tool_choice"
    )
