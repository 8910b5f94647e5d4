"""The parts that a grammar is written in. A `str` stands for its own bytes.

A grammar travels to the engine as JSON, where a part is a list: its name in lower case, then its fields.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Seq:
    """Its parts, one after another."""

    def __init__(self, *parts: "Grammar") -> None:
        self.parts = parts


class Alt:
    """Any one of its parts."""

    def __init__(self, *parts: "Grammar") -> None:
        self.parts = parts


@dataclass(frozen=True)
class Repeat:
    """A part, any number of times within bounds."""

    body: "Grammar"
    between: "Grammar" = ""
    least: int = 0
    most: int | None = None


@dataclass(frozen=True)
class Bag:
    """Members in any order, each once at most, with `other` freely among them."""

    members: list[tuple["Grammar", bool]]  # each, and whether it is required
    other: "Grammar | None"
    between: "Grammar"


@dataclass(frozen=True)
class Range:
    """A decimal number within bounds."""

    low: tuple[str, bool] | None  # as decimal text, and whether it is exclusive
    high: tuple[str, bool] | None
    integer: bool
    step: str | None = None  # of which it is a multiple


@dataclass(frozen=True)
class Regex:
    """Text that matches a regular expression."""

    pattern: str


@dataclass(frozen=True)
class Dfa:
    """A lexeme that is already compiled, from `Lexeme.dumps`."""

    dump: str
    # Counts of characters, for a lexeme that repeats one, and so is final just between two.
    least: int = 0
    most: int | None = None


@dataclass(frozen=True)
class Scan:
    """Free text through `until`, or to its end if that is None."""

    until: str | None
    avoid: Sequence[str] = ()
    anchored: bool = False  # only its beginning has to avoid those


@dataclass(frozen=True)
class Characters:
    """The inside of a JSON string."""

    least: int = 0
    most: int | None = None


@dataclass(frozen=True)
class Key:
    """The inside of a JSON string that is none of `names`."""

    names: list[str]


@dataclass(frozen=True)
class Rule:
    """A rule of the enclosing piece."""

    name: str


class Piece(NamedTuple):
    """A grammar with its rules, as JSON. An engine builds it once, and remembers the rows met in it."""

    tag: str
    text: str


_Part = Seq | Alt | Repeat | Bag | Range | Regex | Dfa | Scan | Characters | Key | Rule | Piece
Grammar = str | _Part | list[Any]
_KINDS = {kind.__name__.lower(): kind for kind in _Part.__args__}


def piece(root: Grammar, rules: dict[str, Grammar] | None = None) -> Piece:
    text = json.dumps({"root": root, "rules": rules or {}}, separators=(",", ":"), default=_to_json)
    return Piece("piece", text)


def _to_json(part: Any) -> list[Any]:
    fields = part.parts if isinstance(part, Seq | Alt) else vars(part).values()
    return [type(part).__name__.lower(), *fields]


def from_json(part: list[Any]) -> Grammar:
    """Its own parts stay lists."""
    return Piece(*part) if part[0] == "piece" else _KINDS[part[0]](*part[1:])
