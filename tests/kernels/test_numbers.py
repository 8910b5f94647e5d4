"""Numbers within bounds as a lexeme, against plain arithmetic."""

import re
from decimal import Decimal
from fractions import Fraction

from hypothesis import given, settings
from hypothesis import strategies as st
from support.grammars import closed, hermes, reply_grammar

from warmline.kernels.guide import Guides
from warmline.kernels.lexeme import DEAD
from warmline.kernels.numbers import numbers
from warmline.kernels.vocabulary import Suffixes
from warmline.server.masking.compiler import MaskCompiler
from warmline.server.masking.formats import FORMATS
from warmline.server.masking.warmup import sample_grammars
from warmline.server.turn import Tool

values = st.decimals(-150, 150, places=2) | st.sampled_from([0, 1, 10, 100, -10]).map(Decimal)
bounds, steps = st.none() | values, st.sampled_from([None, "0.01", "0.25", "3", "10"])


def takes(lexeme, text):
    state = 0
    for byte in text.encode():
        if (state := lexeme.edges[state, byte]) == DEAD:
            return False
    return bool(lexeme.final[state])


@settings(max_examples=120)
@given(bounds, bounds, st.booleans(), steps, st.lists(values, max_size=12))
def test_it_takes_exactly_the_numbers_in_range(low, high, integer, step, tried):
    near = [
        one + Decimal(off) for one in (low, high) if one is not None for off in ("0", "0.001", "-0.001", "1")
    ]
    low, high, step = (None if one is None else Fraction(one) for one in (low, high, step))
    lexeme = numbers(low, high, integer, step)
    texts = [f"{one:f}" for one in [*near, *tried]] + [str(int(one)) for one in [*near, *tried]]
    for text in [*texts, "0", "00", "01", "1.", "-", "", ".5", "30", "30.000"]:
        is_valid = bool(re.fullmatch(r"-?(0|[1-9]\d*)" + ("" if integer else r"(\.\d+)?"), text))
        value = Fraction(text) if is_valid else 0
        is_valid &= (low is None or low <= value) and (high is None or value <= high)
        assert bool(lexeme and takes(lexeme, text)) == (is_valid and not (step and value % step)), text


def test_after_the_warm_up_a_call_of_new_tools_walks_few_tokens(tokenizer, vocabulary, monkeypatch):
    guides, walked, walk = Guides(vocabulary), [], Suffixes._walk
    for grammar in sample_grammars(MaskCompiler(FORMATS["hermes"]), None):
        guides.warm_up(grammar)
    monkeypatch.setattr(
        Suffixes, "_walk", lambda own, *args: walked.append(len(own._ids)) or walk(own, *args)
    )
    schema = closed(path={"type": "string"}, limit={"type": "integer", "minimum": 0, "maximum": 2**53 - 1})
    guide = guides.start(reply_grammar([Tool("unseen", None, schema)], "auto").grammar, [0])
    row = vocabulary.pack([])
    for token in tokenizer.encode("So." + hermes("unseen", {"limit": 12345, "path": 'é\n"a"'})):
        guide.fill(row)
        assert guide.accept([token])
    assert 0 < max(walked) < len(vocabulary.tokens) / 20
