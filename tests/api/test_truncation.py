import random
from dataclasses import replace

import pytest

from warmline.server.api.truncation import shortened
from warmline.server.context.sizes import Sizes
from warmline.server.turn import Message, TooLong, Turn

LIMIT = 40_000


def first_cut(head, history, shows_reasoning=True):
    """Its tokens, of a character each, and where it begins."""
    sizes = Sizes(len)

    def size(turn):
        return sizes.total(one if shows_reasoning else replace(one, reasoning="") for one in turn.messages)

    turn = Turn((Message("system", ("s" * head,)), *history))
    cut = next(shortened(turn, TooLong(size(turn), LIMIT), sizes))
    return size(cut), cut.changes[0].where


def messages(lengths, reasoning=""):
    return [
        Message("assistant" if at % 2 else "user", ("x" * length,), reasoning * (at % 2), where=str(at))
        for at, length in enumerate(lengths)
    ]


@pytest.mark.parametrize("head", [10, 12_000, 30_000])
@pytest.mark.parametrize(("least", "most"), [(1, 60), (700, 800), (10, 4000)])
def test_over_half_of_the_window_is_kept_at_any_length(head, least, most):
    draw = random.Random(0)
    for count in (2 * LIMIT // most + 51, 3001):
        size, _ = first_cut(head, messages(draw.randint(least, most) for _ in range(count)))
        assert LIMIT / 2 < size < LIMIT * 0.9


def test_reasoning_that_the_template_drops_takes_no_room():
    size, _ = first_cut(10, messages([750] * 301, "r" * 3000), shows_reasoning=False)
    assert LIMIT / 2 < size < LIMIT


def test_the_cut_moves_once_in_a_quarter_of_a_window():
    history = messages([750] * 401)
    places = {first_cut(10, history[:length])[1] for length in range(301, 402, 2)}
    assert len(places) <= 100 * 756 / (LIMIT / 4) + 2
