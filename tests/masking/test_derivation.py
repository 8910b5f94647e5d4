"""Formats that have no row, and thoughts."""

import json

import pytest
from support.grammars import accepts

from warmline.server.masking.compiler import MaskCompiler
from warmline.server.masking.derivation import confirmed_format
from warmline.server.masking.policy import Mask
from warmline.server.masking.reader import CallReader
from warmline.server.masking.thoughts import Thinking, ThoughtReader
from warmline.server.turn import Call, Tool


def bare(value):
    return value if isinstance(value, str) else json.dumps(value)


def members(call, form):
    return "".join(form.format(key, bare(value)) for key, value in call.arguments.items())


WRITERS = {
    "fenced": lambda calls: "\n".join(f"```call {c.name}\n{json.dumps(c.arguments)}\n```" for c in calls),
    "listed": lambda calls: (
        "<CALLS>[" + ", ".join(json.dumps({"f": c.name, "with": c.arguments}) for c in calls) + "]</CALLS>"
    ),
    "tagged": lambda calls: (
        "<do>\n"
        + "".join(f"<use {c.name}>\n{members(c, '<set {}>{}</set>')}</use>\n" for c in calls)
        + "</do>"
    ),
    "untagged": lambda calls: " ".join(
        f"CALL {c.name} {json.dumps(c.arguments, separators=(',', ':'))};" for c in calls
    ),
    "with ids": lambda calls: "".join(f"[RUN]{c.id}:{c.name}[WITH]{json.dumps(c.arguments)}" for c in calls),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_format_is_derived_from_what_a_template_writes(name):
    write = WRITERS[name]
    form, tools = (
        confirmed_format(write),
        (Tool("a.b", None, {"type": "object"}), Tool("c", None, {"type": "object"})),
    )
    calls = [Call("abcdefghi", "a.b", {"n": [1], "s": "x y"}), Call("123456789", "c", {})]
    assert form.parsers == ()
    assert accepts(MaskCompiler(form).compile(Mask("required", tools, 2, False)), write(calls))
    assert not accepts(MaskCompiler(form).compile(Mask("auto", tools[:1], 2, True)), write(calls))
    reader = CallReader(form, tools)
    assert reader.feed(write(calls)) == ""
    assert [(one.name, one.arguments) for one in reader.finish()[1]] == [
        (one.name, one.arguments) for one in calls
    ]


def test_a_format_that_does_not_read_back_is_not_taken():
    assert (
        confirmed_format(lambda calls: "".join(f"<c>{one.name}({one.arguments!r})</c>" for one in calls))
        is None
    )
    assert confirmed_format(lambda calls: None) is None


@pytest.mark.parametrize(
    ("text", "begun", "parts"),
    [
        ("An answer, with no thought.", False, ("", "An answer, with no thought.")),
        (
            "\n<think>\nHm.\n\nSo.\n</think>\n\nYes </think> <think>",
            False,
            ("Hm.\n\nSo.", "Yes </think> <think>"),
        ),
        ("Hm <b>.</think>Yes", True, ("Hm <b>.", "Yes")),
        ("Hm.\n<call></think>", True, ("Hm.", "<call></think>")),
        ("Cut off </thi", True, ("Cut off </thi", "")),
        (" <thi", False, ("", " <thi")),
    ],
)
def test_a_thought_is_read_the_same_in_any_pieces(text, begun, parts):
    for chunks in [list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        reader = ThoughtReader(Thinking("<think>", "</think>", begun), "<call>")
        read = [*map(reader.feed, chunks), reader.finish()]
        assert tuple(map("".join, zip(*read, strict=True))) == parts
