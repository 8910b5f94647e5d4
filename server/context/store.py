"""Texts that left a window, in SQLite. A text lives as long as any text that refers to it."""

import hashlib
import json
import re
import sqlite3
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from warmline.kernels.lazy import cached_property
from warmline.server.config import StoreSettings
from warmline.server.database import Database, StoreError, quotas_of

FORMAT = 1
IMAGE = "data:image/"  # begins a text that is an image. No other URL is stored, so none is ever fetched
REFERENCE = re.compile(r"stored:[0-9a-f]{16}")

_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS texts (
    id INTEGER PRIMARY KEY, tenant TEXT NOT NULL, reference TEXT NOT NULL, source TEXT NOT NULL,
    size INTEGER NOT NULL, expires REAL NOT NULL, UNIQUE (tenant, reference));
CREATE INDEX IF NOT EXISTS by_expiry ON texts (expires);
-- Apart from `texts`, so that renewing a text doesn't write it again.
CREATE TABLE IF NOT EXISTS bodies (
    id INTEGER PRIMARY KEY REFERENCES texts ON DELETE CASCADE, body BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS mentions (
    id INTEGER NOT NULL REFERENCES texts ON DELETE CASCADE, reference TEXT NOT NULL,
    PRIMARY KEY (id, reference)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS labels (
    label BLOB PRIMARY KEY, id INTEGER NOT NULL REFERENCES texts ON DELETE CASCADE) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS by_text ON labels (id);
{quotas_of("texts")}
"""
_REACHED = """
WITH RECURSIVE reached(id) AS (
    SELECT id FROM texts WHERE tenant = :tenant AND reference IN (SELECT value FROM json_each(:roots))
    UNION
    SELECT texts.id FROM reached JOIN mentions USING (id)
    CROSS JOIN texts ON texts.tenant = :tenant AND texts.reference = mentions.reference)
"""
_LABELS_AT_ONCE = 256


@dataclass(frozen=True)
class Text:
    """A text to store."""

    body: str
    source: str = ""  # the path or URL that it came from
    label: bytes = b""  # a second key, which may later be given to another text

    @cached_property
    def reference(self) -> str:
        return _reference(self.source, self.body.encode())


@dataclass(frozen=True)
class Listed:
    """A stored text without its body."""

    reference: str
    source: str
    size: int  # in bytes


class Store:
    """All tenants' offloaded texts and saved windows, on disk. It is safe for several threads."""

    def __init__(self, path: Path, settings: StoreSettings, clock: Callable[[], float] = time.time) -> None:
        self.path, self._settings, self._clock = path, settings, clock
        self._database = Database(path, "the store", _SCHEMA, FORMAT, wal=not settings.shared)
        self._transaction, self.close = self._database.transaction, self._database.close

    def check(self) -> None:
        """Raises StoreError if a file is there that this version can't use."""
        self._database.check()

    def may_hold(self, tenant: str) -> bool:
        """False only if the tenant is known to have no text."""
        if not self._database.path.exists():
            return False
        with suppress(StoreError), self._transaction() as db:
            return bool(_used(db, tenant))
        return True

    def put(self, tenant: str, texts: Sequence[Text]) -> None:
        """All are on the disk when it returns, and none if it raises."""
        with self._transaction() as db:
            db.execute("DELETE FROM texts WHERE expires < ?", [self._clock()])
            for text in texts:
                self._insert(db, tenant, text)
            self._renew(db, tenant, [text.reference for text in texts])
            if _used(db, tenant) > self._settings.quota_mb * (1 << 20):
                raise StoreError(f"the store's quota of {self._settings.quota_mb:g} MB is used up")

    def renew(self, tenant: str, references: Iterable[str]) -> None:
        with self._transaction() as db:
            self._renew(db, tenant, references)

    def get(self, tenant: str, reference: str) -> str | None:
        """Raises StoreError if the text is not what was stored."""
        query = "SELECT CAST(source AS BLOB), CAST(body AS BLOB) FROM texts JOIN bodies USING (id) "
        query += "WHERE tenant = ? AND reference = ? AND expires >= ?"
        with self._transaction() as db:
            row = db.execute(query, [tenant, reference, self._clock()]).fetchone()
        if row and _reference(row[0].decode(errors="replace"), row[1]) != reference:
            raise StoreError(f"{reference} is damaged on the disk: its bytes don't match its hash")
        return row[1].decode() if row else None

    def last_labelled(self, tenant: str, labels: Sequence[bytes]) -> tuple[int, str]:
        """The place of the last label that a text has, from 1, and its reference; else 0 and none."""
        for end in range(len(labels) if self._database.path.exists() else 0, 0, -_LABELS_AT_ONCE):
            batch = labels[max(end - _LABELS_AT_ONCE, 0) : end]
            query = (
                "SELECT label, reference FROM labels CROSS JOIN texts USING (id) "
                f"WHERE label IN ({','.join('?' * len(batch))}) AND tenant = ? AND expires >= ?"
            )
            with self._transaction() as db:
                found: dict[bytes, str] = dict(db.execute(query, [*batch, tenant, self._clock()]))
            if found:
                back = next(back for back, label in enumerate(reversed(batch)) if label in found)
                return end - back, found[batch[-1 - back]]
        return 0, ""

    def reached(self, tenant: str, references: Iterable[str]) -> list[Listed]:
        """These texts and all that they lead to, newest first."""
        query = (
            f"{_REACHED} SELECT reference, source, size FROM reached JOIN texts USING (id) ORDER BY id DESC"
        )
        with self._transaction() as db:
            rows = db.execute(query, {"tenant": tenant, "roots": json.dumps(list(references))})
            return [Listed(*row) for row in rows]

    def _insert(self, db: sqlite3.Connection, tenant: str, text: Text) -> None:
        body, key = text.body.encode(), [tenant, text.reference]
        if row := db.execute("SELECT id FROM texts WHERE tenant = ? AND reference = ?", key).fetchone():
            number = row[0]  # the same text again mends one that was damaged
            db.execute("UPDATE texts SET source = ?1 WHERE id = ?2 AND source != ?1", [text.source, number])
            db.execute("UPDATE bodies SET body = ?1 WHERE id = ?2 AND body != ?1", [body, number])
        else:
            values = [*key, text.source, len(body)]
            number = db.execute("INSERT INTO texts VALUES (NULL, ?, ?, ?, ?, 0)", values).lastrowid
            db.execute("INSERT INTO bodies VALUES (?, ?)", [number, body])
            mentioned = {(number, reference) for reference in REFERENCE.findall(text.body)}
            db.executemany("INSERT INTO mentions VALUES (?, ?)", mentioned)
        if text.label:
            db.execute("INSERT OR REPLACE INTO labels VALUES (?, ?)", [text.label, number])

    def _renew(self, db: sqlite3.Connection, tenant: str, references: Iterable[str]) -> None:
        """Expiries are rounded up, so that most turns find nothing to write, and wait for no lock."""
        life = self._settings.expiry_days * 86400
        expires = (self._clock() // (life / 64) + 65) * (life / 64)
        due = db.execute(
            f"{_REACHED} SELECT :expires, id FROM reached CROSS JOIN texts USING (id) "
            "WHERE expires < :expires",
            {"tenant": tenant, "roots": json.dumps(list(references)), "expires": expires},
        ).fetchall()
        if due:
            db.executemany("UPDATE texts SET expires = ? WHERE id = ?", due)


def _reference(source: str, body: bytes) -> str:
    return f"stored:{hashlib.blake2b(json.dumps(source).encode() + body, digest_size=8).hexdigest()}"


def _used(db: sqlite3.Connection, tenant: str) -> float:
    return float(db.execute("SELECT total(used) FROM quotas WHERE tenant = ?", [tenant]).fetchone()[0])
