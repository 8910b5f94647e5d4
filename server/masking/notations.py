"""The ways in which call formats write values. A schema says what a value is, and a notation spells it."""

import json
from dataclasses import dataclass
from typing import Any, ClassVar

from warmline.kernels.lazy import cached_property
from warmline.kernels.syntax import Alt, Bag, Characters, Grammar, Key, Regex, Repeat, Rule, Scan, Seq, piece
from warmline.server.masking.formats import TAG_KEY, Tags
from warmline.server.masking.spelling import GAP, spaced

INTEGER = "-?(?:0|[1-9][0-9]{0,30})"
NUMBER = INTEGER + r"(?:\.[0-9]{1,30})?(?:[eE][-+]?[0-9]{1,2})?"


@dataclass(frozen=True)
class Notation:
    """JSON. The others say where they differ."""

    comma: ClassVar[Grammar] = spaced(",~")
    is_raw = False  # a string is bare text up to `end`

    @property
    def end(self) -> str:
        return ""

    @property
    def inner(self) -> "Notation":
        """That of members and items."""
        return self

    def string(self, inside: Grammar) -> Grammar:
        return self.bare(Scan(self.end)) if self.is_raw else Seq('"', inside, '"')

    def bare(self, through_end: Grammar) -> Grammar:
        """A raw string, from a grammar of its text with its end."""
        return through_end

    def strings(self, values: list[str]) -> Grammar:
        """Any one of them, as texts that a trie can hold."""
        return (
            self.bare(Alt(*(one + self.end for one in values)))
            if self.is_raw
            else Alt(*map(self.exactly, values))
        )

    def whole(self, value: Grammar) -> Grammar:
        """Anything but a string, with what has to stand around it."""
        return value

    def exactly(self, value: Any) -> Grammar:
        compact = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        return Alt(*dict.fromkeys([json.dumps(value, ensure_ascii=False), json.dumps(value), compact]))

    def key(self, name: str) -> Grammar:
        return Alt(*dict.fromkeys(json.dumps(name, ensure_ascii=only)[1:-1] for only in (False, True)))

    def other_key(self, declared: list[str]) -> Grammar | None:
        """None if it couldn't be told from a declared one."""
        return Key(declared) if declared else Characters()

    def member(self, key: Grammar, value: Grammar) -> Grammar:
        return Seq('"', key, '":', GAP, value)

    def object(self, members: list[tuple[Grammar, bool]], other: Grammar | None) -> Grammar:
        return Seq("{", GAP, Bag(members, other, self.comma), GAP, "}")

    def item(self, value: Grammar) -> Grammar:
        return value

    def array(self, items: Grammar) -> Grammar:
        return Seq("[", GAP, items, GAP, "]")

    @cached_property
    def anything(self) -> Grammar:
        inner = Rule("any") if self.inner == self else self.inner.anything
        members = self.object([], self.member(self.other_key([]) or "", inner))
        items = self.array(Repeat(self.item(inner), self.comma))
        others = Alt(members, items, Regex(NUMBER), "true", "false", "null")
        return piece(Rule("any"), {"any": Alt(self.string(Characters()), self.whole(others))})

    def _compound(self, value: dict[str, Any] | list[Any]) -> Grammar:
        if isinstance(value, dict):
            members = [
                (self.member(self.key(key), self.inner.exactly(one)), True) for key, one in value.items()
            ]
            return self.whole(self.object(members, None))
        items = [part for one in value for part in (self.comma, self.item(self.inner.exactly(one)))]
        return self.whole(self.array(Seq(*items[1:])))


JSON = Notation()


@dataclass(frozen=True)
class Quoted(Notation):
    """JSON with bare keys, whose strings stand unescaped between two of `quote`."""

    quote: str
    is_raw = True

    @property
    def end(self) -> str:
        return self.quote

    def bare(self, through_end: Grammar) -> Grammar:
        return Seq(self.quote, through_end)

    def exactly(self, value: Any) -> Grammar:
        if isinstance(value, dict | list):
            return self._compound(value)
        return self.quote + value + self.quote if isinstance(value, str) else json.dumps(value)

    def key(self, name: str) -> Grammar:
        return name

    def other_key(self, declared: list[str]) -> Grammar | None:
        return None if declared else Regex(r"[^:,{}<\s]+")

    def member(self, key: Grammar, value: Grammar) -> Grammar:
        return Seq(key, ":", GAP, value)


@dataclass(frozen=True)
class Tagged(Notation):
    """All arguments of a call, each between tags."""

    tags: Tags
    comma = ""

    @property
    def inner(self) -> Notation:
        return Nested(self.tags) if self.tags.item else Bare(self.tags)

    def exactly(self, value: Any) -> Grammar:
        return self._compound(value)

    def key(self, name: str) -> Grammar:
        return name

    def other_key(self, declared: list[str]) -> Grammar | None:
        return None if declared else TAG_KEY

    def member(self, key: Grammar, value: Grammar) -> Grammar:
        if self.tags.item:
            return Seq(self.tags.key_start, key, self.tags.value_start, value, "</", key, ">")
        return Seq(self.tags.key_start, key, value, GAP)

    def object(self, members: list[tuple[Grammar, bool]], other: Grammar | None) -> Grammar:
        return Bag(members, other, "")


@dataclass(frozen=True)
class Bare(Notation):
    """One argument between tags: a string with no quotes, or else JSON."""

    tags: Tags
    is_raw = True

    @property
    def inner(self) -> Notation:
        return JSON

    @property
    def end(self) -> str:
        return self.tags.value_end

    def bare(self, through_end: Grammar) -> Grammar:
        return Seq(spaced(self.tags.value_start), through_end)

    def whole(self, value: Grammar) -> Grammar:
        return Seq(spaced(self.tags.json_start or self.tags.value_start), value, self.tags.value_end)

    def exactly(self, value: Any) -> Grammar:
        if isinstance(value, str):
            return Seq(spaced(self.tags.value_start), value + self.tags.value_end)
        is_word = self.tags.python and (value is None or isinstance(value, bool))
        return self.whole(Alt(JSON.exactly(value), repr(value)) if is_word else JSON.exactly(value))


@dataclass(frozen=True)
class Nested(Tagged):
    """One value between tags, whose members and items are between tags too."""

    is_raw = True

    @property
    def end(self) -> str:
        return self.tags.value_end

    def whole(self, value: Grammar) -> Grammar:
        return Seq(value, self.tags.value_end)

    def exactly(self, value: Any) -> Grammar:
        if isinstance(value, dict | list):
            return self._compound(value)
        return self.whole(
            Alt("", "null") if value is None else value if isinstance(value, str) else json.dumps(value)
        )

    def item(self, value: Grammar) -> Grammar:
        return self.member(self.tags.item, value)

    def array(self, items: Grammar) -> Grammar:
        return items
