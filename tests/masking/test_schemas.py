import json
import random
import re
from itertools import permutations, product

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from support.grammars import accepts, closed, hermes, reply_grammar

from warmline.benchmarks.bfcl import read_questions
from warmline.server.masking import patterns
from warmline.server.turn import RequestError, Tool

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
VALUES = [
    *(None, True, 0, 1, -3, 7, 10, 100, 2.5, -0.25, "", "a", "ab", "abc", "é😀", 'q"\n', "</tool_call>"),
    *(
        [],
        [1],
        [1, 2, 3],
        ["a"],
        ["ab", "b"],
        [1, "a"],
        {},
        {"a": 1},
        {"a": "x"},
        {"b": 1, "a": 2},
        {"a": {"a": {}}},
    ),
]
ENFORCED = [
    {},
    STRING,
    {"type": ["integer", "null"]},
    {"type": "string", "format": "no-such-format"},
    {"type": "string", "minLength": 2, "maxLength": 2},
    {"type": "string", "maxLength": 500_000},
    {"type": "integer", "minimum": 1, "exclusiveMaximum": 10},
    {"type": "number", "exclusiveMinimum": -3, "maximum": 2.5},
    {"enum": ["a", 1, None, [1]]},
    {"const": "é😀"},
    {"type": "array", "items": INTEGER, "minItems": 1, "maxItems": 2},
    {"type": "array", "items": {"type": "string", "pattern": "^a"}},
    {"type": "array", "prefixItems": [INTEGER, STRING], "items": False},
    {"type": "object", "additionalProperties": INTEGER},
    closed(a=INTEGER, b=INTEGER) | {"required": ["b"]},
    {"anyOf": [STRING, {"type": "array", "items": STRING}]},
    {"oneOf": [STRING, INTEGER]},
    {"allOf": [{"type": "number", "minimum": 0}, {"type": "integer", "maximum": 7}]},
    {"$ref": "#/$defs/tree"},
]


def holding(schema, strict=True):
    root = closed(x=schema) | {"$defs": {"tree": closed(a={"$ref": "#/$defs/tree"})}}
    return root, reply_grammar([Tool("f", None, root, strict)])


@pytest.mark.parametrize("schema", ENFORCED, ids=json.dumps)
def test_the_grammar_takes_exactly_what_the_schema_does(schema):
    root, reply = holding(schema)
    for value, escaped in product(VALUES, (False, True)):
        text = hermes("f", json.dumps({"x": value}, ensure_ascii=escaped))
        assert accepts(reply, text) == Draft202012Validator(root).is_valid({"x": value}), text


@given(st.integers(-120, 120), st.integers(0, 150), st.integers(-300, 300), st.sampled_from([1, 4]))
def test_numbers_keep_their_bounds(low, width, value, divisor):
    number = value / divisor if divisor > 1 else value
    _, reply = holding(
        {"type": "number" if divisor > 1 else "integer", "minimum": low, "maximum": low + width}
    )
    assert accepts(reply, hermes("f", {"x": number})) == (low <= number <= low + width)


@pytest.mark.parametrize(
    "pattern", ["^a+$", "a|ab", "^(a|ab)$", "(^|,)a", "^$", "(^a$)|(^b$)", "[^a]b", '^"$', ".{2}"]
)
def test_patterns_match_as_in_json_schema_and_stay_inside_their_quotes(pattern):
    _, reply = holding({"type": "string", "pattern": pattern})
    for text in ("".join(letters) for size in range(4) for letters in product('ab,"', repeat=size)):
        assert accepts(reply, hermes("f", {"x": text})) == bool(re.search(pattern, text)), text
    assert not accepts(reply, hermes("f", '{"x": "ab"b"}'))


