"""Finds the format in which a template writes calls, by having it write some and reading them back."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from os.path import commonprefix

from warmline.kernels.automaton import Automaton
from warmline.kernels.grammar import build
from warmline.server.masking.compiler import MaskCompiler
from warmline.server.masking.formats import FORMATS, CallFormat, Tags
from warmline.server.masking.policy import Mask
from warmline.server.masking.reader import CallReader
from warmline.server.masking.spelling import SHORT_ID
from warmline.server.turn import Call, Tool

Write = Callable[[Sequence[Call]], str | None]  # a reply with only these calls, as the template spells it

_TEXT = {"type": "string"}
_NESTED = {
    "type": "object",
    "properties": {"list": {"type": "array", "items": {"type": "number"}}, "a": _TEXT},
}
_TYPED = {"text": _TEXT, "digits": _TEXT, "flag": {"type": "boolean"}, "nested": _NESTED}
TOOLS = (
    Tool("probe_one", "Probes.", {"type": "object", "properties": _TYPED | {"key1": _TEXT, "key2": _TEXT}}),
    Tool("probe_two", "Probes too.", {"type": "object", "properties": {"key1": _TEXT, "key2": _TEXT}}),
)
_VALUES = {"digits": "12", "flag": True, "nested": {"a": "b", "list": [1, 2.5]}, "text": 'Say "é"\n<b>'}
SAMPLE = (Call("probe0001", "probe_one", _VALUES), Call("probe0002", "probe_two", {}))
_PLAIN = tuple(replace(call, arguments={"key1": "VALUE1", "key2": "VALUE2"}) for call in SAMPLE)
_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]|```\w*")


def confirmed_format(write: Write) -> CallFormat | None:
    """A row of the table, or else one made for this template."""
    first = write(SAMPLE[:1]) or ""
    rows = (row for row in FORMATS.values() if row.opener in first and reads_back(row, write))
    derived = (row for row in _derived(write) if reads_back(row, write))
    return next(rows, None) or next(derived, None)


def reads_back(form: CallFormat, write: Write) -> bool:
    """Whether the grammar accepts the template's calls, and the reader gives the same values."""
    compiled = None
    for calls in (SAMPLE[:1], SAMPLE[1:], *([SAMPLE] if form.between else [])):
        if (text := write(calls)) is None:
            if len(calls) > 1:  # the template takes one call at a time
                continue
            return False
        reader = CallReader(form, TOOLS)
        said, (rest, read) = reader.feed(text), reader.finish()
        if (said + rest).strip() or [(c.name, c.arguments) for c in read] != [
            (c.name, c.arguments) for c in calls
        ]:
            return False
        compiled = compiled or MaskCompiler(form).compile(Mask("required", TOOLS, 2, narrowed=False))
        automaton = Automaton()
        state = automaton.step(automaton.start(build(compiled.grammar)), text.encode())
        if state is None or not state.accepting:
            return False
    return True


def _derived(write: Write) -> list[CallFormat]:
    """What stands around the known names, keys and values is the format."""
    one, both = (
        re.sub(r"probe000\d", SHORT_ID, write(calls) or "").strip() for calls in (_PLAIN[:1], _PLAIN)
    )
    compact = json.dumps(_PLAIN[0].arguments, separators=(",", ":"))
    as_json = re.escape(compact).replace(":", r":\s*").replace(",", r",\s*")
    tags = None
    if found := re.fullmatch(rf"(.*?)probe_one(.*?){as_json}(.*)", one, re.DOTALL):
        lead, after, tail = found.groups()
        middle = re.search(rf"{as_json}(.*?)probe_two", both, re.DOTALL)
    elif found := re.fullmatch(r"(.*?)probe_one(.*?)key1(.*?)VALUE1(.*?)key2.*?VALUE2(.*)", one, re.DOTALL):
        lead, after, value_start, between, tail = found.groups()
        key_start = between[between.rfind("<") :]
        tags = Tags(key_start, value_start, between.removesuffix(key_start).rstrip(), python=True)
        after, tail = after.removesuffix(key_start), tail.removeprefix(tags.value_end).lstrip()
        middle = re.search(rf"VALUE2{re.escape(tags.value_end)}\s*(.*?)probe_two", both, re.DOTALL)
    else:
        return []
    if not lead or (tags and not tags.value_end):
        return []
    tag = _TAG.match(lead)
    opener = tag[0] if tag else lead.split()[0]
    closer = commonprefix([tail, middle[1]]).rstrip() if middle else tail  # noqa: RUF071 (not paths)

    def loose(text: str) -> str:
        return re.sub(r"\s+", "~", text)

    return [
        CallFormat(
            parsers=(),
            signs=(),
            opener=opener,
            first=loose(lead.removeprefix(opener)),
            before="",
            after=loose(after),
            closer=loose(closer),
            between=loose(middle[1].removeprefix(closer)) if middle else None,
            last=loose(tail.removeprefix(closer)),
            tags=tags,
            anchored=not tag,
            short_ids=SHORT_ID in one,
        )
    ]
