"""Stored responses, for `previous_response_id`, item references and threads.

Nothing is held in memory, so a restart loses none, and no replica serves what another has deleted.
"""

import json
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

from cachetools import LRUCache

from warmline.server.changes import Change, ChangeKind
from warmline.server.config import Config
from warmline.server.database import Database, StoreError, quotas_of
from warmline.server.threads import TenantThreads
from warmline.server.turn import Ambiguous, Json, RequestError, Turn
from warmline.server.users import EndUser

FORMAT = 1

# A row holds the items that it adds to its parent's. A deleted response keeps those while it has a child.
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS responses (
    number INTEGER PRIMARY KEY, tenant TEXT NOT NULL, id TEXT NOT NULL, conversation TEXT NOT NULL,
    parent INTEGER REFERENCES responses, size INTEGER NOT NULL, response TEXT, items TEXT NOT NULL,
    UNIQUE (tenant, id));
CREATE INDEX IF NOT EXISTS by_parent ON responses (parent);
CREATE INDEX IF NOT EXISTS by_conversation ON responses (tenant, conversation);
CREATE TABLE IF NOT EXISTS outputs (
    id TEXT NOT NULL, number INTEGER NOT NULL REFERENCES responses ON DELETE CASCADE,
    PRIMARY KEY (number, id)) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS by_item ON outputs (id);
{quotas_of("responses")}
CREATE TRIGGER IF NOT EXISTS resize AFTER UPDATE OF size ON responses BEGIN
    UPDATE quotas SET used = used - old.size + new.size WHERE tenant = old.tenant; END;
-- When each was last made or continued. It is apart, so that renewing one doesn't write it again.
-- The first release lacks this table, so its rows get their entries here, with no end user.
CREATE TABLE IF NOT EXISTS uses (
    number INTEGER PRIMARY KEY REFERENCES responses ON DELETE CASCADE, whose TEXT NOT NULL,
    at REAL NOT NULL, end_user TEXT);
CREATE INDEX IF NOT EXISTS by_use ON uses (whose, at);
CREATE INDEX IF NOT EXISTS by_time ON uses (at);
CREATE TRIGGER IF NOT EXISTS first_use AFTER INSERT ON responses BEGIN
    INSERT INTO uses VALUES (new.number, new.tenant, strftime('%s'), NULL); END;
INSERT OR IGNORE INTO uses SELECT number, tenant, strftime('%s'), NULL FROM responses WHERE response NOT NULL;
"""
_LIVE = "responses CROSS JOIN uses USING (number) WHERE response NOT NULL AND tenant = ? AND at >= ?"
_LINE = f"""
WITH RECURSIVE line(number, parent, response, items) AS (
    SELECT number, parent, response, items FROM {_LIVE} AND id = ?
    UNION ALL
    SELECT one.number, one.parent, NULL, one.items FROM line JOIN responses one ON one.number = line.parent)
