"""Workspaces on the disk. Each is a SQLite file, so not even a search's ranking depends on another's text."""

import shutil
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from warmline.server.config import WorkspaceSettings
from warmline.server.context.workspace import meanings, terms
from warmline.server.database import Database, StoreError
from warmline.server.names import as_text, checked_name, checked_path, checked_text, key_of
from warmline.server.turn import RequestError
from warmline.server.users import EndUser

FORMAT = 1
MAX_FILES, MAX_SKILLS, MAX_WORKSPACES, MAX_USERS = 10_000, 200, 100, 10_000
USER_SHARE = 1 / 16  # of `quota_mb`, for each end user's own files

_SCHEMA = """
CREATE TABLE IF NOT EXISTS files (
    id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE, path TEXT NOT NULL, size INTEGER NOT NULL,
    modified REAL NOT NULL, skill TEXT, body BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS listing ON files (key, path, size, modified);
CREATE INDEX IF NOT EXISTS skills ON files (key, path, skill) WHERE skill IS NOT NULL;
-- A passage's rowid is its file's id << 24, plus where it starts in the text.
CREATE VIRTUAL TABLE IF NOT EXISTS passages USING fts5(
    path, terms, stop UNINDEXED, tokenize = 'porter unicode61 remove_diacritics 2');
-- The texts that the model has written over.
CREATE TABLE IF NOT EXISTS earlier (
    id INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT NOT NULL, path TEXT NOT NULL, size INTEGER NOT NULL,
    replaced REAL NOT NULL, body BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS versions ON earlier (key, size);
"""
_USERS = ".users"  # ends the name of the folder of a workspace's end users
_LOCK_S = 10


@dataclass(frozen=True)
class File:
    """A file of a workspace, without its text."""

    path: str
    size: int  # in bytes
    modified: float


@dataclass(frozen=True)
class Hit:
    """A passage that a search found."""

    path: str
    line: int
    text: str


@dataclass(frozen=True)
class Earlier:
    """A text that the model wrote over."""

    id: int
    path: str
    size: int
    replaced: float


