"""Reads a request of OpenAI's Responses API."""

import base64
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from warmline.server.api import common, handover
from warmline.server.api.common import Markable, OrEmpty, Shape, TextOrParts, read
from warmline.server.api.responses_tools import ResponsesTool, Toolbox, flat_name
from warmline.server.changes import Change, ChangeKind
from warmline.server.planner.notes import tools_note
from warmline.server.turn import Breakpoint, Call, Edits, Json, Message, RequestError, Summarising, Turn

_SEAL = "warmline:"
_CALLS = {f"{kind}_call{end}" for kind in ("function", "custom_tool") for end in ("", "_output")}
_ITEM_ID = re.compile(r"(?:msg|rs)_([0-9a-f]{24})[0-9a-f]{4,}")


class Part(Markable):
    """A part of an item's content."""

    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None


Parts = Annotated[list[Part], TextOrParts]


class Item(Markable):
    """An item of `input`, with the fields of every type."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts = Field(default_factory=list)
    summary: Parts = Field(default_factory=list)
    output: Parts = Field(default_factory=list)
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str = ""
    status: str | None = None
    tools: list[ResponsesTool] = Field(default_factory=list)


class Reasoning(Shape):
    """The request's `reasoning`."""

    effort: str | None = None


class Text(Shape):
    """The request's `text`, which holds the reply's format."""

    format: Json | None = None


class ContextManagement(Shape):
    """The size at which the request wants a summary."""

    type: Literal["compaction"]
    compact_threshold: int | None = Field(default=None, ge=0)


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponsesRequest(common.OpenAIRequest):
    """The body of a Responses request."""

    input: Annotated[list[Json], BeforeValidator(_as_items), Field(max_length=common.MAX_MESSAGES)]
    instructions: str | None = None
    tools: Annotated[list[ResponsesTool], OrEmpty] = Field(default_factory=list)
    tool_choice: Any = None
    max_output_tokens: int | None = Field(default=None, gt=0)
    reasoning: Reasoning | None = None
    text: Text | None = None
    include: Annotated[list[str], OrEmpty] = Field(default_factory=list)
    store: bool | None = True
    previous_response_id: str | None = None
    context_management: Annotated[list[ContextManagement], OrEmpty] = Field(
        default_factory=list, max_length=1
    )
    background: Literal[False] | None = None
    conversation: None = None


def seal(reasoning: str) -> str:
    """For `encrypted_content`, the only part of reasoning that some clients send back. It is not a secret."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def _unseal(sealed: str | None) -> str:
    try:
        return base64.b64decode(sealed[len(_SEAL) :]).decode() if sealed and sealed.startswith(_SEAL) else ""
    except ValueError:
        return ""


def to_turn(
    request: ResponsesRequest,
    earlier: Sequence[Json],
    body: Json,
    headers: Mapping[str, str],
    toolbox: Toolbox,
) -> Turn:
    """`earlier` are the stored items that `previous_response_id` stands for."""
    given = common.instructions([request.instructions or ""])
    messages = [Message("system", given, where="instructions")] if given else []
    marks: list[Breakpoint] = [mark for tool in request.tools for mark in tool.marks(-1, request.cache.ttl)]
    changes = []
    summarising = next((Summarising(one.compact_threshold) for one in request.context_management), None)
    for index, raw in enumerate([*earlier, *request.input], -len(earlier)):
        where = f"input[{index}]" if index >= 0 else "previous_response_id"
        if _is_hosted(raw.get("type")):
            changes.append(Change(ChangeKind.HOSTED_ITEM_IGNORED, where))
            continue
        item = read(Item, raw, where)
        if item.type == "compaction":
            messages = handover.resume(messages, item.encrypted_content, None, where)
            marks = handover.in_head(marks, messages)
        elif item.type == "compaction_trigger":
            if index != len(request.input) - 1:
                raise RequestError(f"{where}: a compaction_trigger must be the last item", where)
            summarising = Summarising(now=True, pause=True)
        elif message := _message(item, where, toolbox):
            if messages and _continues(messages[-1], message):
                last = messages.pop()
                message = replace(last, parts=last.parts + message.parts, calls=last.calls + message.calls)
            messages.append(message)
        for part in (*item.content, *item.output, item):
            marks += part.marks(len(messages) - 1, request.cache.ttl)
    if not messages:
        raise RequestError("input: there is no content", "input")

    sampling = common.passed_on(body) | {"max_tokens": request.max_output_tokens}
    if request.text and (form := request.text.format) and form.get("type") != "text":
        schema = {"json_schema": {"name": "output"} | form} if form.get("type") == "json_schema" else {}
        sampling["response_format"] = {"type": form.get("type")} | schema
    unfinished = bool(request.input) and request.input[-1].get("status") in ("in_progress", "incomplete")
    return Turn(
        messages=tuple(messages),
        tools=common.check_tools(list(toolbox.tools.values())),
        choice=toolbox.choice(request.tool_choice, request.parallel_tool_calls is not False),
        model=request.model or "",
        **common.identity(body, headers, cache_key=request.prompt_cache_key),
        cited=_cited([*earlier, *request.input], request.previous_response_id),
        breakpoints=request.breakpoints(marks, len(messages) - 1),
        prefill=unfinished and messages[-1].role == "assistant" and not messages[-1].calls,
        prewarm=request.cache.prewarm,
        stream=bool(request.stream),
        compare_with=request.cache.comparison_response_id,
        template_options=request.template_options(request.reasoning.effort if request.reasoning else None),
        sampling=common.check_sampling(sampling),
        changes=(*toolbox.changes, *changes),
        edits=Edits(summarising=summarising),
    )


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It holds its response's id, so a client that sends the item back cites that response."""
    return f"{prefix}_{response_id.removeprefix('resp_')}{index:04x}"


