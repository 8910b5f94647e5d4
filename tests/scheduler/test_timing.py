"""Chunks and drafts, sized by what steps were measured to cost."""

import random

import pytest

from warmline.scheduler.drafts import DraftBudget, drafts_for, most_drafts
from warmline.scheduler.timing import StepLoad, StepTimes


def timed(decode_s, token_s):
    times = StepTimes()
    for context in range(1000, 100_000, 1000):
        times.add(StepLoad(1, 0, context, 0), decode_s * (1 + context / 100_000))
        times.add(StepLoad(1, 4000, context, context), 4000 * token_s * (1 + context / 50_000))
    return times


@pytest.mark.parametrize(("decode_s", "token_s"), [(0.007, 3e-5), (0.03, 3e-5), (0.2, 1e-3)])
def test_a_chunk_takes_as_long_as_the_decoding_beside_it(decode_s, token_s):
    times = timed(decode_s, token_s)
    assert times.chunk(100_000, 0, 1) == pytest.approx(2 * decode_s / token_s, rel=0.02)
    assert times.chunk(100_000, 50_000, 8) == pytest.approx(8 * decode_s / token_s, rel=0.02)


def test_neither_a_stall_nor_a_hidden_prefill_moves_the_chunk():
    times = timed(0.007, 3e-5)
    before = times.chunk(50_000, 10_000, 1)
    times.add(StepLoad(1, 0, 50_000, 0), 5.0)
    for _ in range(1000):
        times.add(StepLoad(1, 130, 50_000, 10_000), 0.0105)
    assert times.chunk(50_000, 10_000, 1) == pytest.approx(before, rel=0.05)


def test_the_price_of_a_draft_is_learned_from_steps_of_several_sizes():
    times = StepTimes()
    assert times.token_share == 0
    for tokens in [1, 9] * 50:
        times.add(StepLoad(tokens, 0, 1000, 0), 0.05 + 0.01 * tokens)
    assert times.token_share == pytest.approx(0.1)


def trained(gained):
    """A fresh match is right a third of the time, and one that has held goes on."""
    budget, draw = DraftBudget(), random.Random(0)
    for number in range(600):
        budget.stepped(gained)
        budget.length(str(number), [], [1] * 8, 0)
        budget.length(str(number), [1] * 9 if draw.random() < 1 / 3 else [2], [], 0)
    return budget


def test_a_draft_is_kept_in_a_long_copy_and_cut_after_a_chance_match():
    budget = trained(gained=4)
    assert budget.length("new", [], [5] * 8, token_share=0.1) == 0
    assert budget.length("new", [5], [5] * 8, token_share=0.1) == 8  # what was cut has come true
    assert budget.length("new", [5, 6], [7] * 8, token_share=0.1) == 0


@pytest.mark.parametrize(("gained", "share", "length"), [(2, 0.1, 8), (40, 0.02, 0), (40, 0, 8)])
def test_drafts_stop_as_the_batch_fills_unless_they_are_free(gained, share, length):
    assert trained(gained).length("new", [], [5] * 8, share) == length


def test_long_contexts_leave_time_for_more_drafts_within_vllms_table():
    assert [drafts_for(requests, 500 * requests) for requests in (8, 32, 90, 200)] == [7, 3, 1, 0]
    assert [drafts_for(requests, 30_000 * requests) for requests in (8, 32, 90, 200)] == [7, 7, 3, 1]
    for least, most, drafts in most_drafts(7):
        assert drafts_for(least, 1 << 30) == drafts_for(most, 1 << 30) == drafts
