"""Finding that a thought repeats itself, and the mask that ends it."""

from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

pytestmark = pytest.mark.slow


def text(length, seed=0):
    return Random(seed).choices(range(1, 70_000), k=length)


@given(st.integers(1, 2048), st.integers(0, 3000), st.integers(0, 100))
def test_a_passage_is_found_once_it_fills_512_tokens_and_stands_four_times(length, before, seed):
    from warmline.scheduler.loops import period

    least = max(512, 4 * length)
    tokens = [*text(before, -seed - 200), 0, *(text(length, seed) * least)[:least]]
    assert period(tokens) == length and not period(tokens[:-1])


def test_a_list_that_counts_is_no_loop_and_a_passage_may_have_repeats_of_its_own():
    from warmline.scheduler.loops import period

    assert not period([token for row in range(100) for token in (*text(300), row)])
    assert period([*text(300) * 2, 0] * 4) == 601


@pytest.mark.parametrize(
    ("sampled", "forced"),
    [([], 8), ([1, 2, 3, 1], 8), ([1, 8], 40), ([8, 40], None), ([1, 5], None), ([8, 40, 1, 2], None)],
)
def test_the_closing_is_forced_only_while_the_loop_goes_on(sampled, forced):
    import torch

    from warmline.scheduler.loops import Closing

    closing, mask = Closing(None, [1, 2, 3], [8, 40]), torch.zeros(1, 2, dtype=torch.int32)
    closing.accept_tokens("", [*sampled, 7])
    closing.rollback(1)
    closing.fill_bitmask(mask, 0)
    allowed = [token for token in range(64) if int(mask[0, token // 32]) >> token % 32 & 1]
    assert allowed == ([forced] if forced else [*range(64)]) and closing.has_forced == bool(forced)
