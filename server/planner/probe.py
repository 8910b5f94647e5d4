"""Finds out what a chat template allows, by rendering sample conversations."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Literal

from warmline.server.planner.template import Template
from warmline.server.turn import Call, Message, RequestError, Tool

ToolPlace = Literal[
    "before the system text", "after the system text", "before the last user message", "not shown"
]

_SYSTEM, _LATER = Message("system", ("PROBESYSTEM",)), Message("system", ("PROBELATER",))
_FIRST, _SECOND = Message("user", ("PROBEFIRST",)), Message("user", ("PROBESECOND",))
_ANSWER = Message("assistant", ("PROBEANSWER",))
_CALL = Message("assistant", calls=(Call("probe1234", "probe", {"key": "PROBEARGUMENT"}),))
_RESULT = Message("tool", ("PROBERESULT",), call_id="probe1234", name="probe")
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "Key"}}}
_TOOLS = [Tool("probe", "PROBETOOL", _SCHEMA | {"required": ["key"]})]


@dataclass(frozen=True)
class Traits:
    """What a template allows."""

    developer_role: bool
    later_system: bool  # a system message after the first message stays in its place
    tools: ToolPlace
    reasoning: Literal["kept", "dropped at a new user message", "not shown"]
    reasoning_switch: Mapping[str, bool]  # the option that makes it keep reasoning, if it has one
    dates: tuple[str, ...]  # strftime formats of the dates that it prints by itself
    frames: frozenset[str]  # the control tokens that delimit messages
    tags: frozenset[str]  # the other added tokens that it writes around calls and results
    ends: frozenset[str]  # the tokens that end every reply; empty if replies can't be found by them

    def describe(self) -> str:
        switch = "".join(f", kept with {key}={value}" for key, value in self.reasoning_switch.items())
        return "; ".join(
            [
                f"system messages in mid-history: {'yes' if self.later_system else 'folded in'}",
                f"tools: {self.tools}",
                f"reasoning in history: {self.reasoning}{switch}",
                f"a date of its own: {'yes' if self.dates else 'no'}",
                f"generated tokens: {'kept' if self.ends else 'encoded again'}",
            ]
        )


def probe(template: Template, stops: Collection[int] = ()) -> Traits:
    """`stops` are the model's stop tokens, besides the tokenizer's own."""
    dates: list[str] = []

    def render(*messages: Message, tools: Sequence[Tool] = (), **options: Any) -> str:
        try:
            return template.render(messages, tools, options, datetime.now(), dates)
        except RequestError:
            return ""

    chat = render(_SYSTEM, _FIRST, _ANSWER, _SECOND) or render(_FIRST, _ANSWER, _SECOND)
    step = render(_FIRST, _CALL, _RESULT, tools=_TOOLS).partition("PROBEFIRST")[2]

    thought = (_FIRST, replace(_CALL, reasoning="PROBETHOUGHT"), _RESULT)
    keeps = "PROBETHOUGHT" in render(*thought, _ANSWER, _SECOND, tools=_TOOLS)
    drops = not keeps and "PROBETHOUGHT" in render(*thought, tools=_TOOLS)
    switches = (
        {word: value}
        for word in sorted(template.words)
        if drops and re.search("think|reason", word)
        for value in (True, False)
        if "PROBETHOUGHT" in render(*thought, _ANSWER, _SECOND, tools=_TOOLS, **{word: value})
    )

    added = template.tokenizer.added_tokens_decoder
    ends = {added[token].content for token in {*stops, template.tokenizer.eos_token_id} if token in added}
    frames = ends | {token.content for token in added.values() if token.special and token.content in chat}
    tags = {token.content for token in added.values() if token.content in step and token.content.strip()}
    end = f"(?:{'|'.join(map(re.escape, ends))})"
    ends_text = _in_order(chat, "PROBEANSWER", end, "PROBESECOND")
    after_call = step.rpartition("PROBEARGUMENT")[2]
    ends_call = "PROBERESULT" not in step or _in_order(after_call, end, "PROBERESULT")

    between = render(_SYSTEM, _FIRST, _ANSWER, _LATER, _SECOND)
    return Traits(
        developer_role=bool(re.search("""["']developer["']""", template.source)),
        later_system=_in_order(between, "PROBESYSTEM", "PROBEANSWER", "PROBELATER", "PROBESECOND")
        and _in_order(render(_SYSTEM, _FIRST, _LATER), "PROBEFIRST", "PROBELATER"),
        tools=_tool_place(render(_SYSTEM, _FIRST, _ANSWER, _SECOND, tools=_TOOLS)),
        reasoning="kept" if keeps else "dropped at a new user message" if drops else "not shown",
        reasoning_switch=next(switches, {}),
        dates=tuple(dict.fromkeys(dates)),
        frames=frozenset(frames),
        tags=frozenset(tags - frames),
        ends=frozenset(ends if ends_text and ends_call else ()),
    )


def _tool_place(text: str) -> ToolPlace:
    if "PROBETOOL" not in text:
        return "not shown"
    if not _in_order(text, "PROBETOOL", "PROBEFIRST"):
        return "before the last user message"
    is_first = _in_order(text, "PROBETOOL", "PROBESYSTEM")
    return "before the system text" if is_first else "after the system text"


def _in_order(text: str, *patterns: str) -> bool:
    return bool(re.search(".*".join(patterns), text, re.DOTALL))
