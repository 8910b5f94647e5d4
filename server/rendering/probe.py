"""Finds out what a renderer allows, by rendering sample conversations."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from os.path import commonprefix
from typing import Any, Literal

from warmline.server.rendering.codec import any_of
from warmline.server.rendering.renderer import Renderer
from warmline.server.turn import Call, Json, Message, RequestError, Tool

ToolPlace = Literal[
    "before the system text", "after the system text", "before the last user message", "not shown"
]
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_SYSTEM, _LATER = Message("system", ("PROBESYSTEM",)), Message("system", ("PROBELATER",))
_FIRST, _SECOND = Message("user", ("PROBEFIRST",)), Message("user", ("PROBESECOND",))
_ANSWER = Message("assistant", ("PROBEANSWER",))
_CALL = Message("assistant", calls=(Call("probe1234", "probe", {"key": "PROBEARGUMENT"}),))
_RESULT = Message("tool", ("PROBERESULT",), call_id="probe1234", name="probe")
_THOUGHT = (_FIRST, replace(_CALL, reasoning="PROBETHOUGHT"), _RESULT)
_PICTURE = replace(
    _FIRST, media=({"type": "image_url", "image_url": {"url": "-"}}, {"type": "text", "text": "-"})
)
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "Key"}}}
_TOOLS = [Tool("probe", "PROBETOOL", _SCHEMA | {"required": ["key"]})]
_MARK = "PROBEMARK"
_MARKED_CALL = Call("probe5678", "probe", {"key": _MARK})
_MARKED_RESULT = replace(_RESULT, call_id=_MARKED_CALL.id)
# What a message may carry, and a conversation in which that alone has the mark.
_CARRIED = {
    "instructions": (Message("system", (_MARK,)), _FIRST),
    "system name": (replace(_SYSTEM, name=_MARK), _FIRST),
    "user name": (replace(_FIRST, name=_MARK),),
    "assistant name": (_FIRST, replace(_ANSWER, name=_MARK), _SECOND),
    "tool name": (_FIRST, _CALL, replace(_RESULT, name=_MARK)),
    "calls": (_FIRST, replace(_CALL, calls=(_MARKED_CALL,)), _MARKED_RESULT),
    "later calls": (_FIRST, replace(_CALL, calls=(*_CALL.calls, _MARKED_CALL)), _RESULT, _MARKED_RESULT),
    "text beside calls": (_FIRST, replace(_CALL, parts=(_MARK,)), _RESULT),
    "results": (_FIRST, _CALL, replace(_RESULT, parts=(_MARK,))),
}
THINKING_ON: Json = {"enable_thinking": True, "thinking": True}
_THINKING_OFF: Json = dict.fromkeys(THINKING_ON, False)
# For templates that never write a thought themselves, and only tell the model to.
_TOLD_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"


@dataclass(frozen=True)
class Traits:
    """What a renderer allows."""

    developer_role: bool
    later_system: bool  # a system message after the first message stays in its place
    tools: ToolPlace
    reasoning: Literal["kept", "dropped at a new user message", "not shown"]
    reasoning_switch: Mapping[str, bool]  # the option that makes it keep reasoning, if it has one
    dates: tuple[str, ...]  # strftime formats of the dates that it prints by itself
    frames: frozenset[str]  # the control tokens that delimit messages and images
    tags: frozenset[str]  # the other added tokens that it writes around calls and results
    ends: frozenset[str]  # the tokens that may end a reply
    think_tags: tuple[str, str] | None = None
    thinks: bool = False  # it opens a thought for the model, or has a switch for that
    efforts: tuple[str, ...] = EFFORTS  # the values of `reasoning_effort` that it takes
    image_marks: frozenset[str] = field(default_factory=frozenset)  # the control tokens of an image
    after_result: tuple[str, str, str] | None = (
        None  # a result's end, and what opens and ends a system message
    )
    shows_empty_thoughts: bool = False  # in a tool loop, and later only with the switch
    drops: frozenset[str] = frozenset()  # the keys of `_CARRIED` that it leaves out
    takes_notes: bool = True  # unless a check found that they would make a prompt wrong
    keeps_tokens: bool = True  # the same, for a reply's own tokens

    def describe(self) -> str:
        switch = "".join(f", kept with {key}={value}" for key, value in self.reasoning_switch.items())
        return "; ".join(
            [
                f"system messages in mid-history: {'yes' if self.later_system else 'folded in'}",
                f"tools: {self.tools}",
                f"reasoning in history: {self.reasoning}{switch}",
                f"a date of its own: {'yes' if self.dates else 'no'}",
            ]
        )


class Prober:
    """A renderer that gives an empty text for what it refuses."""

    def __init__(self, renderer: Renderer, stops: Collection[int] = ()) -> None:
        """`stops` are the model's stop tokens, besides the tokenizer's own."""
        self.renderer, self.dates, self._now = renderer, list[str](), datetime.now()
        self._controls = [one for one in renderer.codec.controls.values() if one.text.strip()]
        ends = {*stops, renderer.codec.eos}
        self.stops = {one.text for token, one in renderer.codec.controls.items() if token in ends}

    def __call__(self, *messages: Message, tools: Sequence[Tool] = (), **options: Any) -> str:
        try:
            return self.renderer.render(messages, tools, options, self._now, self.dates)
        except RequestError:
            return ""

    def controls_in(self, text: str) -> set[str]:
        return {one.text for one in self._controls if one.text in text}

    def calls(
        self, calls: Sequence[Call], tools: Sequence[Tool], think_tags: Sequence[str] = ()
    ) -> str | None:
        """What the model would write to make only these calls. None if the renderer doesn't say."""
        results = [Message("tool", ("PROBERESULT",), call_id=call.id, name=call.name) for call in calls]
        whole, codec = (
            self(_FIRST, Message("assistant", calls=tuple(calls)), *results, tools=tools),
            self.renderer.codec,
        )
        tokens = codec.encode(whole)
        cue = commonprefix([tokens, codec.encode(self(_FIRST, tools=tools))])  # noqa: RUF071 (not paths)
        text = any_of(self.stops).split(codec.decode(tokens[len(cue) :]))[0]
        text = re.sub(rf"\A(?:\s*(?:{any_of(think_tags).pattern}))*", "", text)  # of an empty thought
        return text if calls[-1].name in text and "PROBERESULT" not in text else None


