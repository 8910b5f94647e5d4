"""The Responses API's kinds of tool, as the plain functions that an open model can call."""

import copy
import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from secrets import token_hex
from typing import Any

from pydantic import Field

from warmline.server.api import parity
from warmline.server.api.common import Markable, Shape, check_tools, hosted_choice, read
from warmline.server.changes import Change, ChangeKind
from warmline.server.turn import Call, Json, Mode, RequestError, Tool, ToolChoice

_CUSTOM_SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class InputFormat(Shape):
    """The format of a custom tool's input."""

    syntax: str = ""
    definition: str = ""


class ResponsesTool(Markable):
    """An entry of `tools`, with the fields of every type."""

    type: str
    name: str = ""
    namespace: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    execution: str | None = None
    format: InputFormat | None = None
    tools: "list[ResponsesTool]" = Field(default_factory=list)


class AllowedTools(Shape):
    """The subset of tools in a `tool_choice`."""

    mode: Mode = "auto"
    tools: list[ResponsesTool]


@dataclass(frozen=True)
class _Origin:
    type: str
    name: str
    namespace: str | None


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def custom_tool(
    name: str, description: str | None, form: InputFormat | None, place: str, changes: list[Change]
) -> Tool:
    """One that takes bare text, as a function of one argument."""
    description = description or ""
    if form and form.definition:
        description += f"\n\nThe input follows this {form.syntax} grammar:\n{form.definition}"
        changes.append(Change(ChangeKind.CUSTOM_GRAMMAR_NOT_ENFORCED, place))
    return Tool(name, description, _CUSTOM_SCHEMA)


class Toolbox:
    """A request's tools of every type as plain functions, and the way back from a call to an item."""

    def __init__(self, declared: list[ResponsesTool]) -> None:
        self.changes: list[Change] = []
        self._origins: dict[str, _Origin] = {}
        self._hosted: set[str] = set()
        # Only a search that the client runs can load a deferred tool later.
        searchable = any(tool.type == "tool_search" and tool.execution == "client" for tool in declared)
        head = check_tools(list(self._flatten(declared, "tools", None, skip_deferred=searchable)))
        self.tools = {tool.name: tool for tool in head}

    def copy(self) -> "Toolbox":
        twin = copy.copy(self)
        vars(twin).update({name: part.copy() for name, part in vars(self).items()})
        return twin

    def load(self, specs: list[ResponsesTool], where: str) -> list[Tool]:
        """Adds tools from mid-history, and returns those that the model has not seen."""
        tools = self._flatten(specs, f"{where}.tools", None, skip_deferred=False)
        new = [
            replace(t, deferred=True) for t in tools if self.tools.get(t.name, Tool("")).meaning != t.meaning
        ]
        self.tools |= {tool.name: tool for tool in new}
        return new

    def _flatten(
        self, specs: list[ResponsesTool], where: str, namespace: str | None, skip_deferred: bool
    ) -> Iterable[Tool]:
        for index, spec in enumerate(specs):
            place, name = f"{where}[{index}]", flat_name(spec.name, namespace)
            if spec.defer_loading and skip_deferred:
                continue
            if spec.type == "namespace":
                self.changes += parity.unread({"description": spec.description}, place)
                yield from self._flatten(spec.tools, f"{place}.tools", spec.name, skip_deferred)
                continue
            if spec.type == "function":
                tool = Tool(name, spec.description, spec.parameters, spec.strict)
            elif spec.type == "custom":
                tool = custom_tool(name, spec.description, spec.format, place, self.changes)
            elif spec.type == "tool_search" and spec.execution == "client":
                tool = Tool("tool_search", spec.description, spec.parameters)
            else:
                self.changes.append(Change(ChangeKind.HOSTED_TOOL_IGNORED, place))
                self._hosted.add(spec.type)
                continue
            self.changes += spec.unread(place)
            self._origins[tool.name] = _Origin(spec.type, spec.name, namespace)
            yield tool

    def choice(self, value: Any, parallel: bool) -> ToolChoice:
        match value:
            case None | "auto" | "required" | "none":
                return ToolChoice(value or "auto", parallel=parallel)
            case {"type": "auto" | "required" | "none" as mode}:
                return ToolChoice(mode, parallel=parallel)
            case {"type": "allowed_tools"}:
                allowed = read(AllowedTools, value, "tool_choice")
                names = [name for spec in allowed.tools for name in self._named_by(spec)]
                return ToolChoice(allowed.mode, tuple(names), parallel=parallel)
            case dict():
                spec = read(ResponsesTool, value, "tool_choice")
                if not (names := self._named_by(spec)):
                    raise hosted_choice(spec.type)
                return ToolChoice("required", tuple(names), named=len(names) == 1)
        raise RequestError(
            'tool_choice must be "auto", "required", "none", a tool or allowed_tools', "tool_choice"
        )

    def _named_by(self, spec: ResponsesTool) -> list[str]:
        if spec.type == "namespace":
            return [name for name in self.tools if self._origins[name].namespace == spec.name] or [spec.name]
        if spec.type in ("function", "custom"):
            if spec.name in self._hosted and spec.name not in self.tools:
                raise hosted_choice(spec.name)
            return [flat_name(spec.name, spec.namespace)]
        return [name for name in self.tools if self._origins[name].type == spec.type]

    def item(self, call: Call) -> Json:
        """A call as the output item of its tool's kind."""
        origin = self._origins.get(call.name, _Origin("function", call.name, None))
        item: Json = {"id": f"fc_{token_hex(12)}", "call_id": call.id, "status": "completed"}
        if origin.type == "tool_search":
            return item | {"type": "tool_search_call", "execution": "client", "arguments": call.arguments}
        item |= {"name": origin.name} | ({"namespace": origin.namespace} if origin.namespace else {})
        if origin.type == "custom":
            return item | {"type": "custom_tool_call", "input": str(call.arguments.get("input", ""))}
        return item | {"type": "function_call", "arguments": json.dumps(call.arguments, ensure_ascii=False)}
