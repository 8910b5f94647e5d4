"""Conversations in the store of responses, and histories that are read only where they are new."""

import asyncio
import json
import sqlite3
from contextlib import closing

import pytest

from warmline.server.api import responses_in
from warmline.server.api.chat import Chat
from warmline.server.api.responses import Responses
from warmline.server.api.responses_store import ResponseStore
from warmline.server.api.stored_conversations import StoredConversation
from warmline.server.config import Config, PlannerSettings
from warmline.server.reply import Delta, End, Ending, Report, Usage
from warmline.server.turn import Message, RequestError

CONFIG = Config(planner=PlannerSettings(responses_mb=1))


@pytest.fixture
def store(tmp_path):
    return ResponseStore(tmp_path, CONFIG)


@pytest.fixture
def own(store):
    (own := StoredConversation(store, "t", "conv_1")).create({}, [said("first")])
    return own


def said(text):
    return {"role": "user", "content": text}


def answered(exchange, text="reply"):
    async def events():
        yield Delta("", text, {"choices": [{}]})
        yield End(
            (Ending(Message("assistant", (text,)), "stop", None),), Usage(), {}, Report("conv_1", None, ())
        )

    return asyncio.run(exchange.whole(events()))


def asking(store, text, /, **fields):
    return Responses({"input": text} | (fields or {"conversation": "conv_1"}), {}, store, "t")


def texts(store):
    return [one.text for one in asking(store, []).turn.messages]


def on_disk(store):
    with closing(sqlite3.connect(store.path)) as db:
        return str(db.execute("SELECT * FROM responses").fetchall())


def test_a_conversation_goes_on_from_any_replica_and_for_its_tenant_alone(store, own, tmp_path):
    other = ResponseStore(tmp_path, CONFIG)
    first = answered(asking(store, "a"), "A")
    answered(asking(other, "b"), "B")
    own.add_items([said("c")])
    assert texts(store) == texts(other) == ["first", "a", "A", "b", "B", "c"]
    assert [one.text for one in asking(other, "x", previous_response_id=first["id"]).turn.messages] == [
        *"first a A x".split()
    ]
    with pytest.raises(RequestError, match="not found"):
        StoredConversation(store, "other", "conv_1").latest()
    with pytest.raises(RequestError, match="previous_response_id"):
        asking(store, "x", previous_response_id="conversation/conv_1")


def test_two_responses_at_once_both_stay(store, own):
    one, two = asking(store, "a"), asking(store, "b")
    answered(two, "B")
    assert len(store.get("t", answered(one, "A")["id"]).items) == 3
    assert texts(store) == ["first", "b", "B", "a", "A"]


def test_what_is_not_stored_is_in_the_conversation_alone_and_goes_with_it(store, own):
    response = answered(asking(store, "secret", conversation="conv_1", store=False))
    assert texts(store) == ["first", "secret", "reply"] and not response["store"]
    with pytest.raises(RequestError, match="not found"):
        store.get("t", response["id"])
    own.delete()
    assert on_disk(store) == "[]" and not store.recent.get("t", response["id"])


def test_a_deleted_item_is_gone_from_every_replica_and_from_the_file(store, own, tmp_path):
    other = ResponseStore(tmp_path, CONFIG)
    (secret, _) = own.add_items([said("secret"), said("last")])
    answered(asking(other, "a", conversation="conv_1", store=False))
    own.delete_item(secret["id"])
    assert texts(other) == ["first", "last", "a", "reply"] and "secret" not in on_disk(store)


def test_a_deleted_response_stays_in_its_conversation_and_a_deleted_conversation_takes_no_more(store, own):
    store.delete("t", answered(asking(store, "a"))["id"])
    assert texts(store) == ["first", "a", "reply"]
    running = asking(store, "b")
    own.delete()
    assert "has been deleted" in answered(running)["warmline"]["changes"][0]["where"]


def test_the_quota_takes_older_responses_and_never_the_conversation_that_grows(store, own):
    old = answered(asking(store, "x" * 500_000, store=True))
    for _ in range(3):
        own.add_items([said("y" * 300_000)])
    assert len(texts(store)) == 4 and "xxx" not in on_disk(store) and old["store"]
    assert answered(asking(store, "z" * 300_000))["warmline"]["changes"][0]["kind"] == "store_failed"


def test_every_item_gets_an_id_of_its_own(own):
    own.add_items([said("a") | {"id": "same"}] * 2)
    assert len({item["id"] for item in own.latest().items}) == 3


def test_a_history_that_is_read_in_part_equals_one_that_is_read_whole(data, store, tmp_path):
    """Each recorded request of Codex is sent as what it adds."""
    for file in sorted((data / "clients").glob("codex.*.jsonl")):
        items, previous = [], None
        for body in (json.loads(line)["body"] for line in file.read_text().splitlines()):
            if body["input"][: len(items)] != items:
                items, previous = [], None
            body |= {"input": body["input"][len(items) :], "previous_response_id": previous, "store": True}
            warm, cold = (Responses(body, {}, one, "t") for one in (store, ResponseStore(tmp_path, CONFIG)))
            assert repr(warm.turn.messages) == repr(cold.turn.messages) and warm.turn == cold.turn
            items, previous = items + body["input"], answered(warm, "")["id"]


def test_a_turn_reads_only_the_items_of_the_last_two(store, own, monkeypatch):
    for number in range(20):
        answered(asking(store, "a", conversation="conv_1", instructions=f"It is {number}."))
    read, real = [], responses_in.History.add
    monkeypatch.setattr(responses_in.History, "add", lambda *args: read.append(args) or real(*args))
    turn = asking(store, "b", conversation="conv_1", instructions="It is late.").turn
    assert len(read) == 3 and len(turn.messages) == 43 and turn.messages[0].text == "It is late."


def test_a_chat_message_is_read_once_for_its_tenant_unless_it_has_something_to_list():
    body = {"messages": [said("a"), said("b") | {"cache_control": {}}, said("c") | {"odd": 1}]}
    first, again, other = (Chat(body, {}, tenant).turn for tenant in "ttu")
    assert first == again and first.breakpoints and first.changes
    assert again.messages[0] is first.messages[0] is not other.messages[0]
