"""A call's arguments, piece by piece."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.grammars import WRITERS, closed

from warmline.server.backends.chunks import ChunkReader
from warmline.server.backends.stops import StopStrings
from warmline.server.masking.formats import FORMATS
from warmline.server.masking.reader import CallReader
from warmline.server.reply import Delta, End, Usage
from warmline.server.turn import Tool

TOOLS = [
    Tool(name, None, closed(text={"type": "string"}, list={"type": "array"}, any={}))
    for name in ("f", "f_all")
]
texts = st.text(st.sampled_from('a1 \n"\\é😀<{/'), max_size=8)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=5,
)
arguments = st.fixed_dictionaries(
    {}, optional={"text": texts, "list": st.lists(values, max_size=2), "any": values}
)


def streamed(form, chunks):
    reader = CallReader(FORMATS[form], TOOLS)
    pieces = [piece for chunk in chunks for piece in (reader.feed(chunk), reader.pieces())[1]]
    _, calls = reader.finish()
    return pieces, calls, reader.cut(calls)


@given(
    st.sampled_from(sorted(WRITERS)), st.sampled_from(["f", "f_all"]), arguments, st.sets(st.integers(0, 150))
)
def test_the_pieces_begin_the_finished_call_however_the_text_is_split(form, name, given, cuts):
    text = WRITERS[form](name, given)
    (whole,) = streamed(form, [text])[1]
    for ends in (sorted({0, *cuts, 10_000}), range(len(text) + 1)):
        pieces, (call,), cut = streamed(form, [text[start:end] for start, end in pairwise(ends)])
        assert (call.name, call.arguments, cut) == (name, whole.arguments, None)
        assert {(piece.id, piece.name) for piece in pieces} == {(call.id, name)}
        sent, final = (
            "".join(piece.arguments for piece in pieces),
            json.dumps(call.arguments, ensure_ascii=False),
        )
        assert sent == final or ("any" in given and final.startswith(sent))


@pytest.mark.parametrize("form", WRITERS)
def test_a_call_that_is_cut_off_anywhere_is_never_valid_json(form):
    text, seen = WRITERS[form]("f", {"text": "abc", "list": [1, {"a": "b"}]}), set()
    for end in range(len(text)):
        pieces, calls, cut = streamed(form, text[:end])
        if cut:
            assert not calls and cut.arguments == "".join(piece.arguments for piece in pieces)
            with pytest.raises(ValueError):
                json.loads(cut.arguments)
            seen.add(cut.arguments)
    assert '{"text": "ab' in seen


def test_the_calls_of_vllms_parser_stream_too():
    parts = [
        {"id": "c", "function": {"name": "f"}},
        *({"function": {"arguments": one}} for one in '{"a":"b"}'),
    ]
    deltas = [{"delta": {"tool_calls": [part | {"index": 0}]}} for part in parts]
    choices = [[one | {"index": 0}] for one in [*deltas, {"delta": {}, "finish_reason": "tool_calls"}]]
    reader, usage = ChunkReader(None, silent=False), {"completion_tokens": 1}
    chunks = ({"object": "chat.completion.chunk", "choices": one, "usage": usage} for one in [*choices, []])
    events = [event for chunk in chunks for event in reader.add(chunk, Usage())]
    assert (
        "".join(piece.arguments for one in events if isinstance(one, Delta) for piece in one.calls)
        == '{"a": "b"'
    )
    assert isinstance(events[-1], End) and events[-1].endings[0].message.calls[0].arguments == {"a": "b"}


@pytest.mark.parametrize(
    ("text", "sent", "matched"),
    [
        ("aEND b", "a", "END"),
        ("aEN", "aEN", None),
        ("a<tool_call>END", "a<tool_call>END", None),
        ("END<tool_call>", "", "END"),
    ],
)
def test_a_stop_string_ends_text_and_never_a_call(text, sent, matched):
    for chunks in ([text], list(text)):
        stops, got = StopStrings(["END"], FORMATS["hermes"].opens_call, includes_stop=False), ""
        for at, chunk in enumerate(chunks, 1):
            got += "" if stops.matched else stops.feed(chunk, is_last=at == len(chunks))
        assert (got, stops.matched) == (sent, matched)
