"""Reads a request of Anthropic's Messages API."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from warmline.server import turn
from warmline.server.api import common, handover, parity, unusable
from warmline.server.api.common import Markable, OrEmpty, Shape, TextOrParts
from warmline.server.api.messages_edits import Compaction, ContextManagement, to_edits
from warmline.server.changes import Change, ChangeKind
from warmline.server.shapes import json_format
from warmline.server.turn import Breakpoint, Call, Json, Message, Mode, RequestError, Tool, Turn

_MODES: dict[str, Mode] = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}
_KNOWN = """text image document search_result thinking redacted_thinking tool_use tool_result tool_reference
    tool_addition tool_removal compaction""".split()
_SEARCH = re.compile("(?i)tools?.?search|(?:search|find|load).?tool")
_MESSAGE_ID = re.compile(r"msg_[0-9a-f]{24}")


class AnthropicTool(Markable):
    """An entry of `tools`."""

    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _in_openais_shape(cls, given: Any) -> Any:
        """Gateways pass such a tool on as it is."""
        if not (isinstance(given, dict) and given.get("type") == "function"):
            return given
        given = given | given["function"] if isinstance(given.get("function"), dict) else given
        return {"input_schema": given.get("parameters") or {}} | given

    @property
    def is_hosted(self) -> bool:
        """Anthropic runs these, or its models know them."""
        return self.type not in (None, "custom", "function")

    def tool(self, deferred: bool = False) -> Tool:
        schema = self.input_schema or {}
        schema = schema | {"type": schema.get("type", "object")}
        return Tool(self.name, self.description, schema, self.strict, deferred)


class ToolChange(Shape):
    """The tool that a block adds or removes."""

    type: str
    name: str | None = None
    definition: AnthropicTool | None = None


class Source(Shape):
    """The content of an image or a document."""

    type: str
    media_type: str = "image/jpeg"
    data: str = ""
    url: str = ""
    content: "Annotated[list[Block], TextOrParts]" = Field(default_factory=list)


class Block(Markable):
    """A block of content, with the fields of every type."""

    type: str
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    id: str = ""
    name: str = ""
    input: Json | None = None
    tool_use_id: str = ""
    tool_name: str = ""
    is_error: bool | None = None
    status: str | None = None
    content: "Annotated[list[Block] | Json, TextOrParts]" = Field(default_factory=list)
    source: Source | str | None = None
    title: str | None = None
    context: str | None = None
    tool: ToolChange | None = None
    encrypted_content: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _whatever_its_shape(cls, given: Any) -> Any:
        """A block of another type may give our fields other shapes, so it is taken as its text."""
        if not isinstance(given, dict) or not isinstance(kind := given.get("type"), str) or kind in _KNOWN:
            return given
        return {"type": kind, "text": unusable.as_text(given), "cache_control": given.get("cache_control")}

    @property
    def blocks(self) -> "list[Block]":
        return self.content if isinstance(self.content, list) else []


class AnthropicMessage(Shape):
    """A message of the request."""

    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], TextOrParts]


class AnthropicToolChoice(Shape):
    """The request's `tool_choice`."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = False


class Thinking(Shape):
    """The request's `thinking`."""

    type: str
    budget_tokens: int | None = None


class OutputFormat(Shape):
    """The schema that a reply must fit."""

    json_schema: Json = Field(alias="schema")


class OutputConfig(Shape):
    """The request's `output_config`."""

    effort: str | None = None
    format: OutputFormat | None = None


class Diagnostics(Shape):
    """The earlier reply that a miss is to be explained against."""

    previous_message_id: str | None = None


class CountRequest(common.Request):
    """The body of a request to count tokens."""

    messages: list[AnthropicMessage] = Field(min_length=1, max_length=common.MAX_MESSAGES)
    system: Annotated[list[Block], TextOrParts] = Field(default_factory=list)
    tools: Annotated[list[AnthropicTool], OrEmpty] = Field(default_factory=list)
    tool_choice: AnthropicToolChoice | None = None
    max_tokens: int = 1
    stop_sequences: list[str] | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    diagnostics: Diagnostics | None = None
    context_management: ContextManagement | None = None
    compaction: Compaction | None = None


class MessagesRequest(CountRequest):
    """The body of a Messages request."""

    max_tokens: int = Field(ge=0)


