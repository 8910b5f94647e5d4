"""A private SQLite file in WAL mode, with a format version."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class StoreError(Exception):
    """A database can't be read or written. The text names the cause, and no path."""


class Database:
    """A SQLite file, which is not made until it is used. For one thread at a time."""

    def __init__(self, path: Path, title: str, schema: str, version: int) -> None:
        """`title` names it in errors."""
        self.path, self._title, self._schema, self._version = path, title, schema, version
        self._connection: sqlite3.Connection | None = None

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """All of it is on the disk when the block ends, and none if that raises."""
        try:
            self._connection = self._connection or self._connect()
            with self._connection:
                yield self._connection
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
            db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON")
            if found == 0:
                db.executescript(
                    f"BEGIN IMMEDIATE; {self._schema} PRAGMA user_version = {self._version}; COMMIT;"
                )
        except Exception:
            db.close()
            raise
        return db
