"""A model pairs results with calls by their order, since templates print no ids."""

from hypothesis import given
from hypothesis import strategies as st

from warmline.server.rendering.results import paired
from warmline.server.turn import Call, Message, Turn

ASK = Message("user", ("Count.",))


def calling(*ids):
    return Message("assistant", calls=tuple(Call(one, "stock", {"item": one}) for one in ids))


def result(call_id, **fields):
    return Message("tool", (f"of {call_id}",), call_id=call_id, **fields)


def texts(*messages):
    return [one.text for one in paired(Turn(messages)).messages if one.role == "tool"]


@given(st.permutations("abcd"), st.integers(0, 4))
def test_results_take_their_calls_order_around_other_messages(order, place):
    results = [*map(result, order)]
    turn = paired(Turn((ASK, calling(*"abcd"), *results[:place], ASK, *results[place:])))
    assert [one.text for one in turn.messages if one.call_id] == [f"of {one}" for one in "abcd"]
    assert turn.messages[2 + place] is ASK and bool(turn.changes) == (order != list("abcd"))


def test_a_result_that_is_late_or_follows_a_gap_names_its_call():
    named = ['[Result of stock {"item": "b"}]\nof b', '[Result of stock {"item": "a"}]\nof a']
    assert texts(ASK, calling("a", "b"), result("b"), Message("assistant", ("Wait.",)), result("a")) == named


def test_ids_that_say_nothing_leave_the_order_alone():
    assert texts(ASK, calling("a", "b", "a"), *map(result, "aba")) == ["of a", "of b", "of a"]
    assert texts(ASK, calling("a", "b"), *map(result, "yx")) == ["of y", "of x"]
    assert texts(ASK, calling("", ""), result(""), result("")) == ["of ", "of "]


def test_a_failure_is_marked_even_if_it_is_an_image():
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    turn = paired(Turn((ASK, calling("a"), Message("tool", call_id="a", failed=True, media=(image,)))))
    assert turn.messages[-1].media == ({"type": "text", "text": "[The call failed.]"}, image)
