"""Builds the tables of `mask.on_device` in a process of its own, so that no step and no request waits."""

import json
import multiprocessing
import os
import signal
import time
from collections.abc import Collection, Sequence
from multiprocessing.pool import AsyncResult

from cachetools import LRUCache

from warmline.kernels.guide import Guides
from warmline.kernels.syntax import Grammar
from warmline.kernels.vocabulary import Vocabulary
from warmline.server.turn import digest

MAX_TABLE_BYTES = 32 << 20  # a worker unpacks a new table within a step
BUILD_SECONDS = 300  # after this, a build is taken to have died with its process
_CACHE_BYTES = 128 << 20
_TOO_LARGE = b""

_guides: Guides  # in the builder's process


class TableBuilder:
    """The packed tables that are ready, and one build at a time. For one thread at a time."""

    def __init__(self, tokens: Sequence[bytes], stops: Collection[int]) -> None:
        self._stops = stops
        self._pool = multiprocessing.get_context("spawn").Pool(1, _begin, (tokens,))
        self._ready: LRUCache[bytes, bytes] = LRUCache(_CACHE_BYTES, lambda table: len(table) + (64 << 10))
        self._build: tuple[bytes, AsyncResult[bytes], float] | None = None

    def table(self, grammar: Grammar, prefill: str = "", wait: bool = False) -> bytes | None:
        """None while it is being built, and for a grammar that is too large: take the usual path."""
        key = digest(json.dumps([grammar, prefill]))
        self._collect()
        if key not in self._ready and self._build is None:
            result = self._pool.apply_async(_build, (grammar, self._stops, prefill))
            self._build = key, result, time.monotonic() + BUILD_SECONDS
        if wait and self._build:
            self._build[1].wait(BUILD_SECONDS)
            self._collect()
        return self._ready.get(key) or None

    def _collect(self) -> None:
        if self._build:
            key, result, deadline = self._build
            if result.ready() and result.successful():  # else the next request tries again
                self._ready[key] = result.get()
            if result.ready() or time.monotonic() > deadline:
                self._build = None


def _begin(tokens: Sequence[bytes]) -> None:
    global _guides
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the server ends us
    os.nice(10)
    _guides = Guides(Vocabulary(tokens))


def _build(grammar: Grammar, stops: Collection[int], prefill: str) -> bytes:
    try:
        table = _guides.table(grammar, stops, prefill)
    except ValueError:  # it has too many states
        return _TOO_LARGE
    return table.pack() if table.edges.nbytes + table.rows.nbytes <= MAX_TABLE_BYTES else _TOO_LARGE