SELECT response, items FROM line ORDER BY number
"""
_FAILURES = 10_000  # whose causes are remembered

T = TypeVar("T")


@dataclass(frozen=True)
class Stored:
    """A response, with the items that led to it."""

    response: Json
    items: list[Json]  # the whole conversation
    size: int  # of those, in bytes


class ResponseStore:
    """All tenants' responses, in SQLite. Its methods block, but for `run` and `keep`."""

    def __init__(self, folder: Path, config: Config, clock: Callable[[], float] = time.time) -> None:
        self.path, self._clock = folder / "responses.sqlite", clock
        self._quota_mb, self._life_s = config.planner.responses_mb, config.store.expiry_days * 86400
        self._database = Database(
            self.path, "the file of responses", _SCHEMA, FORMAT, not config.store.shared
        )
        self._threads, self.close = TenantThreads(), self._database.close
        self._failed: LRUCache[tuple[str, str], str] = LRUCache(_FAILURES)
        self._lock = threading.Lock()

    def check(self) -> None:
        """Raises StoreError if a file is there that this version can't use."""
        self._database.check()
        if self.path.exists():
            with suppress(StoreError), self._database.transaction(writes=True) as db:
                self._expire(db)

    async def run(self, tenant: str, method: Callable[..., T], *args: Any) -> T:
        """How the event loop calls the other methods."""
        return await self._threads.run(tenant, method, *args)

    async def keep(self, turn: Turn, response: Json, given: list[Json], previous: Stored | None) -> bool:
        """False if it failed. That never costs the reply, whose `changes` then say why."""
        try:
            await self.run(turn.tenant, self.add, turn.tenant, turn.end_user, response, given, previous)
        except StoreError as error:
            with self._lock:
                self._failed[turn.tenant, response["id"]] = str(error)
            if report := response.get("warmline"):
                report["changes"] = [*report["changes"], asdict(Change(ChangeKind.STORE_FAILED, str(error)))]
            return False
        return True

    def add(
        self, tenant: str, user: EndUser, response: Json, given: list[Json], previous: Stored | None
    ) -> None:
        """It is on the disk when this returns. Past its quota, a tenant loses those it used least lately."""
        conversation, limit = response.get("warmline", {}).get("conversation", ""), self._quota_mb << 20
        texts = [json.dumps(response), json.dumps([*given, *response["output"]])]
        if sum(map(len, texts)) + (previous.size if previous else 0) > limit:
            raise StoreError(f"its conversation is larger than planner.responses_mb, {self._quota_mb} MB")
        with self._database.transaction(writes=True) as db:
            self._expire(db)
            key = tenant, previous.response["id"] if previous else None
            found = db.execute("SELECT number FROM responses WHERE tenant = ? AND id = ?", key).fetchone()
            parent = found[0] if found else None
            if previous and not found:  # it has been deleted since
                texts[1] = json.dumps([*previous.items, *given, *response["output"]])
            row = tenant, response["id"], conversation, parent, sum(map(len, texts)), *texts
            number = db.execute("INSERT INTO responses VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", row).lastrowid
            db.execute("UPDATE uses SET end_user = ? WHERE number = ?", [json.dumps(user.ids), number])
            db.execute("UPDATE uses SET at = ? WHERE number IN (?, ?)", [self._clock(), number, parent])
            outputs = [(item["id"], number) for item in response["output"]]
            db.executemany("INSERT OR IGNORE INTO outputs VALUES (?, ?)", outputs)
            excess = (
                "SELECT number FROM quotas JOIN uses ON whose = tenant "
                "WHERE tenant = ? AND used > ? AND number != ? ORDER BY at, number LIMIT 1"
            )
            while oldest := db.execute(excess, [tenant, limit, number]).fetchone():
                _drop(db, oldest)

    def get(self, tenant: str, response_id: str, param: str = "response_id") -> Stored:
        if not (rows := self._rows(_LINE, tenant, response_id)):
            with self._lock:
                cause = self._failed.get((tenant, response_id))
            why = f"It was never stored: {cause}." if cause else "It may have expired."
            raise RequestError(f"Response with id {response_id[:80]!r} not found. {why}", param, 404)
        items = [item for _, text in rows for item in json.loads(text)]
        return Stored(json.loads(rows[-1][0]), items, sum(len(text) for _, text in rows))

    def resolve(self, tenant: str, item: Json) -> Json:
        """The item that a reference stands for; any other item as it is."""
        if not _is_reference(item):
            return item
        name = str(item.get("id"))
        query = f"SELECT response FROM outputs CROSS JOIN {_LIVE} AND outputs.id = ?"
        rows = self._rows(f"{query} AND outputs.number = responses.number", tenant, name)
        for found in (one for (text,) in rows for one in json.loads(text)["output"] if one["id"] == name):
            return dict(found)
        raise RequestError(f"Item with id {name[:80]!r} not found. It may have expired.", "input", 404)

    def delete(self, tenant: str, response_id: str) -> tuple[str, bool]:
        """Returns its conversation, and whether that has a later response."""
        query = f"SELECT number, conversation FROM {_LIVE} AND id = ?"
        if not (rows := self._rows(query, tenant, response_id)):
            raise RequestError(f"Response with id {response_id[:80]!r} not found.", "response_id", 404)
        ((number, conversation),) = rows
        query = f"SELECT 1 FROM {_LIVE} AND conversation = ? AND number > ? LIMIT 1"
        has_later = bool(self._rows(query, tenant, conversation, number))
        self._delete([number])
        return conversation, has_later

    def forget(self, tenant: str, conversation: str, user: EndUser | None) -> bool:
        """Deletes the responses that this end user has under a name. False if there were none."""
        query = (
            f"SELECT number, end_user, conversation FROM {_LIVE} AND conversation BETWEEN ?3 AND ?3 || '~g'"
        )
        numbers: dict[EndUser | None, list[int]] = {}  # by end user, if it is known
        for number, ids, name in self._rows(query, tenant, conversation):
            owner = EndUser(tuple(json.loads(ids))) if ids else None
            if name == conversation or (owner and name == owner.suffixed(conversation)):
                numbers.setdefault(owner, []).append(number)
        owners = EndUser.meant(user, filter(None, numbers))
        if len(owners) > 1:
            raise Ambiguous(conversation)
        self._delete(own := [number for owner in (*owners, None) for number in numbers.get(owner, ())])
        return bool(own)

    def _rows(self, query: str, tenant: str, *values: object) -> list[Any]:
        """For a query on `_LIVE`."""
        if not self.path.exists():
            return []
        with self._database.transaction() as db:
            return db.execute(query, [tenant, self._clock() - self._life_s, *values]).fetchall()

    def _delete(self, numbers: Sequence[int]) -> None:
        if numbers:
            with self._database.transaction(writes=True) as db:
                _drop(db, numbers)
            self._database.empty_log()

    def _expire(self, db: sqlite3.Connection) -> None:
        due = db.execute("SELECT number FROM uses WHERE at < ?", [self._clock() - self._life_s])
        _drop(db, [number for (number,) in due])


NO_RESPONSES = ResponseStore(Path(os.devnull), Config())  # for reading requests with no server


def needs_store(body: Json) -> bool:
    """Whether reading this request may wait for the disk."""
    items = body["input"] if isinstance(body.get("input"), list) else ()
    has_reference = any(isinstance(item, dict) and _is_reference(item) for item in items)
    return bool(body.get("previous_response_id") or body.get("thread") or has_reference)


def _is_reference(item: Json) -> bool:
    return item.get("type") == "item_reference" or item.keys() == {"id"}


def _drop(db: sqlite3.Connection, numbers: Sequence[int]) -> None:
    """With each go the deleted ancestors that stayed only for its sake."""
    unneeded = (
        "DELETE FROM responses WHERE number = ?1 AND response IS NULL "
        "AND NOT EXISTS (SELECT 1 FROM responses WHERE parent = ?1) RETURNING parent"
    )
    for number in numbers:
        db.execute("UPDATE responses SET response = NULL, size = length(items) WHERE number = ?", [number])
        db.execute("DELETE FROM uses WHERE number = ?", [number])
        while rows := db.execute(unneeded, [number]).fetchall():
            number = rows[0][0]
