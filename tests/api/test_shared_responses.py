"""Two stores on one file stand for two replicas."""

import sqlite3
from contextlib import closing

import pytest

from warmline.server.api.responses_shared import SharedResponseStore
from warmline.server.memory import unchain
from warmline.server.turn import RequestError


@pytest.fixture
def stores(tmp_path):
    return [SharedResponseStore(tmp_path / "responses.sqlite", 10_000) for _ in range(2)]


def add(store, name, previous=None, tenant="t", text=""):
    response = {"id": name, "output": [{"id": f"{name} out"}], "warmline": {"conversation": name[0]}}
    store.add(tenant, response, [{"id": f"{name} in", "text": text}], previous)
    return store.get(tenant, name)


def items(store, name):
    return [item["id"] for item in unchain(store.get("t", name).items)]


def test_a_chain_goes_on_from_any_replica_and_for_its_tenant_alone(stores):
    one, two = stores
    add(one, "a1")
    add(two, "a2", two.get("t", "a1"))
    assert items(one, "a2") == ["a1 in", "a1 out", "a2 in", "a2 out"]
    assert one.resolve("t", {"type": "item_reference", "id": "a2 out"}) == {"id": "a2 out"}
    for reach in (one.get, one.delete, lambda *key: one.resolve(key[0], {"id": "a2 out"})):
        with pytest.raises(RequestError, match="not found"):
            reach("other", "a2")
    assert not one.forget("other", "a")


def test_a_deleted_response_is_gone_everywhere_and_its_children_are_whole(stores, tmp_path):
    one, two = stores
    first = add(one, "a1")
    second = add(one, "a2", first)
    two.delete("t", "a1")
    with pytest.raises(RequestError, match="not found"):
        one.get("t", "a1")
    assert len(items(one, "a2")) == 4 and two.forget("t", "a")
    add(one, "b1", second)  # it was running meanwhile
    assert len(items(two, "b1")) == 6 and two.forget("t", "b")
    with closing(sqlite3.connect(tmp_path / "responses.sqlite")) as db:
        left = "SELECT (SELECT count(*) FROM responses), (SELECT count(*) FROM outputs), used FROM quotas"
        assert db.execute(left).fetchall() == [(0, 0, 0)]


def test_a_tenant_at_its_limit_loses_its_own_oldest(stores):
    one, two = stores
    add(one, "kept", tenant="other")
    for name in "abcd":
        add(one, name, text="x" * 3000)
    with pytest.raises(RequestError, match="not found"):
        two.get("t", "a")
    assert two.get("t", "b") and two.get("other", "kept")
