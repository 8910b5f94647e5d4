"""Stored responses, for `previous_response_id`, item references, conversations and threads.

The file alone says what exists, so a restart loses none, and no replica serves what another has deleted.
"""

import json
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from cachetools import LRUCache

from warmline.server.api.recent import Recent, Stored
from warmline.server.api.responses_rows import LIVE, SCHEMA, Addition, Rows, drop
from warmline.server.changes import Change, ChangeKind
from warmline.server.config import Config
from warmline.server.database import Database, StoreError
from warmline.server.threads import TenantThreads
from warmline.server.turn import Ambiguous, Json, RequestError, Turn
from warmline.server.users import EndUser

FORMAT = 1

_LINE = """
WITH RECURSIVE line(number, parent, response, items) AS (
    SELECT number, parent, response, items FROM responses WHERE tenant = ? AND id = ?
    UNION ALL
    SELECT one.number, one.parent, NULL, one.items FROM line JOIN responses one ON one.number = line.parent)
SELECT response, items FROM line ORDER BY number
"""
_FAILURES = 10_000  # whose causes are remembered

T = TypeVar("T")


class NotStored(RequestError):
    """A response that isn't there. `why` is a sentence."""

    def __init__(self, response_id: str, param: str, why: str) -> None:
        super().__init__(f"Response with id {response_id[:80]!r} not found. {why}", param, 404)
        self.why = why


