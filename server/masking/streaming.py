"""A call's arguments as JSON text, while the model is still writing them in its own notation.

The pieces begin the text that `json.dumps` will make of the finished call. Whatever is not yet certain is
held, and so is the last brace, so a call that is cut off is never valid JSON. Each reader is a generator,
which yields when it needs more text. One that meets what it can't follow stops, and the rest comes whole.
"""

import json
import re
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from warmline.server.masking.arguments import inner_schema, is_text, read_value
from warmline.server.masking.formats import CallFormat, Tags
from warmline.server.masking.spelling import spaced_regex, unfinished
from warmline.server.reply import CallPiece
from warmline.server.turn import Json

T = TypeVar("T")
Reading = Generator[None, None, T]

_MAX_HELD = 4096  # characters of a name, a key, a number or a tag
_SPACE, _SCALAR = re.compile(r"\s*"), re.compile(r"[-+.\w]+(?=[^-+.\w])")
# Whole characters of a JSON string, so never half of a surrogate pair.
_HEX = "[0-9a-fA-F]"
_CHARACTERS = re.compile(
    rf'(?:[^"\\]++|\\[^u]|\\u[dD][89abAB]{_HEX}{{2}}\\u{_HEX}{{4}}|\\u(?![dD][89abAB]){_HEX}{{4}})*+'
)
_MAYBE_VALUE = re.compile(r"[-+.\w]{0,64}")


@dataclass
class Streamed:
    """A call that has begun."""

    id: str
    name: str
    text: list[str]


class ArgumentStream:
    """A reader of JSON arguments, and the base of those for other notations."""

    def __init__(self) -> None:
        self.calls: list[Streamed] = []
        self._text, self._at = "", 0
        self._reading: Reading[None] | None = None
        self._sent: list[int] = []  # of each call's text

    @classmethod
    def of_one(cls, call_id: str, name: str) -> "ArgumentStream":
        """For a call whose arguments arrive apart, from a parser of vLLM's or another server."""
        stream = cls()
        stream._begin(call_id, name)
        stream._reading = stream._object("")
        return stream

    def feed(self, text: str) -> None:
        if self._reading:
            self._text, self._at = self._text[self._at :] + text, 0
            try:
                next(self._reading)
            except (StopIteration, ValueError, RecursionError):
                self._reading = None

    def pieces(self) -> list[CallPiece]:
        """What has come since it was last asked."""
        pieces = []
        for number, call in enumerate(self.calls):
            if self._sent[number] < len(call.text):
                new, self._sent[number] = call.text[self._sent[number] :], len(call.text)
                pieces.append(CallPiece(call.id, call.name, "".join(new)))
        return pieces

    def _begin(self, call_id: str, name: str) -> None:
        self.calls.append(Streamed(call_id, name, [""]))
        self._sent.append(0)

    def _say(self, text: str) -> None:
        if text:
            self.calls[-1].text.append(text)

    def _take(self, pattern: re.Pattern[str]) -> Reading[re.Match[str]]:
        while not (match := pattern.match(self._text, self._at)):
            yield from self._wait()
        self._at = match.end()
        return match

    def _wait(self) -> Reading[None]:
        if len(self._text) - self._at > _MAX_HELD:
            raise ValueError("it is not what the format has here")
        yield

    def _next(self, *words: str) -> Reading[str]:
        """Past white space, the word that comes. It is empty, and nothing is taken, if none does."""
        while True:
            yield from self._take(_SPACE)
            ahead = self._text[self._at : self._at + max(map(len, words))]
            if word := next(filter(ahead.startswith, words), ""):
                self._at += len(word)
                return word
            if not any(word.startswith(ahead) for word in words):
                return ""
            yield

    def _object(self, quote: str) -> Reading[None]:
        """All but its last brace."""
        if not (yield from self._next("{")):
            raise ValueError("arguments are an object")
        yield from self._inside("{", "}", quote)

    def _value(self, quote: str) -> Reading[None]:
        opener = yield from self._next("{", "[", quote or '"')
        if opener in ("{", "["):
            yield from self._inside(opener, closer := "}" if opener == "{" else "]", quote)
            self._say(closer)
        elif opener:
            yield from self._bare(quote) if quote else self._string()
        else:
            self._say(json.dumps(json.loads((yield from self._take(_SCALAR))[0])))

    def _inside(self, opener: str, closer: str, quote: str) -> Reading[None]:
        self._say(opener)
        is_first = True
        while not (yield from self._next(closer)):
            if not is_first and not (yield from self._next(",")):
                raise ValueError("a comma is missing")
            self._say("" if is_first else ", ")
            if opener == "{" and quote:
                self._key((yield from self._take(re.compile("([^:]*):")))[1].strip())
            elif opener == "{":
                yield from self._value(quote)
                yield from self._next(":")
                self._say(": ")
            yield from self._value(quote)
            is_first = False

    def _key(self, name: str) -> None:
        self._say(f"{json.dumps(name, ensure_ascii=False)}: ")

    def _string(self) -> Reading[None]:
        self._say('"')
        while True:
            run = (yield from self._take(_CHARACTERS))[0]
            self._say(_escaped(json.loads(f'"{run}"')))
            if self._text.startswith('"', self._at):
                self._at += 1
                return self._say('"')
            yield from self._wait()

    def _bare(self, end: str) -> Reading[None]:
        """A string with no escapes, through its end."""
        self._say('"')
        while (stop := self._text.find(end, self._at)) < 0:
            stop = max(unfinished(self._text, end), self._at)
            self._say(_escaped(self._text[self._at : stop]))
            self._at = stop
            yield
        self._say(_escaped(self._text[self._at : stop]) + '"')
        self._at = stop + len(end)