def probe(template: Renderer, stops: Collection[int] = ()) -> Traits:
    """`stops` are the model's stop tokens, besides the tokenizer's own."""
    render = Prober(template, stops)
    chat = render(_SYSTEM, _FIRST, _ANSWER, _SECOND) or render(_FIRST, _ANSWER, _SECOND)
    step = render(_FIRST, _CALL, _RESULT, tools=_TOOLS).partition("PROBEFIRST")[2]
    think_tags = _think_tags(render)
    is_thought = {tag for tag in render.controls_in(chat) if tag in (think_tags or ())}
    special = {one.text for one in template.codec.controls.values() if one.is_special}
    image_marks = render.controls_in(render(_PICTURE)) - render.controls_in(chat) - set(think_tags or ())
    frames = render.stops | image_marks | (render.controls_in(chat) - (is_thought - special))
    closing = re.match(
        rf"\s*({any_of(frames).pattern})",
        render(_FIRST, _ANSWER, add_generation_prompt=False).partition("PROBEANSWER")[2],
    )

    keeps = "PROBETHOUGHT" in render(*_THOUGHT, _ANSWER, _SECOND, tools=_TOOLS, **THINKING_ON)
    drops = not keeps and "PROBETHOUGHT" in render(*_THOUGHT, tools=_TOOLS, **THINKING_ON)
    switches = (
        {word: value}
        for word in sorted(template.words)
        if drops and re.search("think|reason", word) and word not in THINKING_ON
        for value in (True, False)
        if "PROBETHOUGHT" in render(*_THOUGHT, _ANSWER, _SECOND, tools=_TOOLS, **THINKING_ON, **{word: value})
    )
    switch: Json = next(switches, {})
    bare = _FIRST, _CALL, _RESULT, _ANSWER, _SECOND
    ways: list[Json] = [{}, THINKING_ON, _THINKING_OFF, *({"reasoning_effort": one} for one in EFFORTS)]
    cues = {render(_FIRST, **options) for options in ways}
    developer = render(replace(_SYSTEM, role="developer"), _FIRST)
    return Traits(
        developer_role=bool(
            re.search("""["']developer["']""", template.source) if template.source else developer
        ),
        later_system=_keeps_later_system(render),
        tools=_tool_place(render(_SYSTEM, _FIRST, _ANSWER, _SECOND, tools=_TOOLS)),
        reasoning="kept" if keeps else "dropped at a new user message" if drops else "not shown",
        reasoning_switch=switch,
        shows_empty_thoughts=render(*bare, tools=_TOOLS) != render(*bare, tools=_TOOLS, **switch),
        frames=frozenset(frames),
        tags=frozenset(render.controls_in(step) - frames),
        ends=frozenset(render.stops | {*(closing.groups() if closing else ())}),
        think_tags=think_tags,
        thinks=bool(think_tags and (len(cues - {""}) > 1 or think_tags[0] in render(_FIRST))),
        efforts=tuple(
            effort
            for effort in EFFORTS
            if render(_FIRST, reasoning_effort=effort, enable_thinking=effort != "none")
        ),
        image_marks=frozenset(image_marks),
        after_result=_after_result(render, frames),
        drops=frozenset(
            kind for kind, sample in _CARRIED.items() if _MARK not in (render(*sample, tools=_TOOLS) or _MARK)
        ),
        dates=tuple(dict.fromkeys(render.dates)),
    )