def to_turn(request: CountRequest, body: Json, headers: Mapping[str, str]) -> Turn:
    history = _History(request.tools, _may_load(request, headers))
    history.changes += parity.MESSAGES.check(body)
    history.add(AnthropicMessage(role="system", content=request.system), "system")
    for index, message in enumerate(request.messages):
        history.add(message, f"messages[{index}]")
    if not history.messages:
        raise RequestError("messages: there is no content", "messages")
    marks = [mark for tool in request.tools for mark in tool.marks(-1)] + history.marks
    if len(marks) > common.MAX_BREAKPOINTS:
        raise RequestError(f"A maximum of 4 blocks with cache_control may be provided. Found {len(marks)}.")
    marks += request.marks(len(history.messages) - 1)

    asked, output = request.tool_choice or AnthropicToolChoice(), request.output_config or OutputConfig()
    names = tuple(name for name in history.tools if name not in history.removed) if history.removed else None
    if is_named := asked.type == "tool":
        if asked.name not in history.tools and any(
            tool.name == asked.name and tool.is_hosted for tool in request.tools
        ):
            raise common.hosted_choice(asked.name)
        if asked.name in history.removed:
            raise RequestError(f"tool_choice names the tool {asked.name!r}, which was removed", "tool_choice")
        names = (asked.name,)
    sampling = common.passed_on(body) | {"max_tokens": request.max_tokens or 1}
    if request.stop_sequences:
        sampling["stop"] = request.stop_sequences
    if output.format:
        sampling["response_format"] = json_format("output", output.format.json_schema)
    options = request.template_options(output.effort)
    if request.thinking and request.thinking.type == "disabled":
        options["enable_thinking"] = False
    elif request.thinking and request.thinking.budget_tokens:
        sampling["thinking_token_budget"] = request.thinking.budget_tokens
    last = history.messages[-1]
    signatures = (block.signature or "" for message in request.messages for block in message.content)
    return Turn(
        messages=tuple(history.messages),
        tools=common.check_tools(list(history.tools.values())),
        choice=turn.ToolChoice(_MODES[asked.type], names, is_named, not asked.disable_parallel_tool_use),
        model=request.model or "",
        **common.identity(body, headers),
        cited=tuple(dict.fromkeys(filter(_MESSAGE_ID.fullmatch, signatures))),
        breakpoints=tuple(marks),
        prefill=last.role == "assistant" and not last.calls and not history.is_summary,
        prewarm=request.max_tokens == 0,
        stream=bool(request.stream),
        compare_with=request.diagnostics.previous_message_id if request.diagnostics else None,
        template_options=options,
        sampling=common.check_sampling(sampling),
        changes=parity.condensed(history.changes),
        edits=to_edits(request.context_management, request.compaction),
    )


def _may_load(request: CountRequest, headers: Mapping[str, str]) -> bool:
    """Whether the client can load a deferred tool later. Anthropic's own search for tools can't run here."""
    searches = (
        _SEARCH.search(tool.name)
        for tool in request.tools
        if tool.input_schema is not None and not tool.defer_loading
    )
    blocks = (inner for one in request.messages for block in one.content for inner in (block, *block.blocks))
    has_loaded = any(block.type in ("tool_addition", "tool_reference") for block in blocks)
    return any(searches) or has_loaded or "tool-changes" in headers.get("anthropic-beta", "")


