"""How models write tool calls. One row gives both the grammar and the reader.

A row's texts are in the language of `spelling`. A template with no row here gets one from `derivation`.
"""

import re
from dataclasses import dataclass

from warmline.kernels.syntax import Grammar, Regex
from warmline.server.masking.spelling import NAME, NUMBER, SHORT_ID, either, spaced_regex, unfinished

TAG_KEY: Grammar = Regex(r"[^<>\s]+")  # with a bound on its length, outlines runs out of memory


@dataclass(frozen=True)
class Tags:
    """Arguments as tagged members, where a string has no quotes and anything else is JSON."""

    key_start: str
    value_start: str
    value_end: str
    json_start: str = ""  # in place of `value_start`, before anything but a string
    python: bool = False  # a value may be `True`, `False` or `None`
    item: str = (
        ""  # the key of an array's items, if tags nest in place of JSON. `</key>` then ends each value
    )


@dataclass(frozen=True)
class Channels:
    """The headers of a reply that is a series of messages: a thought, then an answer or calls."""

    thought: str
    answer: tuple[str, ...]  # the first is the one that a mask demands
    preamble: str  # of text that calls follow
    then: str  # ends a message, and begins the next


@dataclass(frozen=True)
class CallFormat:
    """How one family of models writes calls.

    A reply's calls are: opener, first, each call joined by `between`, last.
    A call is: before, name, after, arguments, closer.
    """

    parsers: tuple[str, ...]  # vLLM's names for this format; the first is the one to start it with
    signs: tuple[str, ...]  # what a chat template that writes this format contains
    opener: str
    before: str
    after: str
    closer: str
    between: str | None  # None if a reply holds one call at most
    first: str = ""
    last: str = ""
    tags: Tags | None = None
    anchored: bool = False  # the opener is ordinary text, and opens a call only at the start of a reply
    short_ids: bool = False  # the template demands call ids of nine letters and digits
    counted_ids: str = ""  # the model expects ids of this form, with a call's name and number
    quote: str = ""  # arguments are like JSON, with bare keys, and strings unescaped between two of these
    channels: Channels | None = None  # a reply has no free text then, and `opener` is empty

    @property
    def texts(self) -> str:
        """All of them, joined. A control token that stands here is one that a reply may hold."""
        parts = [self, *filter(None, [self.tags, self.channels])]
        own = [
            text for part in parts for name, text in vars(part).items() if name not in ("parsers", "signs")
        ]
        flat = (one for text in own for one in (text if isinstance(text, tuple) else [text]))
        return " ".join(text for text in flat if isinstance(text, str))

    @property
    def markers(self) -> list[str]:
        """Its tags, which a tokenizer may have as control tokens."""
        return sorted({*re.findall(r"<[^<>\s]+>|\[[A-Z_]+\]", self.texts), self.opener} - {""})

    @property
    def is_flat(self) -> bool:
        """Whether arguments of any kind fit a finite table."""
        return not (self.quote or (self.tags and self.tags.item))

    @property
    def name_pattern(self) -> str:
        """A regex whose group is the name of a reply's first call."""
        return spaced_regex(self.opener + self.first + self.before) + r'([^"<>\[\n{]+?)(?::\d+)?["<>\[\n{ ]'

    @property
    def opens_call(self) -> re.Pattern[str]:
        """Finds where a call has begun."""
        if self.channels:
            return re.compile(" to=(?!user|self)(?=.{4})", re.DOTALL)
        return re.compile(re.escape(self.opener))

    def opening(self, text: str) -> int:
        """Where in `text` a call begins, or may begin once more has come; else its length."""
        if self.channels:
            return len(text) if text.lstrip().startswith(tuple(map(str.lstrip, self.channels.answer))) else 0
        if self.anchored:
            rest = text.lstrip()
            return 0 if rest.startswith(self.opener) or self.opener.startswith(rest) else len(text)
        return text.index(self.opener) if self.opener in text else unfinished(text, self.opener)


def _dsml(parser: str, calls: str, space: str = "") -> CallFormat:
    tag = f"｜DSML｜{space}"
    return CallFormat(
        parsers=(parser,),
        signs=(f"<{tag}{calls}>",),
        opener=f"<{tag}{calls}>",
        before=f'~<{tag}invoke name="',
        after='">~',
        closer=f"</{tag}invoke>",
        between=either(""),
        last=f"~</{tag}{calls}>",
        tags=Tags(f'<{tag}parameter name="', '" string="true">', f"</{tag}parameter>", '" string="false">'),
    )


_M3 = "]<]minimax[>["

