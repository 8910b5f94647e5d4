"""Compiles the `pattern` of a client's schema, in a process that can be killed.

outlines-core has no budget of its own, and a short regex can need gigabytes.
"""

import json
import math
import os
import re
import resource
import select
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256

import psutil
from cachetools import LRUCache

from warmline.kernels.lexeme import DEAD, Lexeme, from_regex, scan

SECONDS = 2.0
MEMORY_BYTES = 1 << 30
_CACHE_BYTES = 32 << 20
_NICE = 10  # so that requests which need no new pattern come first
_IDLE: "deque[subprocess.Popen[str]]" = deque()
_KEPT = 2  # idle processes

_ASCII_CLASSES = {"d": "[0-9]", "D": "[^0-9]", "w": "[0-9A-Za-z_]", "W": "[^0-9A-Za-z_]", "/": "/"}
_ONE = r"\.|\\[dDwWsS]|\[(?:\\.|[^\]\\])+\]"
_REPEATED = re.compile(rf"\^({_ONE})(?:([*+])|\{{([0-9]{{1,9}})(,?)([0-9]{{0,9}})\}})\$")
_ESCAPES = dict(zip(b'"\\\b\f\n\r\t', b'"\\bfnrt', strict=True))


class OutOfTime(ValueError):
    """A pattern was not even tried, which says nothing of the pattern."""


