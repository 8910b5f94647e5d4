"""A model that says one word without end, inside a thought and outside."""

import pytest
from support.grammars import closed
from support.http import PATHS, body, written

pytestmark = pytest.mark.slow

TOOLS = [{"name": "look", "parameters": closed()}]


def looping(client, tools=(), **more):
    (word,) = client.post("/tokenize", json={"prompt": " again"}).json()["tokens"]
    return body("chat", "Think.", tools, tokens=600, temperature=0, logit_bias={str(word): 100}, **more)


@pytest.mark.parametrize("tools", [(), TOOLS])
def test_a_thought_that_loops_is_ended_and_the_answer_follows(client, tools):
    reply = client.post(PATHS["chat"], json=looping(client, tools)).json()
    message = reply["choices"][0]["message"]
    assert 512 <= message["reasoning"].count("again") < 560 and message["content"].count("again") > 30
    assert reply["warmline"]["changes"] == [
        {"kind": "thought_ended", "where": "it repeated a passage of 1 tokens"}
    ]
    assert not reply.get("kv_transfer_params")


def test_a_stream_lists_it_too(client):
    with client.stream("POST", PATHS["chat"], json=looping(client, stream=True)) as response:
        assert "thought_ended" in str(list(written(response))[-2:])


@pytest.mark.parametrize(
    "asked", [{"ignore_eos": True}, {"min_tokens": 5}, {"chat_template_kwargs": {"enable_thinking": False}}]
)
def test_an_answer_and_a_length_that_was_asked_for_are_never_cut(client, asked):
    reply = client.post(PATHS["chat"], json=looping(client, **asked)).json()
    message = reply["choices"][0]["message"]
    assert (message["content"] or message["reasoning"]).split() == ["again"] * 600
    assert reply["warmline"]["changes"] == []
