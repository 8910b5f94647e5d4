"""A private SQLite file with a format version."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

_OPENING = threading.Lock()  # SQLite doesn't wait for its lock when two turn a new file to WAL mode


class StoreError(Exception):
    """A database can't be read or written. The text names the cause, and no path."""


class Database:
    """A SQLite file, which is not made until it is used. Each thread has a connection of its own."""

    def __init__(self, path: Path, title: str, schema: str, version: int, wal: bool = True) -> None:
        """`title` names it in errors. WAL mode needs shared memory, so it is only for one host."""
        self.path, self._title, self._schema, self._version = path, title, schema, version
        self._mode = "WAL" if wal else "DELETE"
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
        """Raises StoreError if a file is there that this version can't use."""
        if self.path.exists():
            with self.transaction():
                pass
            self.close()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """All of it is on the disk when the block ends, and none if that raises."""
        try:
            if (thread := threading.get_ident()) not in self._connections:
                with _OPENING if self._mode == "WAL" else nullcontext():
                    self._connections[thread] = self._connect()
            with self._connections[thread] as db:
                yield db
        except sqlite3.Error as error:
            raise StoreError(f"{self._title} failed: {error}") from error
        except OSError as error:
            raise StoreError(f"{self._title} can't be opened: {error.strerror}") from error

    def _connect(self) -> sqlite3.Connection:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch(0o600)  # SQLite gives its other files the same mode
        db = sqlite3.connect(self.path, check_same_thread=False)
        try:
            found = db.execute("PRAGMA user_version").fetchone()[0]
            if found not in (0, self._version):
                raise StoreError(
                    f"{self._title} has format {found}, and this version reads format {self._version}"
                )
            db.executescript(
                f"PRAGMA journal_mode = {self._mode}; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON"
            )
            if found == 0:
                db.executescript(
                    f"BEGIN IMMEDIATE; {self._schema} PRAGMA user_version = {self._version}; COMMIT;"
                )
        except Exception:
            db.close()
            raise
        return db