class Workspace:
    """A tenant's or an end user's set of files, which its first file makes. For one thread at a time."""

    def __init__(self, name: str, path: Path, home: "Workspaces", is_users: bool = False) -> None:
        self.name, self._path, self._all, self.settings = name, path, home, home.settings
        self._is_users = is_users
        self._quota_mb = self.settings.quota_mb * (USER_SHARE if is_users else 1)

    @property
    def exists(self) -> bool:
        return self._path.exists() or self._users.exists()

    @property
    def _users(self) -> Path:
        return self._path.with_suffix(_USERS)

    def locked(self) -> AbstractContextManager[None]:
        """Over all of its tenant's workspaces."""
        return self._all.locked(self._path)

    def file(self, path: str) -> File | None:
        rows = self._rows("SELECT path, size, modified FROM files WHERE key = ?", key_of(checked_path(path)))
        return File(*rows[0]) if rows else None

    def files(self) -> list[File]:
        return [File(*row) for row in self._rows("SELECT path, size, modified FROM files ORDER BY key")]

    def skills(self) -> list[tuple[str, str]]:
        """Each one's path and line."""
        return self._rows("SELECT path, skill FROM files WHERE skill IS NOT NULL ORDER BY key")

    def get(self, path: str) -> bytes | None:
        rows = self._rows("SELECT body FROM files WHERE key = ?", key_of(checked_path(path)))
        return rows[0][0] if rows else None

    def text(self, path: str) -> str:
        return as_text(self.get(path) or b"")

    def search(self, question: str, most: int) -> list[Hit]:
        """The best passages by BM25."""
        query = (
            "SELECT files.path, body, start, stop FROM (SELECT rowid >> 24 AS id, rowid & 0xffffff AS start, "
            "stop, rank FROM passages WHERE passages MATCH ? ORDER BY rank LIMIT ?) JOIN files USING (id) "
            "ORDER BY rank"
        )
        hits, words = [], terms.query(question)
        for path, body, start, stop in self._rows(query, words, most) if words else ():
            text = as_text(body)
            passage = text[start:stop].lstrip("\n")
            line = text[:stop].count("\n") - passage.count("\n") + 1
            hits.append(Hit(path, line, passage.rstrip()))
        return hits

    def earlier(self) -> list[Earlier]:
        return [
            Earlier(*row) for row in self._rows("SELECT id, path, size, replaced FROM earlier ORDER BY id")
        ]

    def earlier_text(self, number: int) -> bytes | None:
        rows = self._rows("SELECT body FROM earlier WHERE id = ?", number)
        return rows[0][0] if rows else None

    def put(self, path: str, body: bytes, keeps_earlier: bool = False) -> File:
        """Raises `RequestError`, and changes nothing, if the path, text or workspace is past a limit."""
        key = key_of(checked_path(path))
        text = checked_text(path, body, meanings.size_limit(key))
        file, skill = File(path, len(body), time.time()), meanings.skill_line(path, text)
        if not self.exists:
            self._check_room()
        with self._all.transaction(self._path) as db:
            _check_place(db, path, key)
            if keeps_earlier:
                self._keep_earlier(db, key, file.modified, body)
            _delete(db, key)
            values = [key, path, file.size, file.modified, skill, body]
            number = db.execute("INSERT INTO files VALUES (NULL, ?, ?, ?, ?, ?, ?)", values).lastrowid or 0
            self._check_totals(db)
            name = terms.indexed(path)
            db.executemany(
                "INSERT INTO passages (rowid, path, terms, stop) VALUES (?, ?, ?, ?)",
                (
                    (number << 24 | start, "" if start else name, terms.indexed(text[start:stop]), stop)
                    for start, stop in terms.passages(text)
                ),
            )
        return file

    def delete(self, path: str) -> bool:
        with self._all.locked(self._path):
            if self.get(path) is None:
                return False
            with self._all.transaction(self._path) as db:
                _delete(db, key_of(path))
                db.execute("DELETE FROM earlier WHERE key = ?", [key_of(path)])
        return True

    def destroy(self) -> None:
        with self._all.locked(self._path):
            for suffix in ("-wal", "-shm", "-journal", ""):
                self._path.with_name(self._path.name + suffix).unlink(missing_ok=True)
            if self._users.exists():
                shutil.rmtree(self._users)

    def _check_room(self) -> None:
        folder = self._path.parent
        names = _names_in(folder) - {self._path.stem}
        if len(names) >= (most := MAX_USERS if self._is_users else MAX_WORKSPACES):
            what = "end users with files in this workspace" if self._is_users else "workspaces"
            raise RequestError(f"there are {most} {what} already, which is the limit", status=413)
        if self._is_users and not folder.exists():
            Workspace(self.name, folder.with_suffix(".sqlite"), self._all)._check_room()

    def _keep_earlier(self, db: sqlite3.Connection, key: str, now: float, body: bytes) -> None:
        """They have a quota of their own. Past it, each file's first text is the last to go."""
        copy = (
            "INSERT INTO earlier SELECT NULL, key, path, size, ?, body FROM files WHERE key = ? AND body != ?"
        )
        db.execute(copy, [now, key, body])
        is_over = "SELECT total(size) > ? OR count(*) > ? FROM earlier"
        while db.execute(is_over, [self._quota_mb * (1 << 20), MAX_FILES]).fetchone()[0]:
            db.execute(
                "DELETE FROM earlier WHERE id = (SELECT id FROM earlier "
                "ORDER BY id IN (SELECT min(id) FROM earlier GROUP BY key), id LIMIT 1)"
            )

    def _check_totals(self, db: sqlite3.Connection) -> None:
        files, size = db.execute("SELECT count(*), total(size) FROM files INDEXED BY listing").fetchone()
        (skills,) = db.execute("SELECT count(*) FROM files WHERE skill IS NOT NULL").fetchone()
        limits = {
            f"{MAX_FILES} files": files > MAX_FILES,
            f"{MAX_SKILLS} skills": skills > MAX_SKILLS,
            f"{self._quota_mb:g} MB": size > self._quota_mb * (1 << 20),
        }
        if passed := [limit for limit, is_passed in limits.items() if is_passed]:
            raise RequestError(f"the workspace {self.name!r} is full: its limit is {passed[0]}", status=413)

    def _rows(self, query: str, *values: object) -> list[Any]:
        if not self._path.exists():
            return []
        with self._all.locked(self._path):
            if not self._path.exists():  # another process has just deleted it
                return []
            with self._all.transaction(self._path) as db:
                return db.execute(query, values).fetchall()


