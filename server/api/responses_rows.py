"""The tables of `responses.sqlite`, and the ways in which their rows change."""

import json
import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass

from warmline.server.api.recent import Stored
from warmline.server.database import StoreError, quotas_of
from warmline.server.turn import Json
from warmline.server.users import EndUser

# A row holds the items that it adds to its parent's. A deleted response keeps those while it has a child.
SCHEMA = f"""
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
LIVE = "responses CROSS JOIN uses USING (number) WHERE response NOT NULL AND tenant = ? AND at >= ?"


@dataclass(frozen=True)
class Addition:
    """A response that is to be kept, and the items that it adds."""

    response: Json
    given: list[Json]  # before its own output
    previous: Stored | None = None
    read: object = None  # as in `Stored`
    is_listed: bool = True  # else only its items are kept, for the conversation's sake

    def stored(self, size: int) -> Stored:
        """`size` is that of the new items."""
        before = self.previous or Stored({}, [], 0)
        return Stored(
            self.response,
            [*before.items, *self.given, *self.response["output"]],
            before.size + size,
            self.read,
        )

    def texts(self) -> tuple[str, str]:
        return json.dumps(self.response), json.dumps([*self.given, *self.response["output"]])


class Rows:
    """One tenant's rows, within a transaction."""

    def __init__(self, db: sqlite3.Connection, tenant: str, now: float, quota_mb: int) -> None:
        self.db, self._tenant, self._now, self._quota_mb = db, tenant, now, quota_mb
        self.added: list[tuple[Addition, Stored, int]] = []  # each with its size in memory

    def insert(self, user: EndUser | None, new: Addition) -> int:
        """Returns its number."""
        (response, items), previous = new.texts(), new.previous
        stored = new.stored(len(items))
        if stored.size + len(response) > self._quota_mb << 20:
            raise StoreError(f"its conversation is larger than planner.responses_mb, {self._quota_mb} MB")
        key = self._tenant, previous.response["id"] if previous else None
        (parent,) = self.db.execute(
            "SELECT max(number) FROM responses WHERE tenant = ? AND id = ?", key
        ).fetchone()
        if previous and not parent:  # it has been deleted since, or was never stored
            items = json.dumps(stored.items)
        conversation, listed = (
            new.response.get("warmline", {}).get("conversation", ""),
            response * new.is_listed,
        )
        row = (
            self._tenant,
            new.response["id"],
            conversation,
            parent,
            len(listed + items),
            listed or None,
            items,
        )
        number = (
            self.db.execute("INSERT INTO responses VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", row).lastrowid or 0
        )
        self.db.execute(
            "UPDATE uses SET end_user = ? WHERE number = ?", [user and json.dumps(user.ids), number]
        )
        self.renew(number, parent)
        outputs = [(item["id"], number) for item in new.response["output"]]
        self.db.executemany("INSERT OR IGNORE INTO outputs VALUES (?, ?)", outputs)
        self.added.append((new, stored, stored.size + len(response)))
        return number

    def renew(self, *numbers: int | None) -> None:
        self.db.executemany("UPDATE uses SET at = ? WHERE number = ?", [(self._now, one) for one in numbers])

    def trim(self) -> None:
        """What was just added stays, and so does the conversation that it was added to."""
        excess = """
            SELECT number FROM quotas JOIN uses ON whose = tenant WHERE tenant = ?1 AND used > ?2
            AND NOT EXISTS (
                SELECT 1 FROM responses new, responses own WHERE new.tenant = ?1 AND new.id = ?3
                AND own.number = uses.number AND new.number IN (own.number, own.parent))
            ORDER BY at, number LIMIT 1"""
        for new, *_ in self.added[-1:]:
            while oldest := self.db.execute(
                excess, [self._tenant, self._quota_mb << 20, new.response["id"]]
            ).fetchone():
                drop(self.db, oldest)


def drop(db: sqlite3.Connection, numbers: Sequence[int]) -> list[str]:
    """Deletes responses. Returns the ids of the rows that it has changed."""
    changed = []
    for number in numbers:
        emptied = "UPDATE responses SET response = NULL, size = length(items) WHERE number = ? RETURNING id"
        changed += [name for (name,) in db.execute(emptied, [number]).fetchall()]
        db.execute("DELETE FROM uses WHERE number = ?", [number])
        changed += prune(db, number)
    return changed


def prune(db: sqlite3.Connection, number: int | None) -> list[str]:
    """A deleted response with no child goes, and so do the ancestors that stayed only for its sake."""
    unneeded = (
        "DELETE FROM responses WHERE number = ?1 AND response IS NULL "
        "AND NOT EXISTS (SELECT 1 FROM responses WHERE parent = ?1) RETURNING parent, id"
    )
    gone = []
    while rows := db.execute(unneeded, [number]).fetchall():
        ((number, name),) = rows
        gone.append(name)
    return gone
