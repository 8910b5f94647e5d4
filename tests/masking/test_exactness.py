"""No grammar lets an invalid value through in silence, on published cases and on real tools."""

import json
import random
import time

import jsonschema_rs
import pytest
from support.grammars import PATTERNS, WRITERS, accepts, closed, hermes, reply_grammar

from warmline.kernels.automaton import Automaton
from warmline.kernels.grammar import LiteralNode, build
from warmline.server.masking import compiler, patterns
from warmline.server.masking.formats import FORMATS
from warmline.server.masking.policy import Mask
from warmline.server.masking.reader import CallReader
from warmline.server.masking.validation import is_valid
from warmline.server.turn import RequestError, Tool


def strict(schema, form="hermes"):
    return reply_grammar([Tool("f", None, closed(x=schema) | {"required": ["x"]}, True)], form=form)


@pytest.mark.slow
def test_no_strict_tool_takes_an_invalid_value_of_the_official_suite(data):
    """Leaving out schemas with references, which would have to be rewritten to stand in a tool."""
    schemas, refused, valid, lost, passed = 0, 0, 0, 0, []
    for file in sorted((data / "json-schema-test-suite").glob("*.json")):
        for case in json.loads(file.read_text()):
            if any(word in json.dumps(case["schema"]) for word in ('"$ref"', '"$dynamicRef"')):
                continue
            schemas += 1
            try:
                reply = strict(case["schema"])
            except RequestError:
                refused += 1
                continue
            for test in case["tests"]:
                is_taken = accepts(reply, hermes("f", {"x": test["data"]}))
                valid, lost = valid + test["valid"], lost + (test["valid"] and not is_taken)
                passed += [(file.name, test["description"])] if is_taken and not test["valid"] else []
    assert not passed
    assert (schemas, refused, valid, lost) == (300, 140, 513, 33)  # as the docs say


def random_call(automaton, state, draw):
    """Any bytes that the grammar takes, with a leaning towards its own words, so that it ends."""
    text = b""
    while not state.accepting:
        spelled = [one.node.text[one.progress] for one in state.stacks if isinstance(one.node, LiteralNode)]
        if not spelled or draw.random() < 0.1:
            spelled = [b'"'[0]] if automaton.step(state, b'"') and draw.random() < 0.3 else range(256)
        ways = (bytes([one]) for one in draw.sample(spelled, len(spelled)))
        text += (byte := next(one for one in ways if automaton.step(state, one)))
        state = automaton.step(state, byte)
        assert len(text) < 50_000, text[:500]
    return text.decode()


@pytest.mark.slow
@pytest.mark.parametrize("is_strict", [False, True])
def test_random_calls_to_real_tools_are_valid(data, is_strict):
    listed = [one for file in sorted((data / "mcp").glob("*.json")) for one in json.loads(file.read_text())]
    tools = {one["name"]: Tool(one["name"], None, one["inputSchema"], is_strict) for one in listed}
    reply, automaton, draw = reply_grammar(tools.values(), calls=1), Automaton(), random.Random(0)
    start = automaton.start(build(reply.grammar))
    assert not reply.unchecked
    for tool in [*tools.values(), *draw.choices([*tools.values()], k=500 - len(tools))]:
        begun = f'<tool_call>{{"name": "{tool.name}", "arguments": '
        reader = CallReader(FORMATS["hermes"], [tool])
        reader.feed(begun + random_call(automaton, automaton.step(start, begun.encode()), draw))
        (call,) = reader.finish()[1]
        jsonschema_rs.validate(tool.parameters, call.arguments, validate_formats=True)


@pytest.mark.parametrize("form", ["hermes", "qwen3_coder", "glm"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"format": "date"}, ["2024-02-29", "2026-12-31"], ["banana", "2026-02-29", "2026-04-31"]),
        ({"format": "date-time"}, ["2026-03-02T09:59:58.5+01:00"], ["2026-03-02 09:59:58"]),
        (
            {"format": "uuid", "pattern": "^0"},
            ["0" * 8 + "-0000" * 3 + "-" + "a" * 12],
            ["0", "1" * 8 + "-0000" * 3 + "-" + "a" * 12],
        ),
        ({"format": "email"}, ["a.b+c@example.org"], ["banana", "a..b@example.org"]),
        ({"minLength": 2, "maxLength": 3}, ["é<", "a\nb"], ["é", "abcd"]),
        ({"enum": [f"値{n}" for n in range(5000)]}, ["値0", "値4999", "値499"], ["値5000", "値"]),
    ],
    ids=["date", "date-time", "uuid", "email", "length", "enum"],
)
def test_strings_are_held_with_quotes_or_without(form, schema, good, bad):
    reply = strict(schema | {"type": "string"}, form)
    assert [accepts(reply, WRITERS[form]("f", {"x": one})) for one in good + bad] == [
        one in good for one in good + bad
    ]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "pattern": "^.{1,255}$"}, ["é", '"' * 255], ["", "a" * 256, "a\nb"]),
        ({"type": "string", "pattern": "^[a-z]+$", "maxLength": 9000}, ["a" * 9000], ["", "a" * 9001, "A"]),
        ({"type": "integer", "multipleOf": 15, "minimum": -20}, [-15, 0, 1500], [-30, 10, 151]),
        ({"type": "number", "multipleOf": 0.25, "maximum": 2}, [0.75, 2, -1.5], [0.3, 2.25]),
        ({"propertyNames": {"pattern": "^a"}}, [{"ab": 1}, {}], [{"b": 1}]),
        (
            {"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            [{"a": 1}, {"b": 1}],
            [{"a": 1, "b": 1}, {}],
        ),
    ],
    ids=["long count", "long length", "whole multiples", "fractions", "names", "one of two keys"],
)
def test_what_real_tools_ask_for_is_enforced(schema, good, bad):
    reply = strict(schema)
    assert [accepts(reply, hermes("f", {"x": one})) for one in good + bad] == [
        one in good for one in good + bad
    ]


def test_an_object_that_lists_its_keys_gets_no_others():
    inner = {"listed": {"properties": {"a": {}}}, "free": {"type": "object", "properties": {}}}
    reply = reply_grammar([Tool("f", None, {"properties": inner})])
    assert accepts(reply, hermes("f", {"listed": {"a": 1}, "free": {"any": 1}}))
    assert not accepts(reply, hermes("f", {"other": 1})) and not accepts(
        reply, hermes("f", {"listed": {"b": 1}})
    )


def test_one_requests_lack_of_time_is_not_held_against_the_next(monkeypatch):
    own = compiler.MaskCompiler(FORMATS["hermes"], PATTERNS)
    mask = Mask("required", (Tool("f", None, closed(x={"pattern": "^[0-9]{5}z$"})),), 1, False)
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "PATTERN_SECONDS", -1)
        assert own.compile(mask).unchecked
    assert not own.compile(mask).unchecked


def test_a_pattern_compiler_that_was_killed_is_started_again():
    own = patterns.PatternCompiler()
    own.compile("^a$", 0, None)
    for process in patterns._IDLE:
        process.kill()
    time.sleep(0.1)
    assert own.compile("^b$", 0, None)


def test_a_key_that_makes_a_pattern_backtrack_is_checked_at_once():
    """With Python's `re` this would never end."""
    schema = {"patternProperties": {"^([A-Za-z0-9]+_?)+$": {}}, "additionalProperties": False}
    schema["$schema"] = "http://json-schema.org/draft-07/schema#"
    assert not is_valid({"a" * 200 + ".x": 1}, schema, schema) and is_valid({"a_b": 1}, schema, schema)