class Workspaces:
    """The workspaces of all tenants, in a folder that other processes and hosts may use too.

    A file is open only under its tenant's lock, so nobody can be writing to one that is being deleted.
    """

    def __init__(self, folder: Path, settings: WorkspaceSettings) -> None:
        self._folder, self.settings = folder, settings
        self._locks: dict[Path, FileLock] = {}  # by tenant's folder
        self._threads: dict[Path, threading.RLock] = {}

    def get(self, tenant: str, name: str, user: EndUser | None = None) -> Workspace:
        """The tenant's own files, or only those of one of its end users."""
        name = checked_name(name)
        place = f"{name}{_USERS}/{user.key}" if user and user.ids else name
        return Workspace(name, self._home(tenant) / f"{place}.sqlite", self, place != name)

    def names(self, tenant: str) -> list[str]:
        return sorted(_names_in(self._home(tenant)))

    @contextmanager
    def locked(self, path: Path) -> Iterator[None]:
        """A thread may take the lock again while it holds it."""
        home = self._folder / path.relative_to(self._folder).parts[0]
        lock = self._locks.get(home) or self._locks.setdefault(home, FileLock(home / ".lock", mode=0o600))
        with self._threads.setdefault(home, threading.RLock()):  # so only other processes are timed
            try:
                lock.acquire(_LOCK_S, poll_interval=0.002)
            except Timeout:
                raise StoreError(f"another process has held the workspaces for {_LOCK_S} s") from None
            except OSError as error:
                raise StoreError(f"the workspace can't be opened: {error.strerror}") from None
            try:
                yield
            finally:
                lock.release()

    @contextmanager
    def transaction(self, path: Path) -> Iterator[sqlite3.Connection]:
        database = Database(path, "the workspace", _SCHEMA, FORMAT, wal=False)
        with self.locked(path), closing(database), database.transaction() as db:
            yield db

    def _home(self, tenant: str) -> Path:
        """A tenant's id is its cache salt too, so the folder's name gives away only half."""
        return self._folder / (tenant[:32] or "default")


def _names_in(folder: Path) -> set[str]:
    return {one.stem for one in folder.glob("*") if one.suffix in (".sqlite", _USERS)}


def _check_place(db: sqlite3.Connection, path: str, key: str) -> None:
    """A workspace must fit in a folder of any system."""
    folders = [key[:at] for at, character in enumerate(key) if character == "/"]
    query = (
        "SELECT path FROM files WHERE (key = ?1 AND path != ?2) OR (key > ?1 || '/' AND key < ?1 || '0') "
        f"OR key IN ({','.join('?' * len(folders))}) LIMIT 1"
    )
    if other := db.execute(query, [key, path, *folders]).fetchone():
        is_same = key_of(other[0]) == key
        same = "differ only in letter case or accents' form"
        cause = same if is_same else "need a file and a folder of one name"
        raise RequestError(f"{path} and {other[0]}, which is there already, {cause}", "path", 409)


def _delete(db: sqlite3.Connection, key: str) -> None:
    for (number,) in db.execute("SELECT id FROM files WHERE key = ?", [key]).fetchall():
        db.execute("DELETE FROM files WHERE id = ?", [number])
        db.execute("DELETE FROM passages WHERE rowid >= ? AND rowid < ?", [number << 24, number + 1 << 24])
