"""A private folder of files that may be lost, within a size. A damaged file reads as a missing one."""

import fcntl
import logging
import os
import shutil
import threading
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from itertools import count
from pathlib import Path

import xxhash

_SUM_BYTES = 16
_PAGE = 4096  # a file takes whole ones

logger = logging.getLogger("vllm.warmline")


def owner_of(tenant: str, conversation: str) -> str:
    """The name of a conversation's subfolder. It gives away neither."""
    return sha256(f"{tenant}:{conversation}".encode()).hexdigest()[:32]


class Files:
    """Files by name, each in its owner's subfolder. The least recently used go first.

    Any thread may read. Only one may write, forget or clear.
    """

    def __init__(self, root: Path, limit_bytes: int, first_slot: int = 0) -> None:
        """Takes the first numbered folder in `root` that no running process has. Raises OSError."""
        self._limit, self._lock, self._has_warned = limit_bytes, threading.Lock(), False
        self._files: OrderedDict[str, tuple[str, int]] = OrderedDict()  # each one's owner and size
        self.used = 0
        root.mkdir(0o700, parents=True, exist_ok=True)
        for slot in count(first_slot):
            self._folder = root / str(slot)
            self._folder.mkdir(0o700, exist_ok=True)
            self._held = os.open(self._folder, os.O_RDONLY)
            try:
                fcntl.flock(self._held, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                os.close(self._held)
        self._folder.chmod(0o700)
        found = [(path.lstat(), path) for path in self._folder.glob("*/*")]
        for status, path in sorted(found, key=lambda pair: pair[0].st_mtime_ns):
            self._drop(path.name)
            self._add(path.parent.name, path.name, status.st_size)
        self._make_room(0)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def names(self) -> list[str]:
        """Oldest first."""
        with self._lock:
            return list(self._files)

    def touch(self, names: Iterable[str]) -> None:
        with self._lock:
            for name in filter(self._files.__contains__, names):
                self._files.move_to_end(name)

    def write(self, owner: str, name: str, data: bytes | memoryview) -> bool:
        """False if the disk refused it."""
        self._drop(name)
        if not self._make_room(_pages(size := _SUM_BYTES + len(data))):
            return False
        path = self._folder / owner / name
        try:
            path.parent.mkdir(0o700, exist_ok=True)
            with open(path, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(_checksum(name, data))
                file.write(data)
        except OSError as error:
            if not self._has_warned:
                logger.warning("The disk tier can't write to %s: %s", self._folder, error.strerror)
            self._has_warned = True
            _remove(path)
            return False
        self._add(owner, name, size)
        return True

    def read(self, name: str) -> memoryview | None:
        with suppress(KeyError, OSError):
            whole = memoryview((self._folder / self._files[name][0] / name).read_bytes())
            if whole[:_SUM_BYTES] == _checksum(name, whole[_SUM_BYTES:]):
                return whole[_SUM_BYTES:]
        self._drop(name)
        return None

    def forget(self, owner: str) -> None:
        with suppress(OSError):  # it has no files, or a reader has just dropped the last one
            self.drop(os.listdir(self._folder / owner))
        shutil.rmtree(self._folder / owner, ignore_errors=True)

    def drop(self, names: Iterable[str]) -> None:
        for name in names:
            self._drop(name)

    def close(self) -> None:
        os.close(self._held)

    def _add(self, owner: str, name: str, size: int) -> None:
        with self._lock:
            self._files[name] = owner, _pages(size)
            self.used += _pages(size)

    def _drop(self, name: str) -> None:
        with self._lock:
            owner, size = self._files.pop(name, ("", 0))
            self.used -= size
        if owner:
            _remove(self._folder / owner / name)

    def _make_room(self, size: int) -> bool:
        while self._files and size <= self._limit < self.used + size:
            with self._lock:
                oldest = next(iter(self._files), "")
            self._drop(oldest)
        return size <= self._limit


def _checksum(name: str, data: bytes | memoryview) -> bytes:
    """It covers the name, so one file can't stand for another."""
    state = xxhash.xxh3_128(name.encode())
    state.update(data)
    return state.digest()


def _pages(size: int) -> int:
    return -(-size // _PAGE) * _PAGE


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink(missing_ok=True)
        path.parent.rmdir()  # if that was its last file
