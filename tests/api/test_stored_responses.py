"""Two stores on one file stand for two replicas."""

import asyncio
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from warmline.server.api.messages import Messages
from warmline.server.api.responses import Responses
from warmline.server.api.responses_rows import Addition
from warmline.server.api.responses_store import ResponseStore
from warmline.server.config import Config, PlannerSettings
from warmline.server.turn import RequestError, Turn
from warmline.server.users import NOBODY, EndUser

CONFIG = Config(planner=PlannerSettings(responses_mb=1))
DAY, THIRD = 86400, "x" * 330_000


@pytest.fixture
def stores(tmp_path):
    return [ResponseStore(tmp_path, CONFIG) for _ in range(2)]


def add(store, name, previous=None, tenant="t", text="", user=NOBODY, conversation=None):
    report = {"conversation": conversation or name[0]}
    response = {"id": name, "output": [{"id": f"{name} out"}], "warmline": report}
    store.add(tenant, user, Addition(response, [{"id": f"{name} in", "text": text}], previous))
    return store.get(tenant, name)


def items(store, name):
    return [item["id"] for item in store.get("t", name).items]


def has(store, name):
    try:
        return bool(store.get("t", name))
    except RequestError:
        return False


def test_a_chain_goes_on_from_any_replica_and_for_its_tenant_alone(stores):
    one, two = stores
    add(one, "a1")
    add(two, "a2", two.get("t", "a1"))
    assert items(one, "a2") == ["a1 in", "a1 out", "a2 in", "a2 out"]
    assert one.resolve("t", {"type": "item_reference", "id": "a2 out"}) == {"id": "a2 out"}
    for reach in (one.get, one.delete, lambda *key: one.resolve(key[0], {"id": "a2 out"})):
        with pytest.raises(RequestError, match="not found"):
            reach("other", "a2")
    assert not one.forget("other", "a", None)


def test_a_deleted_response_is_gone_everywhere_and_its_children_are_whole(stores, tmp_path):
    one, two = stores
    first = add(one, "a1")
    second = add(one, "a2", first)
    two.delete("t", "a1")
    with pytest.raises(RequestError, match="not found"):
        one.get("t", "a1")
    assert len(items(one, "a2")) == 4 and two.forget("t", "a", None)
    add(one, "b1", second)  # it was running meanwhile
    assert len(items(two, "b1")) == 6 and two.forget("t", "b", None)
    with closing(sqlite3.connect(tmp_path / "responses.sqlite")) as db:
        left = "SELECT (SELECT count(*) FROM responses), (SELECT count(*) FROM outputs), used FROM quotas"
        assert db.execute(left).fetchall() == [(0, 0, 0)]


def test_a_tenant_at_its_limit_loses_its_own_oldest(stores):
    one, two = stores
    add(one, "kept", tenant="other")
    for name in "abcd":
        add(one, name, text=THIRD)
    with pytest.raises(RequestError, match="not found"):
        two.get("t", "a")
    assert two.get("t", "b") and two.get("other", "kept")


def test_one_that_was_just_continued_is_not_the_oldest(stores):
    store = stores[0]
    first = add(store, "a", text=THIRD)
    add(store, "b", text=THIRD)
    add(store, "a2", first, text=THIRD)
    add(store, "c", text=THIRD)
    assert [has(store, name) for name in ("a", "b", "a2", "c")] == [True, False, True, True]


def test_a_conversation_past_the_quota_evicts_nothing_and_says_why(stores):
    store, response = stores[0], {"id": "big", "output": [], "warmline": {"changes": ()}}
    before = add(store, "a", text=THIRD * 2)
    assert not asyncio.run(
        store.keep(Turn((), tenant="t"), Addition(response, [{"text": THIRD * 2}], before))
    )
    assert response["warmline"]["changes"][0]["kind"] == "store_failed" and has(store, "a")
    with pytest.raises(RequestError, match=r"never stored: .*responses_mb"):
        store.get("t", "big")


def test_a_response_expires_unless_it_is_continued_and_its_text_leaves_the_disk(tmp_path):
    now = [time.time()]
    store = ResponseStore(tmp_path, CONFIG, lambda: now[0])
    first, _ = add(store, "a1"), add(store, "b1", text="periwinkle")
    now[0] += 6 * DAY
    add(store, "a2", first)
    now[0] += 2 * DAY
    assert has(store, "a1") and not has(store, "b1")
    store.check()
    store.close()
    assert b"periwinkle" not in store.path.read_bytes()


def test_the_files_are_private_and_a_deleted_text_is_in_none(stores, tmp_path):
    assert not has(stores[0], "a") and not list(tmp_path.iterdir())
    add(stores[0], "a", text="periwinkle")
    assert stores[0].delete("t", "a") == ("a", False)
    for path in tmp_path.iterdir():
        assert path.stat().st_mode & 0o077 == 0 and b"periwinkle" not in path.read_bytes()


def test_forgetting_a_name_takes_one_end_users_responses(stores):
    store, alice, bob = stores[0], EndUser.of(["alice"]), EndUser.of(["bob"])
    add(store, "a1", user=alice, conversation="chat")
    add(store, "b1", user=bob, conversation=bob.suffixed("chat"))
    add(store, "b2", user=bob, conversation="chat")  # after a restart, he came first
    add(store, "c1", user=bob, conversation="chat-2")
    with pytest.raises(RequestError, match="several end users"):
        store.forget("t", "chat", None)
    assert store.forget("t", "chat", bob)
    assert [has(store, name) for name in ("a1", "b1", "b2", "c1")] == [True, False, False, True]


def test_a_file_of_format_1_opens_whole(tmp_path):
    """Never rewrite the sample. In it, a deleted response is the parent of one that is kept."""
    with closing(sqlite3.connect(tmp_path / "responses.sqlite")) as db:
        db.executescript(Path(__file__).with_name("responses-1.sql").read_text())
        ids = [
            one for (one,) in db.execute("SELECT id FROM responses WHERE response NOT NULL ORDER BY number")
        ]
    (store := ResponseStore(tmp_path, CONFIG)).check()
    turn = Responses({"input": "Third.", "previous_response_id": ids[0]}, {}, store).turn
    assert [one.text for one in turn.messages if one.role == "user"] == ["First é.", "Second.", "Third."]
    output = store.get("", ids[0]).response["output"][0]
    assert store.resolve("", {"id": output["id"]}) == output
    thread = {"type": "continue", "previous_message_id": ids[1].removeprefix("thread/")}
    body = {"messages": [{"role": "user", "content": "More."}], "max_tokens": 1, "thread": thread}
    assert [one.text for one in Messages(body, {}, store).turn.messages][:2] == ["Be brief.", "A thread."]
    assert store.forget("", "kept", EndUser.of(["anyone"])) and not store.forget("", "kept", None)