class PatternCompiler:
    """A compiler of schemas' patterns, for any number of threads. Each takes a process that is idle."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._answers: LRUCache[bytes, dict[str, str]] = LRUCache(_CACHE_BYTES, _size)

    def compile(
        self,
        pattern: str,
        least: int,
        most: int | None,
        also: str = "",
        end: str = "",
        deadline: float = math.inf,
    ) -> str:
        """A dumped lexeme for the inside of a JSON string that matches `pattern`, and `also` that one.

        With an `end`, it is for bare text through that end. Raises ValueError with the reason, or `OutOfTime`
        if the pattern is new and the deadline has passed.
        """
        question = json.dumps([pattern, least, most, also, end])
        with self._lock:
            answer = self._answers.get(key := sha256(question.encode()).digest())
        if answer is None:
            answer = _ask(question, deadline)
            with self._lock, suppress(ValueError):  # if it is larger than the cache
                self._answers[key] = answer
        if "error" in answer:
            raise ValueError(answer["error"])
        return answer["lexeme"]


def _ask(question: str, deadline: float) -> dict[str, str]:
    if time.monotonic() > deadline:
        raise OutOfTime("the request's time for compiling patterns is spent")
    for _ in range(_KEPT + 1):  # one may have been killed while it was idle
        process = _idle_process()
        line: str | None = ""
        with suppress(OSError, psutil.Error):
            line = _answer(process, question)
        if line and len(_IDLE) < _KEPT:
            _IDLE.append(process)
        else:
            process.kill()
            with suppress(OSError):
                process.communicate()
        if line:
            return dict(json.loads(line))
        if line is None:
            break
    return {"error": f"it takes more than {SECONDS:g} s or {MEMORY_BYTES >> 20} MB to compile"}


def _idle_process() -> "subprocess.Popen[str]":
    with suppress(IndexError):
        return _IDLE.pop()
    command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
    assert process.stdout
    process.stdout.readline()  # its imports don't count against the first pattern
    return process


def _size(answer: dict[str, str]) -> int:
    return 500 + sum(map(len, answer.values()))


def _answer(process: "subprocess.Popen[str]", question: str) -> str | None:
    """None once it has computed for too long. A busy machine is not held against the pattern."""
    assert process.stdin and process.stdout
    clock = psutil.Process(process.pid).cpu_times
    began, latest = sum(clock()[:2]), time.monotonic() + 10 * SECONDS
    print(question, file=process.stdin, flush=True)
    while sum(clock()[:2]) - began < SECONDS and time.monotonic() < latest:
        if select.select([process.stdout], [], [], 0.05)[0]:
            return process.stdout.readline()
    return None


def counted(pattern: str, least: int, most: int | None) -> tuple[str, int, int | None] | None:
    """`^x{2,9}$` as `^x*$` and its counts, which then take no states."""
    if not (match := _REPEATED.fullmatch(pattern)):
        return None
    one, sign, low, comma, high = match.groups()
    limits = [int(limit) for limit in (most, (high or None) if comma else low) if limit is not None]
    return f"^{one}*$", max(least, int(low or sign == "+")), min(limits, default=None)


def _compile(pattern: str, least: int, most: int | None, also: str, end: str) -> Lexeme:
    lexeme = _intersect(_matching(pattern), _matching(also)) if also else _matching(pattern)
    if least or most is not None:
        lexeme = _counting(lexeme, least, most)
    return _ended(lexeme, end) if end else _escaped(lexeme)


def _matching(pattern: str) -> Lexeme:
    # JSON Schema's classes are ASCII and Rust's are Unicode. A pattern may match anywhere in the text.
    pattern = re.sub(r"\\(.)", lambda match: _ASCII_CLASSES.get(match[1], match[0]), pattern)
    # outlines takes no `^`. It holds for a match at the start, and fails for one further on.
    first, later = (_without_carets(pattern, stand_in) for stand_in in ("", r"[^\s\S]"))
    return from_regex(f"(?:{first}|(?s:.)+(?:{later}))(?s:.)*")


def _counting(lexeme: Lexeme, least: int, most: int | None) -> Lexeme:
    """A character is counted at its first byte."""

    def successors(place: tuple[int, int]) -> Iterator[tuple[int, tuple[int, int]]]:
        for byte, target in lexeme.successors(place[0]):
            count = place[1] + (byte >> 6 != 2)
            if most is None or count <= most:
                yield byte, (target, min(count, least) if most is None else count)

    return Lexeme.explore((0, 0), successors, lambda place: lexeme.final[place[0]] and place[1] >= least)


def _ended(lexeme: Lexeme, end: str) -> Lexeme:
    """Its texts, each followed by the first `end`. A place also says how much of that may have come."""
    closer = end.encode()

    def successors(place: tuple[int, frozenset[int]]) -> Iterator[tuple[int, tuple[int, frozenset[int]]]]:
        state, begun = place
        begun |= {0} if state != DEAD and lexeme.final[state] else set()
        for byte in range(256):
            target = DEAD if state == DEAD else int(lexeme.edges[state, byte])
            further = frozenset(at + 1 for at in begun if at < len(closer) and closer[at] == byte)
            if target != DEAD or further:
                yield byte, (target, further)

    whole = Lexeme.explore((0, frozenset[int]()), successors, lambda place: len(closer) in place[1])
    return _intersect(whole, scan(end, ()))


def _without_carets(pattern: str, stand_in: str) -> str:
    def replace(match: re.Match[str]) -> str:
        if match[0] in (r"\A", r"\b", r"\B"):
            raise ValueError(f"{match[0]} is not supported")
        if match[0] != "^":
            return match[0]
        if not re.search(r"(?:^|\|)(?:\((?:\?\w*[:)])?)*$", pattern[: match.start()]):
            raise ValueError("^ is supported only at the start of an alternative")
        return stand_in

    return re.sub(r"\\.|\[(?:\\.|[^\]\\])*\]|\^", replace, pattern)


def _intersect(first: Lexeme, second: Lexeme) -> Lexeme:
    def successors(pair: tuple[int, int]) -> Iterator[tuple[int, tuple[int, int]]]:
        for byte, target in first.successors(pair[0]):
            if (other := int(second.edges[pair[1], byte])) != DEAD:
                yield byte, (target, other)

    return Lexeme.explore((0, 0), successors, lambda pair: first.final[pair[0]] and second.final[pair[1]])


def _escaped(lexeme: Lexeme) -> Lexeme:
    """The same texts as JSON writes them, so that no pattern can end its string early."""

    def successors(place: tuple[int, bool]) -> Iterator[tuple[int, tuple[int, bool]]]:
        state, after_backslash = place
        for byte, target in lexeme.successors(state):
            if byte in _ESCAPES:
                yield (_ESCAPES[byte], (target, False)) if after_backslash else (ord("\\"), (state, True))
            elif byte >= 0x20 and not after_backslash:
                yield byte, (target, False)

    return Lexeme.explore((0, False), successors, lambda place: lexeme.final[place[0]] and not place[1])


def _serve() -> None:
    with open("/proc/self/statm") as status:
        limit = int(status.read().split()[0]) * resource.getpagesize() + MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    os.nice(_NICE)
    print(flush=True)
    for line in sys.stdin:
        try:
            answer = {"lexeme": _compile(*json.loads(line)).dumps()}
        except ValueError as error:
            answer = {"error": str(error).partition("\n")[0][:200]}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve()
