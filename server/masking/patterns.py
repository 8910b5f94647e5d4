"""Compiles the `pattern` of a client's schema, in a process that can be killed.

outlines-core has no budget of its own, and a short regex can need gigabytes.
"""

import json
import re
import resource
import select
import subprocess
import sys
import threading
from collections.abc import Iterator
from functools import lru_cache

from warmline.kernels.lexeme import DEAD, Lexeme, from_regex

SECONDS = 2.0
MEMORY_BYTES = 1 << 30

_ASCII_CLASSES = {"d": "[0-9]", "D": "[^0-9]", "w": "[0-9A-Za-z_]", "W": "[^0-9A-Za-z_]", "/": "/"}
_ESCAPES = dict(zip(b'"\\\b\f\n\r\t', b'"\\bfnrt', strict=True))


class PatternCompiler:
    """A compiler of schemas' patterns, in a process that can be killed."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        self._cached = lru_cache(maxsize=4096)(self._ask)

    def compile(self, pattern: str, least: int, most: int | None) -> str:
        """A dumped lexeme for the inside of a matching JSON string. Raises ValueError with the reason."""
        answer = self._cached(pattern, least, most)
        if "error" in answer:
            raise ValueError(answer["error"])
        return answer["lexeme"]

    def _ask(self, pattern: str, least: int, most: int | None) -> dict[str, str]:
        with self._lock:
            process = self._process = self._process or self._start()
            assert process.stdin and process.stdout
            print(json.dumps([pattern, least, most]), file=process.stdin, flush=True)
            ready, _, _ = select.select([process.stdout], [], [], SECONDS)
            if ready and (line := process.stdout.readline()):
                return dict(json.loads(line))
            process.kill()
            process.communicate()
            self._process = None
            return {"error": f"it takes more than {SECONDS:g} s or {MEMORY_BYTES >> 20} MB to compile"}

    @staticmethod
    def _start() -> "subprocess.Popen[str]":
        command = [sys.executable, "-P", "-m", __name__]
        pipe = subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
        assert process.stdout
        process.stdout.readline()  # its imports don't count against the first pattern
        return process


def _compile(pattern: str, least: int, most: int | None) -> Lexeme:
    # JSON Schema's classes are ASCII and Rust's are Unicode. A pattern may match anywhere in the text.
    pattern = re.sub(r"\\(.)", lambda match: _ASCII_CLASSES.get(match[1], match[0]), pattern)
    # outlines takes no `^`. It holds for a match at the start, and fails for one further on.
    first, later = (_without_carets(pattern, stand_in) for stand_in in ("", r"[^\s\S]"))
    lexeme = from_regex(f"(?:{first}|(?s:.)+(?:{later}))(?s:.)*")
    if least or most is not None:
        lexeme = _intersect(lexeme, from_regex(f"(?s:.){{{least},{'' if most is None else most}}}"))
    return _escaped(lexeme)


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
    print(flush=True)
    for line in sys.stdin:
        try:
            answer = {"lexeme": _compile(*json.loads(line)).dumps()}
        except ValueError as error:
            answer = {"error": str(error).partition("\n")[0][:200]}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve()
