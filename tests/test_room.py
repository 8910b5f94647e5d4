"""The room that a replica reports."""

import pytest

from warmline.scheduler.hints import Hints
from warmline.server.backends.room import HALF_LIFE_S, Room


def test_a_conversation_counts_once_and_less_the_longer_it_pauses():
    now = [0.0]
    room = Room(lambda: now[0])
    with room.running(Hints("t", "c", "a", may_return=True), 400):
        assert room.share(1000, 0) == room.share(1000, 9000) == pytest.approx(0.6)
    with room.running(Hints("t", "c", "b", may_return=True, continues="a"), 800):
        pass
    assert (room.share(1000, 0), room.share(1000, 1000)) == pytest.approx((0.2, 0.6))
    now[0] += HALF_LIFE_S
    assert room.share(1000, 0) == pytest.approx(0.6)
    room.forget("another", "c")
    assert room.share(1000, 0) < 1
    room.forget("t", "c")
    assert room.share(1000, 0) == 1


def test_a_prompt_that_nothing_will_follow_counts_only_while_it_runs():
    room = Room()
    with room.running(Hints("t", "c", "a"), 5000):
        assert room.share(1000, 0) == 0
    assert room.share(1000, 0) == 1
