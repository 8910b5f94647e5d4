"""Reads a request of OpenAI's Responses API."""

import base64
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import to_json

from warmline.server.api import common, handover, parity, unusable
from warmline.server.api.common import Markable, OrEmpty, Shape, TextOrParts, read
from warmline.server.api.responses_tools import ResponsesTool, Toolbox, flat_name
from warmline.server.changes import Change, ChangeKind
from warmline.server.planner.notes import tools_note
from warmline.server.turn import Breakpoint, Call, Edits, Json, Message, RequestError, Role, Summarising, Turn

_SEAL = "warmline:"
_CALLS = {f"{kind}_call{end}" for kind in ("function", "custom_tool") for end in ("", "_output")}
_KNOWN = {*_CALLS, "message", "reasoning", "compaction", "compaction_trigger", "additional_tools"}
_KNOWN |= {"tool_search_call", "tool_search_output"}
_TRIGGER = "compaction_trigger"
_ITEM_ID = re.compile(r"(?:msg|rs)_([0-9a-f]{24})[0-9a-f]{4,}")


class Part(Markable):
    """A part of an item's content."""

    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | Json | None = None


Parts = Annotated[list[Part], TextOrParts]


class Item(Markable):
    """An item of `input`, with the fields of every type."""

    type: str = "message"
    role: str | None = None
    content: Parts = Field(default_factory=list)
    summary: Parts = Field(default_factory=list)
    output: Annotated[
        Parts, BeforeValidator(lambda value: json.dumps(value) if isinstance(value, dict) else value)
    ] = Field(default_factory=list)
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


def _as_id(value: Any) -> Any:
    return value.get("id", value) if isinstance(value, dict) else value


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
    previous_response_id: str | None = Field(default=None, pattern="^[^/]*$")  # other rows' ids have one
    conversation: Annotated[str | None, BeforeValidator(_as_id)] = None
    context_management: Annotated[list[ContextManagement], OrEmpty] = Field(
        default_factory=list, max_length=1
    )
    session_id: str | None = None
    top_logprobs: int | None = None
    truncation: Literal["auto", "disabled"] | None = None


