"""Reads, greps and globs the texts that one conversation can reach."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import re2

from warmline.server.context.sizes import Sizes
from warmline.server.context.store import IMAGE, REFERENCE, Listed
from warmline.server.turn import RequestError

_AROUND = 150  # bytes shown on each side of a match in a long line


@dataclass(frozen=True)
class StoredTextReader:
    """A reader of the texts that a conversation can reach. Its errors are worded for the model."""

    listed: Sequence[Listed]
    body: Callable[[Listed], str]
    sizes: Sizes
    limit: int  # tokens in a result

    def glob(self, pattern: str) -> Iterator[str]:
        return (f"{one.source} ({one.size} bytes): {one.reference}" for one in self._matching(pattern))

    def _matching(self, name: str) -> list[Listed]:
        """By reference or whole path; else as a pattern; else as part of a path."""
        found = REFERENCE.search(name if "stored:" in name else f"stored:{name}")
        reference, path = found[0] if found else name, name.removeprefix("@").removeprefix("./")
        patterns = {path, path.replace("**/", ""), f"*/{path}"}
        tests: list[Callable[[Listed], bool]] = [
            lambda one: one.source in (name, path) or one.reference == reference,
            lambda one: any(fnmatchcase(one.source, pattern) for pattern in patterns),
            lambda one: path.lower() in one.source.lower(),
        ]
        return next(filter(None, (list(filter(test, self.listed)) for test in tests)), [])

    def _bodies(self, name: str) -> Iterator[tuple[Listed, str]]:
        if not (found := self._matching(name)):
            raise RequestError(
                f"nothing is stored as {name!r}, or it has expired. store_glob lists what there is."
            )
        return ((one, self.body(one)) for one in found)

    def image(self, name: str) -> tuple[str, str] | None:
        """A heading and a URL, if that is an image."""
        one, body = next(self._bodies(name))
        is_image = body.startswith(IMAGE) and re.search(r" image \d+$", one.source)
        return (f"[{one.source}]", body) if is_image else None

    def read(self, name: str, first: int, count: int | None, column: int) -> str:
        """A heading of one line, then the stored text exactly."""
        one, body = next(self._bodies(name))
        lines = body.split("\n")
        total = len(lines) - body.endswith("\n")
        if first > total:
            raise RequestError(f"{one.source} has only {total} lines.")
        last = min(first + count - 1, total) if count else total
        wanted = ("\n".join(lines[first - 1 : last]) + ("\n" if last < len(lines) else ""))[column - 1 :]
        text = self.sizes.within(wanted, self.limit)
        if text == wanted:
            return f"[{one.source}, lines {first}-{last} of {total}]\n{text}"
        if "\n" in text:
            text = text[: text.rindex("\n") + 1]
            onward = f"line={first + text.count(chr(10))}"
        else:
            onward = f"line={first}, column={column + len(text)}"
        return f"[{one.source}, from line {first} of {total}; read on with {onward}]\n{text}"

    def grep(self, expression: str, name: str) -> Iterator[str]:
        """RE2 takes linear time whatever the model writes. What it can't compile is searched for as text."""
        options = re2.Options()
        options.case_sensitive, options.log_errors = False, False
        try:
            pattern = re2.compile(b"(?m)" + expression.encode(), options)
        except re2.error:
            pattern = re2.compile(re2.escape(expression.encode()), options)
        # Small models put anything in `name`, and a search of everything serves them better than an error.
        for one, body in self._bodies(name if self._matching(name) else "*"):
            data, position, number = b"" if body.startswith(IMAGE) else body.encode(), 0, 1
            while position < len(data) and (match := pattern.search(data, position)):
                at = match.start()
                number += data.count(b"\n", position, at)
                begin, end = data.rfind(b"\n", 0, at) + 1, data.find(b"\n", at) % (len(data) + 1)
                start, stop = max(begin, at - _AROUND), min(end, at + 2 * _AROUND)
                column = f":{len(data[begin:start].decode(errors='ignore')) + 1}" if start > begin else ""
                title = one.reference if one.source == "transcript" else one.source
                yield f"{title}:{number}{column}: {data[start:stop].decode(errors='ignore')}"
                position, number = (end + 1, number + 1) if stop == end else (stop, number)