class _History:
    """Gathers the messages, and the tools as the messages add and remove them."""

    def __init__(self, declared: list[AnthropicTool], may_load: bool) -> None:
        self.messages: list[Message] = []
        self.marks: list[Breakpoint] = []
        self.removed: set[str] = set()
        self.changes: list[Change] = []
        self._summary_ends = 0  # messages through the latest summary
        own = []
        for index, tool in enumerate(declared):
            if tool.is_hosted:
                self.changes.append(Change(ChangeKind.HOSTED_TOOL_IGNORED, f"tools[{index}]"))
            elif tool.input_schema is None:
                raise RequestError(f"tools[{index}].input_schema: Field required", "tools")
            else:
                own.append(tool)
                self.changes += tool.unread(f"tools[{index}]") if tool.type != "function" else []
        self._declared = {tool.name: tool for tool in common.check_tools([tool.tool() for tool in own])}
        self.tools = {
            tool.name: self._declared[tool.name] for tool in own if not (tool.defer_loading and may_load)
        }

    @property
    def is_summary(self) -> bool:
        """Nothing follows the latest summary."""
        return len(self.messages) == self._summary_ends

    def add(self, message: AnthropicMessage, where: str) -> None:
        loaded: list[Tool] = []
        own: list[Block] = []
        self.changes += message.unread(where)
        for index, block in enumerate(message.content):
            place = f"{where}.content[{index}]"
            if block.type in ("tool_result", "tool_addition", "tool_removal", "compaction"):
                self.changes += block.unread(place)
            if block.type == "tool_result":
                loaded += self._add_result(block, place)
            elif block.type in ("tool_addition", "tool_removal"):
                if message.role != "system" or where == "system":
                    raise RequestError(
                        f'{place}: {block.type} belongs in a message with the role "system"', place
                    )
                loaded += self._change(block, place)
            elif block.type == "compaction":
                if text := "\n".join(inner.text or "" for inner in block.blocks):  # else it had failed
                    self.messages = handover.resume(self.messages, block.encrypted_content, text, place)
                    self.marks = handover.in_head(self.marks, self.messages)
                    own, self._summary_ends = [], len(self.messages)
                else:
                    self.changes += parity.unread({"encrypted_content": block.encrypted_content}, place)
            elif block.type in ("tool_use", "thinking") and message.role != "assistant":
                self.changes.append(Change(ChangeKind.CONTENT_REPLACED, place))
                own.append(Block(type="text", text=unusable.as_text(block.model_dump(exclude_unset=True))))
            else:
                own.append(block)

        parts, media = self._content(own, where)
        parts = common.instructions(parts) if message.role == "system" else parts
        reasoning = "".join(block.thinking or "" for block in own)
        calls = tuple(Call(one.id, one.name, one.input or {}) for one in own if one.type == "tool_use")
        if parts or media or reasoning or calls:
            self.messages.append(Message(message.role, parts, reasoning, calls, media=media, where=where))
        if loaded:
            self.messages.append(common.definitions(loaded, where))
        self._mark([block for block in message.content if block.type != "tool_result"])

    def _add_result(self, block: Block, place: str) -> list[Tool]:
        """Returns the tools that it loads."""
        parts, media = self._content(block.blocks, place)
        names = [inner.tool_name or inner.name for inner in block.blocks if inner.type == "tool_reference"]
        parts += tuple(f"Loaded the tool {name}." for name in names)
        failed = bool(block.is_error) or block.status == "failed"
        self.changes += [] if failed else parity.unread({"status": block.status}, place)
        result = Message("tool", parts, call_id=block.tool_use_id, failed=failed, media=media)
        self.messages.append(replace(result, where=place))
        self._mark([block, *block.blocks])
        return [tool for name in names for tool in self._load(name, place)]

    def _mark(self, blocks: list[Block]) -> None:
        self.marks += [mark for block in blocks for mark in block.marks(len(self.messages) - 1)]

    def _change(self, block: Block, place: str) -> list[Tool]:
        change = block.tool
        if change is None:
            raise RequestError(f"{place}.tool: Field required", place)
        if change.type.startswith("mcp_") or (change.definition and change.definition.input_schema is None):
            self.changes.append(Change(ChangeKind.HOSTED_TOOL_IGNORED, place))
            return []
        if block.type == "tool_addition" and change.definition:
            tool = self.tools[change.definition.name] = change.definition.tool(deferred=True)
            self.removed.discard(tool.name)
            self.changes += change.definition.unread(place)
            return [tool]
        if block.type == "tool_addition":
            return self._load(change.name or "", place)
        self.removed.add(change.name or "")
        return []

    def _load(self, name: str, place: str) -> list[Tool]:
        """Makes a declared tool callable. Returns it if the model has not seen its definition."""
        self.removed.discard(name)
        if name in self.tools:
            return []
        if name not in self._declared:
            # A server of the client's may have gone since.
            self.changes.append(Change(ChangeKind.CONTENT_REPLACED, place))
            return []
        self.tools[name] = replace(self._declared[name], deferred=True)
        return [self.tools[name]]

    def _content(self, blocks: list[Block], where: str) -> tuple[tuple[str, ...], tuple[Json, ...]]:
        parts = (self._parts(block, f"{where}.content[{index}]") for index, block in enumerate(blocks))
        return common.texts_and_media([part for own in parts for part in own])

    def _parts(self, block: Block, place: str) -> list[Json]:
        source = block.source if isinstance(block.source, Source) else Source(type="")
        labels = {"Title": block.title, "Context": block.context}
        labels["Source"] = block.source if isinstance(block.source, str) else None
        heading = [{"type": "text", "text": f"{label}: {text}"} for label, text in labels.items() if text]
        self.changes += block.unread(place)
        match block.type, source.type:
            case "text", _:
                if block.text is None:
                    raise RequestError(f"{place}.text: Field required", place)
                return [{"type": "text", "text": block.text}] if block.text else []
            case "image", "base64" | "url":
                url = source.url or f"data:{source.media_type};base64,{source.data}"
                return [{"type": "image_url", "image_url": {"url": url}}]
            case "document", "text":
                return [*heading, {"type": "text", "text": source.data}]
            case ("document", "content") | ("search_result", _):
                inner = source.content or block.blocks
                return [*heading, *(part for one in inner for part in self._parts(one, place))]
            case "thinking" | "redacted_thinking" | "tool_use" | "tool_reference", _:
                return []
        is_hosted = block.type.endswith(("_tool_use", "_tool_result"))
        self.changes.append(
            Change(ChangeKind.HOSTED_ITEM_IGNORED if is_hosted else ChangeKind.CONTENT_REPLACED, place)
        )
        return [*heading, {"type": "text", "text": block.text or unusable.left_out(block.type)}]
