"""Rows of allowed tokens, on a real vocabulary."""

import json
import random

import numpy as np
import pytest
from jsonschema import Draft202012Validator
from support.grammars import WRITERS, closed, hermes, reply_grammar

from warmline.kernels.automaton import TokenAutomaton
from warmline.kernels.grammar import build
from warmline.kernels.guide import Guides
from warmline.kernels.vocabulary import Vocabulary
from warmline.server.masking.formats import FORMATS
from warmline.server.masking.reader import CallReader
from warmline.server.turn import Tool

SCHEMA = closed(
    name={"type": "string", "minLength": 2, "maxLength": 6},
    count={"type": "integer", "minimum": -5, "maximum": 120},
    tags={"type": "array", "items": {"enum": ["a", "bé"]}, "maxItems": 2},
    code={"type": "string", "pattern": "^[A-Z]{2}-\\d$"},
) | {"required": ["name", "count"]}
ARGUMENTS = {"count": 17, "name": 'é "x', "tags": ["bé"], "code": "AB-1"}


def members(row):
    return np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little")).tolist()


def allowed(guide, vocabulary):
    row = np.zeros(vocabulary.words, np.int32)
    guide.fill(row)
    return members(row)


@pytest.fixture(scope="module")
def small(vocabulary):
    """Every byte, every token that can end a string or a tag, and a sample of the rest."""
    return Vocabulary(
        [text for n, text in enumerate(vocabulary.tokens) if n < 256 or n % 200 == 0 or b'"' in text] + [b""]
    )


@pytest.mark.parametrize("form", ["hermes", "qwen3_coder", "llama3_json"])
def test_a_row_holds_exactly_the_tokens_that_the_grammar_takes(small, form):
    schema = SCHEMA | {"additionalProperties": True}
    automaton = TokenAutomaton(small)
    state = automaton.start(build(reply_grammar([Tool("get", None, schema)], "auto", form).grammar))
    for byte in WRITERS[form]("get", ARGUMENTS).encode():
        assert members(automaton.row(state)) == [
            n for n in range(len(small.tokens)) if automaton.advance(state, n)
        ]
        state = automaton.step(state, bytes([byte]))
    assert state.accepting


def test_random_walks_never_run_dry_and_end_in_valid_calls(small):
    tool, draw, stop = Tool("get", None, SCHEMA, True), random.Random(0), len(small.tokens) - 1
    guides, grammar = Guides(small), reply_grammar([tool], calls=1).grammar
    for _ in range(60):
        guide, tokens = guides.start(grammar, [stop]), []
        while (token := draw.choice(allowed(guide, small))) != stop:
            assert guide.accept([token])
            tokens.append(token)
        reader = CallReader(FORMATS["hermes"], [tool])
        reader.feed(b"".join(small.tokens[token] for token in tokens).decode())
        (call,) = reader.finish()[1]
        Draft202012Validator(SCHEMA).validate(call.arguments)


def test_the_opener_cannot_be_spelled_in_pieces(tokenizer, vocabulary):
    guide = Guides(vocabulary).start(reply_grammar([], "none").grammar, [tokenizer.eos_token_id])
    assert tokenizer.convert_tokens_to_ids("<tool_call>") not in allowed(guide, vocabulary)
    assert guide.accept(tokenizer.encode("See <tool_call"))
    assert not any(vocabulary.tokens[token].startswith(b">") for token in allowed(guide, vocabulary))


def test_rollback_crosses_the_start_of_a_call(tokenizer, vocabulary):
    guide = Guides(vocabulary).start(reply_grammar([Tool("get")], "auto").grammar, [tokenizer.eos_token_id])
    before, drafts = allowed(guide, vocabulary), tokenizer.encode(hermes("put", {}))
    good = len(guide.follow(drafts))
    assert tokenizer.decode(drafts[good]) == "put" and not guide.accept(drafts)
    assert guide.accept(drafts[:good]) and tokenizer.eos_token_id not in allowed(guide, vocabulary)
    guide.rollback(good)
    assert allowed(guide, vocabulary) == before


@pytest.mark.parametrize("form", ["hermes", "glm"])
def test_a_table_agrees_with_the_lazy_automaton(small, form):
    guides, stops, draw = Guides(small), [len(small.tokens) - 1], random.Random(2)
    grammar = reply_grammar([Tool("get"), Tool("get_all")], "required", form, finite=True).grammar
    table = guides.table(grammar, stops)
    spelled = [
        small.tokens.index(bytes([byte]))
        for byte in WRITERS[form]("get", {"a": [json.loads('{"b": 1e3}')]}).encode()
    ]
    for cut in range(0, len(spelled) + 1, 3):
        guide, state = guides.start(grammar, stops), 0
        for number in range(cut + 10):
            choices = allowed(guide, small)
            assert members(table.rows[table.row_of[state]]) == choices
            token = spelled[number] if number < cut else draw.choice(choices)
            assert guide.accept([token])
            for byte in small.tokens[token]:
                state = table.edges[state, byte]