# Signs count only for a template that writes no call: the first row whose signs it all has is taken.
FORMATS = {
    "qwen3_coder": CallFormat(
        parsers=("qwen3_coder", "qwen3_xml"),
        signs=("<tool_call>", "<function=", "<parameter="),
        opener="<tool_call>",
        before="~<function=",
        after=">~",
        closer="</function>~</tool_call>",
        between="~<tool_call>",
        tags=Tags("<parameter=", ">\n", "\n</parameter>", python=True),
    ),
    "minimax_m3": CallFormat(
        parsers=("minimax_m3",),
        signs=(_M3,),
        opener=f"{_M3}<tool_call>",
        before=f'~{_M3}<invoke name="',
        after='">~',
        closer=f"{_M3}</invoke>",
        between=either(""),
        last=f"~{_M3}</tool_call>",
        tags=Tags(f"{_M3}<", ">", _M3, item="item"),
    ),
    "glm": CallFormat(
        parsers=("glm47", "glm45"),
        signs=("<tool_call>", "<arg_key>"),
        opener="<tool_call>",
        before="",
        after="~",
        closer="</tool_call>",
        between="~<tool_call>",
        tags=Tags("<arg_key>", "</arg_key>~<arg_value>", "</arg_value>"),
    ),
    "hermes": CallFormat(
        parsers=("hermes", "granite4"),
        signs=("<tool_call>", "arguments"),
        opener="<tool_call>",
        before='~{~"name":~"',
        after='",~"arguments":~',
        closer="~}~</tool_call>",
        between="~<tool_call>",
    ),
    "mistral_args": CallFormat(
        parsers=("mistral",),
        signs=("[TOOL_CALLS]", "[ARGS]"),
        opener="[TOOL_CALLS]",
        before="",
        after=either(f"[CALL_ID]{SHORT_ID}", "") + "[ARGS]",
        closer="",
        between="[TOOL_CALLS]",
        short_ids=True,
    ),
    "mistral": CallFormat(
        parsers=("mistral",),
        signs=("[TOOL_CALLS]",),
        opener="[TOOL_CALLS]",
        first="~[",
        before='{"name":~"',
        after='",~"arguments":~',
        closer=either(f',~"id":~"{SHORT_ID}"', "") + "~}",
        between=",~",
        last="]",
        short_ids=True,
    ),
    "minimax_m2": CallFormat(
        parsers=("minimax_m2",),
        signs=("<minimax:tool_call>",),
        opener="<minimax:tool_call>",
        before='~<invoke name="',
        after='">~',
        closer="</invoke>",
        between=either(""),
        last="~</minimax:tool_call>",
        tags=Tags('<parameter name="', '">', "</parameter>"),
    ),
    "gemma4": CallFormat(
        parsers=("gemma4",),
        signs=("<|tool_call>",),
        opener="<|tool_call>",
        before="call:",
        after="",
        closer="<tool_call|>",
        between="<|tool_call>",
        quote='<|"|>',
    ),
    "kimi_k2": CallFormat(
        parsers=("kimi_k2",),
        signs=("<|tool_calls_section_begin|>",),
        opener="<|tool_calls_section_begin|>",
        before="~<|tool_call_begin|>~functions.",
        after=f":{NUMBER}~<|tool_call_argument_begin|>~",
        closer="~<|tool_call_end|>",
        between=either(""),
        last="~<|tool_calls_section_end|>",
        counted_ids="functions.{name}:{number}",
    ),
    "deepseek_v31": CallFormat(
        parsers=("deepseek_v31",),
        signs=("<｜tool▁calls▁begin｜>",),
        opener="<｜tool▁calls▁begin｜>",
        before="~<｜tool▁call▁begin｜>",
        after="<｜tool▁sep｜>",
        closer="<｜tool▁call▁end｜>",
        between=either(""),
        last="~<｜tool▁calls▁end｜>",
    ),
    "deepseek_v32": _dsml("deepseek_v32", "function_calls"),
    "deepseek_v4": _dsml("deepseek_v4", "tool_calls"),
    "deepseek_v41": _dsml("deepseek_v41", "calls", " "),
    "harmony": CallFormat(
        parsers=("openai",),
        signs=("<|channel|>", "<|call|>"),
        opener="",
        before=either("<|channel|>commentary", "<|channel|>analysis", "") + " to=functions.",
        after=either("<|channel|>commentary", "")
        + either(" <|constrain|>json", "<|constrain|>json", " json", "")
        + "<|message|>",
        closer="",
        between=None,
        channels=Channels(
            thought="<|channel|>analysis<|message|>",
            answer=("<|channel|>final<|message|>", "<|channel|>final <|constrain|>json<|message|>"),
            preamble="<|channel|>commentary<|message|>",
            then="<|end|><|start|>assistant",
        ),
    ),
    "atem": CallFormat(
        parsers=("muse_glimmer",),
        signs=("<atem:function_calls>",),
        opener="",
        before=" to=",
        after=f'<|message|><atem:function_calls>~<atem:invoke name="{NAME}">~',
        closer="</atem:invoke>~</atem:function_calls>",
        between="<|eom|><|start|>assistant",
        tags=Tags('<atem:parameter name="', '">', "</atem:parameter>"),
        channels=Channels(
            thought=" to=self<|message|>",
            answer=(" to=user<|message|>", "<|message|>"),
            preamble=" to=user<|message|>",
            then="<|eom|><|start|>assistant",
        ),
    ),
    "granite3": CallFormat(
        parsers=("granite",),
        signs=("<|tool_call|>",),
        opener="<|tool_call|>",
        first="~[",
        before='{~"name":~"',
        after='",~"arguments":~',
        closer="~}",
        between=",~",
        last="]",
    ),
    "llama3_json": CallFormat(
        parsers=("llama3_json",),
        signs=("<|start_header_id|>", '"parameters": '),
        opener='{"name":',
        before='~"',
        after='",~"parameters":~',
        closer="~}",
        between=None,
        anchored=True,
    ),
}


def find_format(template: str, parser: str | None = None) -> CallFormat | None:
    """The format that a text shows signs of. A parser named by the operator overrules them."""
    rows = [row for row in FORMATS.values() if parser is None or parser in row.parsers]
    written = [row for row in rows if all(sign in template for sign in row.signs)]
    return written[0] if written else rows[-1] if parser and rows else None