class CallStream(ArgumentStream):
    """A reader of a reply's calls in one format, from where they open."""

    def __init__(
        self, form: CallFormat, schemas: Mapping[str, Json], head: str, new_id: Callable[[str], str]
    ) -> None:
        """`head` is a regex for what precedes a call's arguments, with the group `name`."""
        super().__init__()
        self._form, self._schemas = form, schemas
        self._reading = self._calls(head, new_id)

    def _calls(self, head: str, new_id: Callable[[str], str]) -> Reading[None]:
        form, lead = self._form, f"~{self._form.opener}{self._form.first}"
        # Only what follows shows that a name is whole.
        starts = re.escape(form.tags.key_start[0] + form.closer.lstrip("~")[:1] if form.tags else "{")
        while True:
            name = (yield from self._take(re.compile(f"{spaced_regex(lead)}{head}(?=[{starts}])")))["name"]
            self._begin(new_id(name), name)
            yield from (
                self._members(form.tags, self._schemas[name]) if form.tags else self._object(form.quote)
            )
            yield from self._take(re.compile(spaced_regex(form.closer)))
            self._say("}")
            lead = form.between or ""

    def _members(self, tags: Tags, schema: Json) -> Reading[None]:
        self._say("{")
        typed = spaced_regex(tags.json_start) or "(?!)"
        starts = f"(?:(?P<json>{typed})|{spaced_regex(tags.value_start)})"
        closer = f"(?P<end>(?={spaced_regex(self._form.closer)}))"
        head = re.compile(rf"(?s)\s*+(?:{closer}|{re.escape(tags.key_start)}(?!/)(?P<key>.*?){starts})")
        is_first = True
        while (member := (yield from self._take(head)))["end"] is None:
            self._say("" if is_first else ", ")
            self._key(member["key"])
            own, is_first = inner_schema(schema, schema, member["key"]), False
            if tags.json_start:
                yield from (
                    self._tagged(tags, {"not": {"type": "string"}}, schema)
                    if member["json"]
                    else self._bare(tags.value_end)
                )
            elif is_text(own, schema):
                yield from self._bare(tags.value_end)
            elif tags.item:
                raise ValueError("nested tags have a type only once they are whole")
            else:
                yield from self._tagged(tags, own, schema)
            if tags.item:
                yield from self._take(re.compile("[^>]*>"))

    def _tagged(self, tags: Tags, own: Json, root: Json) -> Reading[None]:
        """A value whose type its tags don't tell."""
        while self._at == len(self._text):
            yield
        if self._text[self._at] in "{[":
            if is_text(own, root) is not False:
                raise ValueError("it may be JSON, or text that looks like it")
            yield from self._value("")
            yield from self._take(re.compile(re.escape(tags.value_end)))
            return
        while tags.value_end not in (ahead := self._text[self._at :]):
            if not _MAYBE_VALUE.fullmatch(ahead[: unfinished(ahead, tags.value_end)]):
                return (yield from self._bare(tags.value_end))
            yield
        value, self._at = read_value(tags, own, root, self._text, self._at)
        self._say(json.dumps(value, ensure_ascii=False))


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