def seal(reasoning: str) -> str:
    """For `encrypted_content`, the only part of reasoning that some clients send back. It is not a secret."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def _unseal(sealed: str | None) -> str:
    try:
        return base64.b64decode(sealed[len(_SEAL) :]).decode() if sealed and sealed.startswith(_SEAL) else ""
    except ValueError:
        return ""


@dataclass
class History:
    """The items that have been read. A stored response keeps its own, so a turn reads only the rest."""

    source: tuple[object, ...]  # all else that they were read with
    toolbox: Toolbox
    ttl: str
    messages: list[Message]
    marks: list[Breakpoint]
    changes: list[Change] = field(default_factory=list)
    cited: dict[str, None] = field(default_factory=dict)
    is_joinable: bool = False
    items: int = 0

    @classmethod
    def of(cls, request: ResponsesRequest, body: Json, earlier: Sequence[Json], known: object) -> "History":
        """Of the stored items that a request follows. `known` may be that of the first of them."""
        given, ttl = common.instructions([request.instructions or ""]), request.cache.ttl
        head = [Message("system", given, where="instructions")] if given else []
        where = "conversation" if request.conversation else "previous_response_id"
        source = to_json(body.get("tools")), ttl, len(head), where
        if isinstance(known, History) and known.source == source:
            history = known.copy()
            history.messages[: len(head)] = head
        else:
            marks = [mark for tool in request.tools for mark in tool.marks(-1, ttl)]
            history = cls(source, Toolbox(request.tools), ttl, head, marks)
        for raw in earlier[history.items :]:
            history.add(raw, where)
        history.changes = list(parity.condensed(history.changes))
        return history

    def copy(self) -> "History":
        parts: Json = {
            name: getattr(self, name).copy() for name in ("toolbox", "messages", "marks", "changes", "cited")
        }
        return replace(self, **parts)

    def add(self, raw: Json, where: str) -> None:
        self.items += 1
        if match := _ITEM_ID.fullmatch(str(raw.get("id"))):
            self.cited[f"resp_{match[1]}"] = None
        if isinstance(kind := raw.get("type"), str) and kind not in _KNOWN:
            is_hosted = kind.endswith(("_call", "_call_output", "_list_tools"))
            self.changes.append(
                Change(ChangeKind.HOSTED_ITEM_IGNORED if is_hosted else ChangeKind.CONTENT_REPLACED, where)
            )
            role: Role = "assistant" if kind.endswith(("_call", "_request", "program")) else "user"
            _append(self.messages, Message(role, (unusable.as_text(raw),), where=where), joins=True)
            self.is_joinable = True
            return
        item = read(Item, raw, where)
        self.changes += item.unread(where)
        if item.type == "compaction":
            self.messages = handover.resume(self.messages, item.encrypted_content, None, where)
            self.marks = handover.in_head(self.marks, self.messages)
        elif item.type != _TRIGGER and (message := _message(item, where, self.toolbox, self.changes)):
            _append(self.messages, message, self.is_joinable)
            self.is_joinable = False
        for part in (*item.content, *item.output, item):
            self.marks += part.marks(len(self.messages) - 1, self.ttl)


def check_items(items: Sequence[Json]) -> None:
    history = History((), Toolbox([]), "30m", [], [])
    for index, raw in enumerate(items):
        history.add(raw, f"items[{index}]")


def to_turn(request: ResponsesRequest, history: History, body: Json, headers: Mapping[str, str]) -> Turn:
    """It adds the request's own items to `history`."""
    changes, toolbox = parity.RESPONSES.check(body), history.toolbox
    effort = request.reasoning.effort if request.reasoning else None
    summarising = next((Summarising(one.compact_threshold) for one in request.context_management), None)
    for index, raw in enumerate(request.input):
        where, is_last = f"input[{index}]", index == len(request.input) - 1
        history.add(raw, where)
        if raw.get("type") == _TRIGGER:
            if not is_last:
                raise RequestError(f"{where}: a compaction_trigger must be the last item", where)
            summarising = Summarising(now=True, pause=True)
        elif not is_last and raw.get("type", "message") in _KNOWN and raw.get("status") != "failed":
            history.changes += parity.unread(
                {"status": raw.get("status")}, where
            )  # the last may be a prefill
    if not (messages := history.messages):
        raise RequestError("input: there is no content", "input")

    sampling = common.passed_on(body) | {"max_tokens": request.max_output_tokens}
    if request.text and (form := request.text.format) and form.get("type") != "text":
        schema = {"json_schema": {"name": "output"} | form} if form.get("type") == "json_schema" else {}
        sampling["response_format"] = {"type": form.get("type")} | schema
    if "message.output_text.logprobs" in request.include:
        sampling |= {"logprobs": True, "top_logprobs": request.top_logprobs or 0}
    named: Json = {"name": request.conversation, "cache_key": ""} if request.conversation else {}
    unfinished = (
        not history.is_joinable
        and bool(request.input)
        and request.input[-1].get("status") in ("in_progress", "incomplete")
    )
    return Turn(
        messages=tuple(messages),
        tools=common.check_tools(list(toolbox.tools.values())),
        choice=toolbox.choice(request.tool_choice, request.parallel_tool_calls is not False),
        model=request.model or "",
        **common.identity(body, headers, request.session_id, request.prompt_cache_key) | named,
        cited=tuple(history.cited | dict.fromkeys(filter(None, [request.previous_response_id]))),
        breakpoints=request.breakpoints(history.marks, len(messages) - 1),
        prefill=unfinished and messages[-1].role == "assistant" and not messages[-1].calls,
        prewarm=request.cache.prewarm,
        stream=bool(request.stream),
        compare_with=request.cache.comparison_response_id,
        template_options=request.template_options(effort),
        sampling=common.check_sampling(sampling),
        changes=parity.condensed([*toolbox.changes, *changes, *history.changes]),
        edits=Edits(summarising=summarising),
    )


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It holds its response's id, so a client that sends the item back cites that response."""
    return f"{prefix}_{response_id.removeprefix('resp_')}{index:04x}"


