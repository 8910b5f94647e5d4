"""The tools that the server runs itself: the model reads, greps and globs what left its window."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import re2
from pydantic import BaseModel, Field, ValidationError

from warmline.server.config import describe
from warmline.server.context.sizes import Sizes
from warmline.server.context.store import REFERENCE, Listed, Store
from warmline.server.turn import Call, Json, Message, Tool

_AROUND = 150  # bytes shown on each side of a match in a long line
_CHARACTERS_A_TOKEN = 8  # more than most text has, so that little is tokenised in vain


class _Read(BaseModel):
    name: str
    line: int = Field(default=1, ge=0)
    lines: int | None = Field(default=None, ge=1)
    column: int = Field(default=1, ge=0)


class _Search(BaseModel):
    pattern: str
    name: str = "*"


def _tool(name: str, description: str, /, **properties: Json) -> Tool:
    schema = {"type": "object", "properties": properties, "required": [next(iter(properties))]}
    return Tool(name, description, schema | {"additionalProperties": False})


_TEXT: Json = {"type": "string", "maxLength": 500}
_NUMBER: Json = {"type": "integer"}
TOOLS = (
    _tool(
        "store_read",
        "Read text that was moved out of this conversation. name is its stored:... reference or its path.",
        name=_TEXT,
        line=_NUMBER,
        lines=_NUMBER,
        column=_NUMBER,
    ),
    _tool(
        "store_grep",
        "Search all text that was moved out of this conversation for a word or a regular expression.",
        pattern=_TEXT,
        name=_TEXT,
    ),
    _tool("store_glob", "List the moved texts whose paths match a pattern such as *.py.", pattern=_TEXT),
)
NAMES = frozenset(tool.name for tool in TOOLS)


class _Failure(Exception):
    """Its text goes to the model."""


@dataclass(frozen=True)
class Shelf:
    """What one conversation can reach: the texts that its window refers to."""

    store: Store
    tenant: str
    listed: Sequence[Listed]
    sizes: Sizes
    limit: int  # tokens in a result

    def run(self, call: Call) -> Message:
        try:
            if call.name == "store_read":
                text = self._read(_Read.model_validate(call.arguments))
            elif call.name == "store_grep":
                text = self._listing(self._grep(_Search.model_validate(call.arguments)))
            else:
                found = self._matching(_Search.model_validate(call.arguments).pattern)
                text = self._listing(f"{one.source} ({one.size} bytes): {one.reference}" for one in found)
        except ValidationError as error:
            text = f"Error: {describe(error)}"
        except _Failure as failure:
            text = f"Error: {failure}"
        return Message("tool", (text,), call_id=call.id, where="reply", change="server_step")

    def _matching(self, name: str) -> list[Listed]:
        """By reference or whole path; else as a pattern; else as part of a path."""
        reference = REFERENCE.search(name if "stored:" in name else f"stored:{name}")
        patterns = {name, name.replace("**/", ""), f"*/{name}"}
        tests: list[Callable[[Listed], bool]] = [
            lambda one: one.source == name or (reference is not None and one.reference == reference[0]),
            lambda one: any(fnmatchcase(one.source, pattern) for pattern in patterns),
            lambda one: name.lower() in one.source.lower(),
        ]
        return next(filter(None, (list(filter(test, self.listed)) for test in tests)), [])

    def _bodies(self, name: str) -> Iterator[tuple[Listed, str]]:
        if not (found := self._matching(name)):
            raise _Failure(
                f"nothing is stored as {name!r}, or it has expired. store_glob lists what there is."
            )
        for one in found:
            yield one, self.store.get(self.tenant, one.reference) or ""

    def _read(self, asked: _Read) -> str:
        """A heading of one line, then the stored text exactly."""
        one, body = next(self._bodies(asked.name))
        lines, first, column = body.split("\n"), max(asked.line, 1), max(asked.column, 1)
        total = len(lines) - body.endswith("\n")
        if first > total:
            raise _Failure(f"{one.source} has only {total} lines.")
        last = min(first + asked.lines - 1, total) if asked.lines else total
        wanted = ("\n".join(lines[first - 1 : last]) + "\n" * (last < len(lines)))[column - 1 :]
        text = self._within_limit(wanted)
        if text == wanted:
            return f"[{one.source}, lines {first}-{last} of {total}]\n{text}"
        if "\n" in text:
            text = text[: text.rindex("\n") + 1]
            onward = f"line={first + text.count(chr(10))}"
        else:
            onward = f"line={first}, column={column + len(text)}"
        return f"[{one.source}, from line {first} of {total}; read on with {onward}]\n{text}"

    def _grep(self, asked: _Search) -> Iterator[str]:
        """RE2 takes linear time whatever the model writes. What it can't compile is searched for as text."""
        options = re2.Options()
        options.case_sensitive, options.log_errors = False, False
        try:
            pattern = re2.compile(b"(?m)" + asked.pattern.encode(), options)
        except re2.error:
            pattern = re2.compile(re2.escape(asked.pattern.encode()), options)
        # Small models put anything in `name`, and a search of everything serves them better than an error.
        for one, body in self._bodies(asked.name if self._matching(asked.name) else "*"):
            data, position, number = body.encode(), 0, 1
            while position < len(data) and (match := pattern.search(data, position)):
                at = match.start()
                number += data.count(b"\n", position, at)
                begin, end = data.rfind(b"\n", 0, at) + 1, data.find(b"\n", at) % (len(data) + 1)
                start, stop = max(begin, at - _AROUND), min(end, at + 2 * _AROUND)
                column = f":{len(data[begin:start].decode(errors='ignore')) + 1}" if start > begin else ""
                name = one.reference if one.source == "transcript" else one.source
                yield f"{name}:{number}{column}: {data[start:stop].decode(errors='ignore')}"
                position, number = (end + 1, number + 1) if stop == end else (stop, number)

    def _listing(self, lines: Iterable[str]) -> str:
        text = ""
        for line in lines:
            text += f"{line}\n"
            if len(text) > _CHARACTERS_A_TOKEN * self.limit:
                break
        shown = self._within_limit(text)
        if shown != text:
            return f"{shown}\n[There is more. Narrow the pattern.]"
        return text or "Nothing matches."

    def _within_limit(self, text: str) -> str:
        text = text[: _CHARACTERS_A_TOKEN * self.limit]
        while (tokens := self.sizes.text(text)) > self.limit:
            text = text[: len(text) * self.limit // (tokens + 8)]
        return text