def test_keys_come_in_any_order_but_only_once():
    schema = {
        "type": "object",
        "properties": {"end": INTEGER, "start": INTEGER, "path": STRING},
        "required": ["path"],
    }
    reply = reply_grammar([Tool("f", None, schema)])
    for order in permutations([("end", 2), ("start", 1), ("path", "p")]):
        assert accepts(reply, hermes("f", dict(order)))
    assert not accepts(reply, hermes("f", '{"path": "p", "path": 5}'))
    assert not accepts(reply, hermes("f", {"start": 1}))


def test_dozens_of_optional_keys_nullable_and_exponents():
    reply = reply_grammar(
        [Tool("f", None, closed(**{f"k{n}": {"type": "number", "nullable": True} for n in range(80)}), True)]
    )
    assert accepts(reply, hermes("f", {f"k{n}": None for n in reversed(range(80))}))
    assert accepts(reply, hermes("f", '{"k3": 1e5}'))


def test_arguments_are_always_an_object():
    reply = reply_grammar([Tool("f", None, {})])
    assert accepts(reply, hermes("f", {"any": [1, {"thing": None}]}))
    assert not accepts(reply, hermes("f", json.dumps('{"a": 1}')))


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "uniqueItems": True},
        {"type": "string", "pattern": "(?=a)"},
        {"$ref": "other.json"},
        {"type": "dict"},
    ],
    ids=json.dumps,
)
def test_what_cannot_be_enforced_is_checked_afterwards_or_refused_if_strict(schema):
    assert "f" in holding(schema, strict=False)[1].unchecked
    with pytest.raises(RequestError, match=r"tool 'f' is strict, but at #/properties/x"):
        holding(schema)


def test_a_pattern_that_explodes_is_given_up_and_the_next_one_compiles(monkeypatch):
    compiler = patterns.PatternCompiler()
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="takes more than"):
        patch.setattr(patterns, "SECONDS", 0.2)
        compiler.compile("^[ab]*a[ab]{40}$", 0, None)
    assert compiler.compile("^a$", 0, None)


def shuffled(value, draw):
    if isinstance(value, dict):
        return {key: shuffled(value[key], draw) for key in draw.sample(list(value), len(value))}
    return [shuffled(item, draw) for item in value] if isinstance(value, list) else value


def with_declared_keys_only(schema):
    """GPT-4o invented some keys, which a mask forbids where an object lists its own."""
    if not isinstance(schema, dict):
        return schema
    inner = {key: with_declared_keys_only(schema[key]) for key in ("items",) if key in schema}
    if listed := schema.get("properties"):
        inner["properties"] = {name: with_declared_keys_only(one) for name, one in listed.items()}
        inner["additionalProperties"] = schema.get("additionalProperties", False)
    return schema | inner


@pytest.mark.slow
def test_real_calls_are_accepted_exactly_when_valid(data):
    folder, draw = data / "tau-bench-airline", random.Random(0)
    tools = json.loads((folder / "tools.json").read_text())
    messages = [
        message for run in json.loads((folder / "gpt-4o-airline.json").read_text()) for message in run["traj"]
    ]
    made = [call["function"] for message in messages for call in message.get("tool_calls") or ()]
    groups = [(tools, [(call["name"], call["arguments"]) for call in made])]
    for file in (data / "bfcl").glob("*.json"):
        groups += [
            (question.tools, [(question.name, json.dumps(question.example))])
            for question in read_questions(file)
        ]
    valid = 0
    for definitions, calls in groups:
        schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in definitions}
        reply = reply_grammar([Tool(name, None, schema) for name, schema in schemas.items()])
        for name, text in calls:
            arguments = json.loads(text)
            is_valid = Draft202012Validator(with_declared_keys_only(schemas[name])).is_valid(arguments)
            valid += is_valid
            assert accepts(reply, hermes(name, text)) == is_valid or name in reply.unchecked, text
            assert accepts(reply, hermes(name, shuffled(arguments, draw))) or not is_valid, text
    assert (len(made), len(groups), valid) == (1164, 459, 1580)
