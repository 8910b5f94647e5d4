"""How models write tool calls. One row gives both the grammar and the reader.

In a row's texts, `~` stands for a little white space, or none.
"""

import re
from dataclasses import dataclass

from warmline.kernels.syntax import Grammar, Regex, Seq

GAP: Grammar = Regex(r" ?|\n{1,2}[ \t]{0,24}")
TAG_KEY: Grammar = Regex(r"[^<>\s]+")  # with a bound on its length, outlines runs out of memory


@dataclass(frozen=True)
class Tags:
    """Arguments as tagged members, where a string has no quotes and anything else is JSON."""

    key_start: str
    value_start: str
    value_end: str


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

    @property
    def markers(self) -> list[str]:
        """Its tags, which a tokenizer may have as control tokens."""
        texts = [self.opener, self.after, self.closer, *(vars(self.tags).values() if self.tags else ())]
        return sorted(set(re.findall(r"</?\w+>|\[[A-Z_]+\]", " ".join(texts))))

    @property
    def name_pattern(self) -> str:
        """A regex whose group is the name of a reply's first call."""
        return spaced_regex(self.opener + self.first + self.before) + r'([^"<>\[\n]+)'

    def opening(self, text: str) -> int:
        """Where in `text` a call begins, or may begin once more has come; else its length."""
        if self.anchored:
            rest = text.lstrip()
            return 0 if rest.startswith(self.opener) or self.opener.startswith(rest) else len(text)
        if self.opener in text:
            return text.index(self.opener)
        starts = range(max(len(text) - len(self.opener), 0), len(text))
        return next((start for start in starts if self.opener.startswith(text[start:])), len(text))


# More particular rows come first: the first whose signs are all in a template is taken.
FORMATS = {
    "qwen3_coder": CallFormat(
        parsers=("qwen3_coder", "qwen3_xml"),
        signs=("<tool_call>", "<function=", "<parameter="),
        opener="<tool_call>",
        before="~<function=",
        after=">~",
        closer="</function>~</tool_call>",
        between="~<tool_call>",
        tags=Tags("<parameter=", ">\n", "\n</parameter>"),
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
        after="[ARGS]",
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
        closer="~}",
        between=",~",
        last="]",
        short_ids=True,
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
    """The format that a chat template writes. A parser named by the operator overrules it."""
    rows = [row for row in FORMATS.values() if parser is None or parser in row.parsers]
    written = [row for row in rows if all(sign in template for sign in row.signs)]
    return written[0] if written else rows[-1] if parser and rows else None


def spaced(text: str) -> Grammar:
    parts = [GAP if part == "~" else part for part in re.split("(~)", text) if part]
    return parts[0] if len(parts) == 1 else Seq(*parts)


def spaced_regex(text: str) -> str:
    return r"\s*".join(map(re.escape, text.split("~")))