def _cited(items: Sequence[Json], previous: str | None) -> tuple[str, ...]:
    found = (_ITEM_ID.fullmatch(str(item.get("id"))) for item in items)
    return tuple(dict.fromkeys(filter(None, [*(f"resp_{match[1]}" for match in found if match), previous])))


def _is_hosted(kind: Any) -> bool:
    """Whether it is the type of an item that a tool of OpenAI's own leaves."""
    is_call = isinstance(kind, str) and kind.endswith(("_call", "_call_output", "_list_tools"))
    return is_call and kind not in _CALLS and kind != "tool_search_call"


def _continues(last: Message, message: Message) -> bool:
    """One reply is several items: reasoning, then text, then calls."""
    both = last.role == message.role == "assistant"
    return both and not message.reasoning and not (last.parts and message.parts and not last.calls)


def _message(item: Item, where: str, toolbox: Toolbox) -> Message | None:
    def need(field: str) -> Any:
        if (value := getattr(item, field)) is None:
            raise RequestError(f"{where}.{field}: Field required", where)
        return value

    def call(name: str, arguments: Json) -> Message:
        return Message("assistant", calls=(Call(item.call_id or "", name, arguments),), where=where)

    match item.type:
        case "message":
            parts, media = _content(item.content, f"{where}.content")
            parts = common.instructions(parts) if item.role in ("system", "developer") else parts
            return Message(need("role"), parts, media=media, where=where)
        case "reasoning":
            text = _text(item.content) or _unseal(item.encrypted_content) or _text(item.summary)
            return Message("assistant", reasoning=text, where=where) if text else None
        case "function_call":
            return call(flat_name(need("name"), item.namespace), common.arguments(item.arguments))
        case "custom_tool_call":
            return call(flat_name(need("name"), item.namespace), {"input": item.input})
        case "tool_search_call":
            return call("tool_search", common.arguments(item.arguments))
        case "function_call_output" | "custom_tool_call_output":
            parts, media = _content(item.output, f"{where}.output")
            return Message("tool", parts, call_id=need("call_id"), media=media, where=where)
        case "tool_search_output":
            tools = toolbox.load(item.tools, where)
            text = tools_note(tools) if tools else "No further tools were found."
            return Message("tool", (text,), call_id=item.call_id or "", where=where)
        case "additional_tools":
            tools = toolbox.load(item.tools, where)
            return common.definitions(tools, where) if tools else None
    raise RequestError(f"{where}: an item of type {item.type!r} can't be served", where)


def _text(parts: list[Part]) -> str:
    return "".join(part.text or "" for part in parts)


def _content(content: list[Part], where: str) -> tuple[tuple[str, ...], tuple[Json, ...]]:
    parts: list[Json] = []
    for index, part in enumerate(content):
        if part.type == "input_image" and part.image_url:
            parts.append({"type": "image_url", "image_url": {"url": part.image_url}})
        elif part.text is None and part.refusal is None:
            raise RequestError(
                f"{where}[{index}]: a part of type {part.type!r} with this content can't be served", where
            )
        elif text := part.text or part.refusal:
            parts.append({"type": "text", "text": text})
    return common.texts_and_media(parts)
