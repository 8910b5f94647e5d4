"""A private SQLite file with a format version."""

import re
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

_OPENING = threading.Lock()  # SQLite doesn't wait for its lock when two turn a new file to WAL mode
_SETTINGS = ("synchronous = FULL", "foreign_keys = ON", "secure_delete = ON")


class StoreError(Exception):
    """A database can't be read or written. The text names the cause, and no path."""


def quotas_of(table: str) -> str:
    """The part of a schema that adds up the `size` of a table's rows for each `tenant`."""
    return f"""
CREATE TABLE IF NOT EXISTS quotas (tenant TEXT PRIMARY KEY, used INTEGER NOT NULL);
CREATE TRIGGER IF NOT EXISTS charge AFTER INSERT ON {table} BEGIN
    INSERT INTO quotas VALUES (new.tenant, new.size) ON CONFLICT DO UPDATE SET used = used + new.size; END;
CREATE TRIGGER IF NOT EXISTS refund AFTER DELETE ON {table} BEGIN
    UPDATE quotas SET used = used - old.size WHERE tenant = old.tenant; END;
"""


class Database:
    """A SQLite file, which is not made until it is used. Each thread has a connection of its own."""

    def __init__(self, path: Path, title: str, schema: str, version: int, wal: bool = True) -> None:
        """`title` names it in errors. WAL mode needs shared memory, so it is only for one host.

        A file that lacks a part of the `schema` gets it, so a format can grow by what older readers ignore.
        """
        self.path, self._title, self._schema, self._version = path, title, schema, version
        self._mode = "WAL" if wal else "DELETE"
        self._names = set(re.findall(r"IF NOT EXISTS (\w+)", schema))
        self._connections: dict[int, sqlite3.Connection] = {}

    def close(self) -> None:
        """Afterwards the file is whole without its log. No thread may be using it."""
        while self._connections:
            db = self._connections.popitem()[1]
            if self._mode == "WAL":
                with suppress(sqlite3.Error):  # the log then stays, and nothing is lost
                    db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            db.close()

    def check(self) -> None:
        """Raises StoreError if a file is there that this version can't use. A full disk may pass."""
        try:
            if self.path.exists():
                with self.transaction():
                    pass
        except StoreError as error:
            if not re.match("SQLITE_(FULL|IOERR)", getattr(error.__cause__, "sqlite_errorname", "")):
                raise
        self.close()

    def empty_log(self) -> None:
        """So that deleted text is not left in it."""
        with suppress(StoreError), self.transaction() as db:
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    @contextmanager
    def transaction(self, writes: bool = False) -> Iterator[sqlite3.Connection]:
        """All of it is on the disk when the block ends, and none if that raises.

        One that `writes` takes the lock at once, so what it reads first stays true.
        """
        try:
            if (thread := threading.get_ident()) not in self._connections:
                with _OPENING if self._mode == "WAL" else nullcontext():
                    self._connections[thread] = self._connect()
            if (db := self._connections[thread]).in_transaction:  # it is part of that one
                yield db
                return
            with db:
                if writes:
                    db.execute("BEGIN IMMEDIATE")
                yield db
        except sqlite3.Error as error:
            raise StoreError(f"{self._title} failed: {error}") from error
        except OSError as error:
            raise StoreError(f"{self._title} can't be opened: {error.strerror}") from error

    def _connect(self) -> sqlite3.Connection:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.touch(0o600)  # SQLite gives its other files the same mode
        db = sqlite3.connect(self.path, check_same_thread=False)
        try:
            found = db.execute("PRAGMA user_version").fetchone()[0]
            if found not in (0, self._version):
                raise StoreError(
                    f"{self._title} has format {found}, and this version reads format {self._version}"
                )
            for setting in (f"journal_mode = {self._mode}", *_SETTINGS):
                db.execute(f"PRAGMA {setting}")
            if self._names - {name for (name,) in db.execute("SELECT name FROM sqlite_master")}:
                db.executescript(
                    f"BEGIN IMMEDIATE; {self._schema} PRAGMA user_version = {self._version}; COMMIT;"
                )
        except Exception:
            db.close()
            raise
        return db