class ResponseStore:
    """All tenants' responses, in SQLite. Its methods block, but for `run` and `keep`."""

    def __init__(self, folder: Path, config: Config, clock: Callable[[], float] = time.time) -> None:
        self.path, self._clock = folder / "responses.sqlite", clock
        self._quota_mb, self._life_s = config.planner.responses_mb, config.store.expiry_days * 86400
        self._database = Database(self.path, "the file of responses", SCHEMA, FORMAT, not config.store.shared)
        self._threads, self.close = TenantThreads(), self._database.close
        self.recent, self._writing = Recent(self._quota_mb << 20), threading.Lock()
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

    async def keep(
        self, turn: Turn, new: Addition, add: Callable[[str, EndUser, Addition], None] | None = None
    ) -> bool:
        """False if it failed. That never costs the reply, whose `changes` then say why."""
        try:
            await self.run(turn.tenant, add or self.add, turn.tenant, turn.end_user, new)
        except StoreError as error:
            with self._lock:
                self._failed[turn.tenant, new.response["id"]] = str(error)
            if report := new.response.get("warmline"):
                report["changes"] = [*report["changes"], asdict(Change(ChangeKind.STORE_FAILED, str(error)))]
            return False
        return True

    def add(self, tenant: str, user: EndUser, new: Addition) -> None:
        """It is on the disk when this returns."""
        with self.writing(tenant) as rows:
            rows.insert(user, new)

    @contextmanager
    def writing(self, tenant: str) -> Iterator["Rows"]:
        """One transaction. Past its quota, the tenant then loses the responses that it used least lately."""
        with self._writing, self._database.transaction(writes=True) as db:  # SQLite's own lock polls
            self._expire(db)
            yield (rows := Rows(db, tenant, self._clock(), self._quota_mb))
            rows.trim()
        for new, stored, size in rows.added:
            self.recent.drop(tenant, new.previous.response["id"] if new.previous else "")
            self.recent.put(tenant, new.response["id"], stored, size)

    def get(self, tenant: str, response_id: str, param: str = "response_id") -> Stored:
        is_live = self.live("number", "id = ?", tenant, response_id)
        if not (stored := self.line(tenant, response_id) if is_live else None):
            with self._lock:
                cause = self._failed.get((tenant, response_id))
            raise NotStored(
                response_id, param, f"It was never stored: {cause}." if cause else "It may have expired."
            )
        return stored

    def line(self, tenant: str, row_id: str) -> Stored | None:
        """A row with the items of all its ancestors, even if its response has been deleted."""
        if known := self.recent.get(tenant, row_id):
            return known
        with self._database.transaction() as db:
            rows = db.execute(_LINE, [tenant, row_id]).fetchall()
        if not rows:
            return None
        items = [item for _, text in rows for item in json.loads(text)]
        return Stored(
            json.loads(rows[-1][0] or "{}") | {"id": row_id}, items, sum(len(text) for _, text in rows)
        )

    def live(self, columns: str, condition: str, tenant: str, *values: object) -> list[Any]:
        """Of the responses that are neither deleted nor expired."""
        return self._rows(f"SELECT {columns} FROM {LIVE} AND {condition}", tenant, *values)

    def resolve(self, tenant: str, item: Json) -> Json:
        """The item that a reference stands for; any other item as it is."""
        if not _is_reference(item):
            return item
        name = str(item.get("id"))
        query = f"SELECT response FROM outputs CROSS JOIN {LIVE} AND outputs.id = ?"
        rows = self._rows(f"{query} AND outputs.number = responses.number", tenant, name)
        for found in (one for (text,) in rows for one in json.loads(text)["output"] if one["id"] == name):
            return dict(found)
        raise RequestError(f"Item with id {name[:80]!r} not found. It may have expired.", "input", 404)

    def delete(self, tenant: str, response_id: str) -> tuple[str, bool]:
        """Returns its conversation, and whether that has a later response."""
        if not (rows := self.live("number, conversation", "id = ?", tenant, response_id)):
            raise RequestError(f"Response with id {response_id[:80]!r} not found.", "response_id", 404)
        ((number, conversation),) = rows
        has_later = bool(
            self.live("1", "conversation = ? AND number > ? LIMIT 1", tenant, conversation, number)
        )
        self._delete(tenant, [number])
        return conversation, has_later

    def forget(self, tenant: str, conversation: str, user: EndUser | None) -> bool:
        """Deletes the responses that this end user has under a name. False if there were none."""
        query = (
            f"SELECT number, end_user, conversation FROM {LIVE} AND conversation BETWEEN ?3 AND ?3 || '~g'"
        )
        numbers: dict[EndUser | None, list[int]] = {}  # by end user, if it is known
        for number, ids, name in self._rows(query, tenant, conversation):
            owner = EndUser(tuple(json.loads(ids))) if ids else None
            if name == conversation or (owner and name == owner.suffixed(conversation)):
                numbers.setdefault(owner, []).append(number)
        owners = EndUser.meant(user, filter(None, numbers))
        if len(owners) > 1:
            raise Ambiguous(conversation)
        self._delete(
            tenant, own := [number for owner in (*owners, None) for number in numbers.get(owner, ())]
        )
        return bool(own)

    def _rows(self, query: str, tenant: str, *values: object) -> list[Any]:
        """For a query on `LIVE`."""
        if not self.path.exists():
            return []
        with self._database.transaction() as db:
            return db.execute(query, [tenant, self._clock() - self._life_s, *values]).fetchall()

    def _delete(self, tenant: str, numbers: Sequence[int]) -> None:
        if numbers:
            with self.writing(tenant) as rows:
                gone = drop(rows.db, numbers)
            self.erase(tenant, gone)

    def erase(self, tenant: str, row_ids: Sequence[str]) -> None:
        """So that the text of deleted rows is neither in memory nor in the log."""
        self.recent.drop(tenant, *row_ids)
        self._database.empty_log()

    def _expire(self, db: sqlite3.Connection) -> None:
        due = db.execute("SELECT number FROM uses WHERE at < ?", [self._clock() - self._life_s])
        drop(db, [number for (number,) in due])


NO_RESPONSES = ResponseStore(Path(os.devnull), Config())  # for reading requests with no server


def needs_store(body: Json) -> bool:
    """Whether reading this request may wait for the disk."""
    items = body["input"] if isinstance(body.get("input"), list) else ()
    has_reference = any(isinstance(item, dict) and _is_reference(item) for item in items)
    return has_reference or any(map(body.get, ("previous_response_id", "conversation", "thread")))


def _is_reference(item: Json) -> bool:
    return item.get("type") == "item_reference" or item.keys() == {"id"}