def _append(messages: list[Message], message: Message, joins: bool) -> None:
    """One reply is several items: reasoning, then text, then calls. Many templates alternate roles."""
    last = messages[-1] if messages else None
    if last and last.role == message.role and not (message.reasoning or message.media or last.media):
        is_reply = last.role == "assistant" and not (last.parts and message.parts and not last.calls)
        if is_reply or (joins and last.role in ("user", "assistant")):
            messages[-1] = replace(last, parts=last.parts + message.parts, calls=last.calls + message.calls)
            return
    messages.append(message)


def _message(item: Item, where: str, toolbox: Toolbox, changes: list[Change]) -> Message | None:
    def need(name: str) -> Any:
        if (value := getattr(item, name)) is None:
            raise RequestError(f"{where}.{name}: Field required", where)
        return value

    def call(name: str, arguments: Json) -> Message:
        return Message("assistant", calls=(Call(item.call_id or "", name, arguments),), where=where)

    match item.type:
        case "message":
            parts, media = _content(item.content, f"{where}.content", changes)
            parts = common.instructions(parts) if item.role in ("system", "developer") else parts
            if (role := need("role")) not in ("system", "developer", "user", "assistant"):
                changes.append(Change(ChangeKind.CONTENT_REPLACED, f"{where}.role"))
                return Message("user", parts, media=media, where=where)
            return Message(role, parts, media=media, where=where)
        case "reasoning":
            text = _text(item.content) or _unseal(item.encrypted_content) or _text(item.summary)
            if item.encrypted_content and not (item.content or item.encrypted_content.startswith(_SEAL)):
                changes.append(Change(ChangeKind.FIELD_IGNORED, f"{where}.encrypted_content"))
            if _text(item.summary) not in ("", text):
                changes.append(Change(ChangeKind.FIELD_IGNORED, f"{where}.summary"))
            return Message("assistant", reasoning=text, where=where) if text else None
        case "function_call":
            return call(
                flat_name(need("name"), item.namespace), common.arguments(item.arguments, changes, where)
            )
        case "custom_tool_call":
            return call(flat_name(need("name"), item.namespace), {"input": item.input})
        case "tool_search_call":
            return call("tool_search", common.arguments(item.arguments, changes, where))
        case "function_call_output" | "custom_tool_call_output":
            parts, media = _content(item.output, f"{where}.output", changes)
            if not item.call_id:  # it answers no call, and templates refuse such a result
                changes.append(Change(ChangeKind.CONTENT_REPLACED, where))
                return Message("user", parts, media=media, where=where)
            failed = item.status == "failed"
            changes += parity.unread({"name": item.name, "namespace": item.namespace}, where)
            return Message("tool", parts, call_id=item.call_id, failed=failed, media=media, where=where)
        case "tool_search_output":
            tools = toolbox.load(item.tools, where)
            text = tools_note(tools) if tools else "No further tools were found."
            return Message("tool", (text,), call_id=item.call_id or "", where=where)
    tools = toolbox.load(item.tools, where)  # of `additional_tools`
    return common.definitions(tools, where) if tools else None


def _text(parts: list[Part]) -> str:
    return "".join(part.text or "" for part in parts)


def _content(
    content: list[Part], where: str, changes: list[Change]
) -> tuple[tuple[str, ...], tuple[Json, ...]]:
    parts: list[Json] = []
    for index, part in enumerate(content):
        if part.image_url:  # gateways leave it in Chat's shape
            image = part.image_url if isinstance(part.image_url, dict) else {"url": part.image_url}
            parts.append({"type": "image_url", "image_url": image})
        elif part.text is None and part.refusal is None:
            if part.type in ("input_text", "output_text", "text"):
                raise RequestError(f"{where}[{index}].text: Field required", where)
            parts.append({"type": "text", "text": unusable.as_text(part.model_dump(exclude_unset=True))})
            changes.append(Change(ChangeKind.CONTENT_REPLACED, f"{where}[{index}]"))
            continue
        elif text := part.text or part.refusal:
            parts.append({"type": "text", "text": text})
        changes += part.unread(f"{where}[{index}]")
    return common.texts_and_media(parts)
