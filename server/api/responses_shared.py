"""Stored responses in a file, so that every replica on the same data folder finds them."""

import json
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from warmline.server.api.responses_store import ResponseStore, Stored
from warmline.server.database import Database
from warmline.server.memory import Charge, Meter, extend, unchain
from warmline.server.threads import TenantThreads
from warmline.server.turn import Json

FORMAT = 1

# A row holds the items that it adds to its parent's. A deleted response keeps those while it has a child.
_SCHEMA = """
CREATE TABLE IF NOT EXISTS responses (
    number INTEGER PRIMARY KEY, tenant TEXT NOT NULL, id TEXT NOT NULL, conversation TEXT NOT NULL,
    parent INTEGER REFERENCES responses, size INTEGER NOT NULL, response TEXT, items TEXT NOT NULL,
    UNIQUE (tenant, id));
CREATE INDEX IF NOT EXISTS by_parent ON responses (parent);
CREATE INDEX IF NOT EXISTS by_conversation ON responses (tenant, conversation);
CREATE INDEX IF NOT EXISTS by_age ON responses (tenant, number) WHERE response IS NOT NULL;
CREATE TABLE IF NOT EXISTS outputs (
    id TEXT NOT NULL, number INTEGER NOT NULL REFERENCES responses ON DELETE CASCADE,
    PRIMARY KEY (number, id)) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS by_item ON outputs (id);
CREATE TABLE IF NOT EXISTS quotas (tenant TEXT PRIMARY KEY, used INTEGER NOT NULL);
CREATE TRIGGER IF NOT EXISTS charge AFTER INSERT ON responses BEGIN
    INSERT INTO quotas VALUES (new.tenant, new.size) ON CONFLICT DO UPDATE SET used = used + new.size; END;
CREATE TRIGGER IF NOT EXISTS refund AFTER DELETE ON responses BEGIN
    UPDATE quotas SET used = used - old.size WHERE tenant = old.tenant; END;
"""
_LINE = """
WITH RECURSIVE line(number, parent, response, items) AS (
    SELECT number, parent, response, items FROM responses WHERE tenant = ? AND id = ? AND response IS NOT NULL
    UNION ALL
    SELECT one.number, one.parent, NULL, one.items FROM line JOIN responses one ON one.number = line.parent)
SELECT response, items FROM line ORDER BY number
"""

T = TypeVar("T")


class SharedResponseStore(ResponseStore):
    """A `ResponseStore` with nothing in memory, so no replica serves what another has deleted.

    The limit is each tenant's own.
    """

    blocks = True

    def __init__(self, path: Path, limit_bytes: int) -> None:
        """Raises StoreError if a file is there that this version can't use."""
        super().__init__(limit_bytes)
        self._database = Database(path, "the file of responses", _SCHEMA, FORMAT, wal=False)
        self._database.check()
        self._threads = TenantThreads()

    async def run(self, tenant: str, method: Callable[..., T], *args: Any) -> T:
        return await self._threads.run(tenant, method, *args)

    def add(self, tenant: str, response: Json, given: list[Json], previous: Stored | None) -> None:
        conversation = response.get("warmline", {}).get("conversation", "")
        with self._database.transaction() as db:
            db.execute("BEGIN IMMEDIATE")
            parent = _numbers(db, "id = ?", tenant, previous.response["id"]) if previous else []
            earlier = unchain(previous.items) if previous and not parent else []  # it has been deleted since
            texts = json.dumps(response), json.dumps([*earlier, *given, *response["output"]])
            row = tenant, response["id"], conversation, next(iter(parent), None), sum(map(len, texts)), *texts
            number = db.execute("INSERT INTO responses VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", row).lastrowid
            outputs = [(item["id"], number) for item in response["output"]]
            db.executemany("INSERT OR IGNORE INTO outputs VALUES (?, ?)", outputs)
            while db.execute(
                "SELECT 1 FROM quotas WHERE tenant = ? AND used > ?", [tenant, self._limit]
            ).fetchone():
                _drop(db, _numbers(db, "response IS NOT NULL ORDER BY number LIMIT 1", tenant))

    def delete(self, tenant: str, response_id: str) -> None:
        self.get(tenant, response_id)
        self._delete(tenant, "id = ?", response_id)

    def forget(self, tenant: str, conversation: str) -> bool:
        return self._delete(tenant, "conversation = ?", conversation)

    def _delete(self, tenant: str, condition: str, value: str) -> bool:
        with self._database.transaction() as db:
            db.execute("BEGIN IMMEDIATE")
            _drop(db, numbers := _numbers(db, condition, tenant, value))
        return bool(numbers)

    def _response(self, tenant: str, response_id: str) -> Stored | None:
        with self._database.transaction() as db:
            rows = db.execute(_LINE, [tenant, response_id]).fetchall()
        items, meter = (item for _, text in rows for item in json.loads(text)), Meter()
        return Stored(json.loads(rows[-1][0]), extend(None, items, meter), Charge(meter, 0)) if rows else None

    def _item(self, tenant: str, item_id: str) -> Json | None:
        query = "SELECT response FROM outputs CROSS JOIN responses USING (number) "
        query += "WHERE outputs.id = ? AND tenant = ? AND response IS NOT NULL"
        with self._database.transaction() as db:
            rows = db.execute(query, [item_id, tenant]).fetchall()
        return next(
            (one for (text,) in rows for one in json.loads(text)["output"] if one["id"] == item_id), None
        )


def _numbers(db: sqlite3.Connection, condition: str, *values: str) -> list[int]:
    return [
        row[0] for row in db.execute(f"SELECT number FROM responses WHERE tenant = ? AND {condition}", values)
    ]


def _drop(db: sqlite3.Connection, numbers: list[int]) -> None:
    """With each go the deleted ancestors that stayed only for its sake."""
    unneeded = (
        "DELETE FROM responses WHERE number = ?1 AND response IS NULL "
        "AND NOT EXISTS (SELECT 1 FROM responses WHERE parent = ?1) RETURNING parent"
    )
    for number in numbers:
        db.execute("UPDATE responses SET response = NULL WHERE number = ?", [number])
        while rows := db.execute(unneeded, [number]).fetchall():
            number = rows[0][0]