def _keeps_later_system(render: Prober) -> bool:
    """After an answer, a question and a result, with nothing before it changed."""
    between = render(_SYSTEM, _FIRST, _ANSWER, _LATER, _SECOND)
    loop = (_SYSTEM, _FIRST, _CALL, _RESULT)
    in_loop = render(*loop, _LATER, _CALL, _RESULT, tools=_TOOLS)
    before = render(*loop, tools=_TOOLS).partition("PROBERESULT")
    return (
        _in_order(between, "PROBESYSTEM", "PROBEANSWER", "PROBELATER", "PROBESECOND")
        and _in_order(render(_SYSTEM, _FIRST, _LATER), "PROBEFIRST", "PROBELATER")
        and (not before[1] or (in_loop.startswith(before[0]) and "PROBELATER" in in_loop))
    )


def _think_tags(render: Prober) -> tuple[str, str] | None:
    before, found, after = render(*_THOUGHT, tools=_TOOLS, **THINKING_ON).partition("PROBETHOUGHT")
    start = re.search(rf"(?:{_TAG})[^<\[]*\Z", before.partition("PROBEFIRST")[2])
    if found and start and (end := re.match(rf"\s*({_TAG})", after)):
        return start[0].strip(), end[1]
    texts = render.renderer.source + render(_FIRST, **THINKING_ON) + render(_FIRST, **_THINKING_OFF)
    return next((tags for tags in _TOLD_TAGS if tags[1] in texts), None)


def _after_result(render: Prober, frames: Collection[str]) -> tuple[str, str, str] | None:
    """None unless a system message has control tokens of its own on both sides."""
    frame, text = any_of(frames).pattern, render(_SYSTEM, _FIRST, **_THINKING_OFF)
    opening = list(re.finditer(frame, text.partition("PROBESYSTEM")[0]))[-1:]
    closing = re.search(rf"PROBESYSTEM(\s*(?:{frame})\s*)(?={frame})", text)
    start = text[opening[0].start() : closing.start()] if opening and closing else ""
    end = render(_FIRST, _CALL, _RESULT, tools=_TOOLS, add_generation_prompt=False).partition("PROBERESULT")[
        2
    ]
    return (end, start, closing[1]) if closing and end and 0 < len(start) <= 60 else None


def _tool_place(text: str) -> ToolPlace:
    if "PROBETOOL" not in text:
        return "not shown"
    if not _in_order(text, "PROBETOOL", "PROBEFIRST"):
        return "before the last user message"
    is_first = _in_order(text, "PROBETOOL", "PROBESYSTEM")
    return "before the system text" if is_first else "after the system text"


def _in_order(text: str, *patterns: str) -> bool:
    return bool(re.search(".*".join(patterns), text, re.DOTALL))
