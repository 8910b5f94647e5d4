"""The grammar of a whole reply, and reading calls back out of it."""

import json

import pytest
from support.grammars import WRITERS, accepts, closed, hermes, reply_grammar

from warmline.server.masking.formats import FORMATS
from warmline.server.masking.reader import CallReader
from warmline.server.masking.thoughts import Thinking
from warmline.server.turn import RequestError, Tool

SCHEMA = closed(path={"type": "string"}, limit={"type": "integer"}, tags={"type": "array"})
READ = Tool("read", None, SCHEMA)
ARGUMENTS = {"limit": 5, "path": "12", "tags": ["é", None]}
CALL = hermes("read", {})
every_format = pytest.mark.parametrize("form", WRITERS)  # tests/families has the rest, on real templates


def read(form, chunks, tools=(READ,)):
    reader = CallReader(FORMATS[form], tools)
    text = "".join(map(reader.feed, chunks))
    rest, calls = reader.finish()
    return text + rest, [(call.name, call.arguments) for call in calls]


@every_format
@pytest.mark.parametrize("finite", [False, True])
def test_only_exact_names_can_be_called(form, finite):
    names = ["read", "mcp__fs.read-file"]
    reply = reply_grammar([Tool(name, None, SCHEMA) for name in names], "auto", form, finite=finite)
    for name in [*names, "read_all", "rea", "mcp__fs_read-file"]:
        assert accepts(reply, WRITERS[form](name, ARGUMENTS)) == (name in names)
    assert accepts(reply, "Just words.")


@every_format
def test_none_allows_text_without_call_markup(form):
    reply = reply_grammar([], "none", form)
    assert accepts(reply, "a < b, [1], {}")
    assert not accepts(reply, WRITERS[form]("read", {}))


def test_required_bounds_preamble_white_space_and_repeats():
    reply = reply_grammar([READ], calls=2)
    assert accepts(reply, f"\n\n{CALL}\n{CALL}")
    for text in ("", "Hello", f"Sure! {CALL}", "\n" * 9 + CALL, CALL * 3, CALL + " " * 40):
        assert not accepts(reply, text)


@pytest.mark.parametrize("begun", [False, True])
def test_a_required_call_follows_the_reasoning(begun):
    reply = reply_grammar([READ], thinking=Thinking("<think>", "</think>", begun))
    opening = "" if begun else "<think>"
    assert accepts(reply, f"{opening}Small talk, but I must call.</think>\n\n{CALL}")
    assert not accepts(reply, f"{opening}No need.</think>Hello!")
    assert not accepts(reply, f"{opening}{hermes('rm', {})}</think>{CALL}")
    assert accepts(reply, CALL) and accepts(reply, f"{opening}A call ends the thought. {CALL}")


def test_a_reply_is_a_call_or_the_format_that_was_asked_for():
    reply = reply_grammar([READ], "auto", answer=closed(done={"type": "boolean"}))
    assert accepts(reply, '{"done": true}') and accepts(reply, CALL)
    assert not accepts(reply, "Done.")


def test_a_prefill_may_begin_an_allowed_call_only():
    begun = 'I will look.\n<tool_call>\n{"name": "re'
    assert reply_grammar([READ], "auto", prefill=begun).prefill == begun.partition("\n")[2]
    with pytest.raises(RequestError, match="not allowed"):
        reply_grammar([READ], "auto", prefill=begun + "move")


@every_format
def test_any_split_of_the_output_reads_the_same(form):
    preamble = "" if FORMATS[form].anchored else "Let me <look> [now]."
    arguments = ARGUMENTS | {"path": "a </tool_call> [TOOL_CALLS] }"}
    text = f"{preamble}\n{WRITERS[form]('read', arguments)}"
    assert accepts(reply_grammar([READ], "auto", form), text)
    for chunks in [list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        assert read(form, chunks) == (preamble, [("read", arguments)])


@every_format
def test_a_call_that_was_cut_off_is_never_completed(form):
    text = WRITERS[form]("read", ARGUMENTS).removesuffix("]")
    assert read(form, [text])[1] == [("read", ARGUMENTS)]
    assert not any(read(form, [text[:cut]])[1] for cut in range(len(text)))


def test_parallel_calls_all_arrive():
    assert read("hermes", [f"{CALL}\n{hermes('read', ARGUMENTS)}"])[1] == [("read", {}), ("read", ARGUMENTS)]


@pytest.mark.slow
@every_format
def test_vllms_parser_reads_the_same_call(form, tokenizer):
    from copy import deepcopy

    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.tool_parsers import ToolParserManager

    own = deepcopy(tokenizer)
    own.add_tokens([*FORMATS[form].markers, "<|python_tag|>"])
    request = ChatCompletionRequest(messages=[], tools=[READ.definition()], tool_choice="auto")
    parser = ToolParserManager.get_tool_parser(FORMATS[form].parsers[0])(own, request.tools)
    text = WRITERS[form]("read", ARGUMENTS)
    theirs = [call.function for call in parser.extract_tool_calls(text, request).tool_calls]
    assert [(call.name, json.loads(call.arguments)) for call in theirs] == read(form, [text])[1] != []


@pytest.mark.parametrize("form", WRITERS)
def test_a_tool_with_free_form_arguments_takes_any_key(form):
    reply = reply_grammar([Tool("a", None, {"type": "object"})], form=form)
    assert accepts(reply, WRITERS[form]("a", {"größe": "x", "n": "y"}))


@pytest.mark.parametrize("form", WRITERS)
def test_a_required_name_that_is_no_string_leaves_the_arguments_to_the_later_check(form):
    reply = reply_grammar([Tool("a", None, {"type": "object", "required": [7]})], form=form)
    assert accepts(reply, WRITERS[form]("a", {"b": "x"})) and "a" in reply.unchecked
