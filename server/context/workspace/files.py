"""Workspaces on the disk. Each is a SQLite file, so not even a search's ranking depends on another's text."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from warmline.server.config import WorkspaceSettings
from warmline.server.context.workspace import meanings, terms
from warmline.server.database import Database, StoreError
from warmline.server.names import as_text, checked_name, checked_path, checked_text, key_of
from warmline.server.turn import RequestError

FORMAT = 1
MAX_FILES, MAX_SKILLS, MAX_WORKSPACES = 10_000, 200, 100

_SCHEMA = """
CREATE TABLE IF NOT EXISTS files (
    id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE, path TEXT NOT NULL, size INTEGER NOT NULL,
    modified REAL NOT NULL, skill TEXT, body BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS listing ON files (key, path, size, modified);
CREATE INDEX IF NOT EXISTS skills ON files (key, path, skill) WHERE skill IS NOT NULL;
-- A passage's rowid is its file's id << 24, plus where it starts in the text.
CREATE VIRTUAL TABLE IF NOT EXISTS passages USING fts5(
    path, terms, stop UNINDEXED, tokenize = 'porter unicode61 remove_diacritics 2');
"""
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


class Workspace:
    """A tenant's named set of files, which its first file makes. For one thread at a time."""

    def __init__(self, name: str, path: Path, home: "Workspaces") -> None:
        self.name, self._path, self._all, self.settings = name, path, home, home.settings

    @property
    def exists(self) -> bool:
        return self._path.exists()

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

    def put(self, path: str, body: bytes) -> File:
        """Raises `RequestError`, and changes nothing, if the path, text or workspace is past a limit."""
        key = key_of(checked_path(path))
        text = checked_text(path, body, meanings.size_limit(key))
        file, skill = File(path, len(body), time.time()), meanings.skill_line(path, text)
        if not self.exists and len(list(self._path.parent.glob("*.sqlite"))) >= MAX_WORKSPACES:
            raise RequestError(
                f"there are {MAX_WORKSPACES} workspaces already, which is the limit", status=413
            )
        with self._all.transaction(self._path) as db:
            _check_place(db, path, key)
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

    def write(self, path: str, text: str, append: bool) -> File:
        """For the model, which keeps a file's spelling and, in appending, its line ends."""
        with self._all.locked(self._path):
            known = self._rows("SELECT path, body FROM files WHERE key = ?", key_of(checked_path(path)))
            path, before = known[0] if known else (path, b"")
            if not (append and as_text(before)):
                return self.put(path, text.encode())
            added = ("" if as_text(before).endswith("\n") else "\n") + as_text(text.encode())
            ending = "\r\n" if b"\r\n" in before else "\n"
            return self.put(path, before + added.replace("\n", ending).encode())

    def delete(self, path: str) -> bool:
        with self._all.locked(self._path):
            if self.get(path) is None:
                return False
            with self._all.transaction(self._path) as db:
                _delete(db, key_of(path))
        return True

    def destroy(self) -> None:
        with self._all.locked(self._path):
            for suffix in ("-wal", "-shm", "-journal", ""):
                self._path.with_name(self._path.name + suffix).unlink(missing_ok=True)

    def _check_totals(self, db: sqlite3.Connection) -> None:
        files, size = db.execute("SELECT count(*), total(size) FROM files INDEXED BY listing").fetchone()
        (skills,) = db.execute("SELECT count(*) FROM files WHERE skill IS NOT NULL").fetchone()
        limits = {
            f"{MAX_FILES} files": files > MAX_FILES,
            f"{MAX_SKILLS} skills": skills > MAX_SKILLS,
            f"{self.settings.quota_mb:g} MB": size > self.settings.quota_mb * (1 << 20),
        }
        if passed := [limit for limit, is_passed in limits.items() if is_passed]:
            raise RequestError(f"the workspace {self.name!r} is full: its limit is {passed[0]}", status=413)

    def _rows(self, query: str, *values: object) -> list[Any]:
        if not self.exists:
            return []
        with self._all.locked(self._path):
            if not self.exists:  # another process has just deleted it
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

    def get(self, tenant: str, name: str) -> Workspace:
        name = checked_name(name)
        return Workspace(name, self._home(tenant) / f"{name}.sqlite", self)

    def names(self, tenant: str) -> list[str]:
        return sorted(path.stem for path in self._home(tenant).glob("*.sqlite"))

    @contextmanager
    def locked(self, path: Path) -> Iterator[None]:
        """A thread may take the lock again while it holds it."""
        home = path.parent
        lock = self._locks.get(home) or self._locks.setdefault(home, FileLock(home / ".lock", mode=0o600))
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
