"""A grammar as nodes that an automaton can walk."""

import json
import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from itertools import groupby
from os.path import commonprefix
from typing import Any, NamedTuple, TypeVar

from warmline.kernels import syntax
from warmline.kernels.lexeme import Lexeme, from_regex, scan
from warmline.kernels.numbers import DECIMALS, WHOLE_DIGITS, numbers
from warmline.kernels.syntax import Grammar

_PLAIN = r'[^"\\\x00-\x1f]'
_HEX = "[0-9a-fA-F]"
# A surrogate pair is one character, and half of one is not text.
_PAIR = rf"[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_UNICODE = rf"u(?:[0-9a-cA-Ce-fE-F]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}|{_PAIR})"
_CHARACTERS = rf'(?:{_PLAIN}|\\(?:["\\/bfnrt]|{_UNICODE}))*'
_FEW = 64

T = TypeVar("T")


class Node:
    """A node of a grammar. It takes bytes (`LiteralNode`, `LexemeNode`), or expands into other nodes."""

    start: Hashable = None  # the node's own progress when it is entered

    def expand(self, progress: Any) -> Iterator[tuple["Item", ...]]:
        """Each way to go on, as the items to match in order."""
        raise NotImplementedError

    @property
    def item(self) -> "Item":
        return self, self.start


Item = tuple[Node, Any]


@dataclass(eq=False)
class LiteralNode(Node):
    """Exact bytes. Its progress is how many have come."""

    text: bytes
    start = 0


class Progress(NamedTuple):
    """How far a `LexemeNode` has come."""

    state: int = 0
    least: int = 0
    most: int | None = None
    banned: frozenset[bytes] = frozenset()


@dataclass(eq=False)
class LexemeNode(Node):
    """Any text of a lexeme."""

    lexeme: Lexeme
    start: Progress


@dataclass(eq=False)
class AltNode(Node):
    """Any one of several sequences."""

    ways: list[tuple[Node, ...]]

    def expand(self, progress: None) -> Iterator[tuple[Item, ...]]:
        return (tuple(node.item for node in way) for way in self.ways)


@dataclass(eq=False)
class RepeatNode(Node):
    """A node, a number of times. Its progress is that number so far."""

    body: Node
    between: Node
    least: int
    most: int | None
    start = 0

    def expand(self, count: int) -> Iterator[tuple[Item, ...]]:
        if count >= self.least:
            yield ()
        if self.most is None or count < self.most:
            # Without an upper bound, counting stops once it no longer matters, so states recur.
            after = min(count + 1, max(self.least, 1)) if self.most is None else count + 1
            yield (*((self.between.item,) if count else ()), self.body.item, (self, after))


@dataclass(eq=False)
class BagNode(Node):
    """Members in any order. That costs 2^n states in a DFA, so only the orders taken are built."""

    members: list[Node]
    required: int  # a bit for each member
    other: Node | None
    between: Node
    start = (0, "first")

    def expand(self, progress: tuple[int, str]) -> Iterator[tuple[Item, ...]]:
        seen, place = progress
        unseen = [index for index in range(len(self.members)) if not seen >> index & 1]
        if place != "member" and not self.required & ~seen:
            yield ()
        if place == "after":
            if unseen or self.other:
                yield self.between.item, (self, (seen, "member"))
            return
        for index in unseen:
            yield self.members[index].item, (self, (seen | 1 << index, "after"))
        if self.other:
            yield self.other.item, (self, (seen, "after"))


_DIGITS = {character: LiteralNode(character.encode()) for character in "-.0123456789"}
_NUMBER_PREFIX = re.compile(r"(-?)(?:(0|[1-9]\d*)(?:\.(\d*))?)?")


@dataclass(eq=False)
class RangeNode(Node):
    """A number within closed bounds, written without an exponent. Its progress is the text so far.

    It is slow, and is walked only for a step whose remainders are too many for a lexeme.
    """

    low: Fraction | None
    high: Fraction | None
    integer: bool
    step: Fraction | None = None
    start = ""

    def expand(self, text: str) -> Iterator[tuple[Item, ...]]:
        if text[-1:].isdigit() and self._meets(Fraction(text), Fraction(text)):
            yield ()
        for character, literal in _DIGITS.items():
            if self._can_grow(text + character):
                yield literal.item, (self, text + character)

    def _meets(self, low: Fraction, high: Fraction) -> bool:
        low, high = (
            low if self.low is None else max(low, self.low),
            high if self.high is None else min(high, self.high),
        )
        return (-(-low // self.step) * self.step if self.step else low) <= high

    def _can_grow(self, text: str) -> bool:
        match = _NUMBER_PREFIX.fullmatch(text)
        if not match or (self.integer and "." in text):
            return False
        sign, whole, decimals = match.groups()
        if whole is None:
            return any(self._can_grow(text + digit) for digit in "0123456789")
        # The text stands for value <= |x| < value + width, at each scale that more digits give it.
        if decimals is None:
            value, width = Fraction(whole), Fraction(1)
            scales = range(1 if whole == "0" else WHOLE_DIGITS + 1 - len(whole))
        else:
            value, width = Fraction(f"{whole}.{decimals}0"), Fraction(1, 10 ** len(decimals))
            scales = range(len(decimals) <= DECIMALS)
        for scale in scales:
            low, high = value * 10**scale, (value + width) * 10**scale - _grain(self.integer)
            if self._meets(-high, -low) if sign else self._meets(low, high):
                return True
        return False


def _grain(integer: bool) -> Fraction:
    return Fraction(1, 1 if integer else 10**DECIMALS)


def _bound(bound: tuple[str, bool] | None, inward: int, integer: bool) -> Fraction | None:
    """The nearest number inside a bound that `RangeNode` can write."""
    if bound is None:
        return None
    value, grain = Fraction(bound[0]) * inward, _grain(integer)
    if bound[1]:
        value += grain if integer else max(grain, abs(value) * grain)
    return -(-value // grain) * grain * inward


def number_range(
    low: tuple[str, bool] | None, high: tuple[str, bool] | None, integer: bool, step: str | None = None
) -> RangeNode:
    grain = _grain(integer)
    writable = (Fraction(step) / grain).numerator * grain if step else None  # the least multiple of both
    return RangeNode(_bound(low, 1, integer), _bound(high, -1, integer), integer, writable)


def _choices(grammar: Grammar) -> Iterator[Grammar]:
    part = syntax.from_json(grammar) if isinstance(grammar, list) else grammar
    if isinstance(part, syntax.Alt):
        yield from (choice for inner in part.parts for choice in _choices(inner))
    else:
        yield part


def _trie(texts: list[bytes], depth: int = 0) -> list[tuple[Node, ...]]:
    """An automaton follows only so many readings, so many texts share their beginnings."""
    if len(texts) <= _FEW or depth > _FEW:
        return [(LiteralNode(text),) if text else () for text in texts]
    ways: list[tuple[Node, ...]] = []
    for first, group in groupby(sorted(set(texts)), lambda text: text[:1]):
        same = list(group)
        shared = commonprefix(same) or b""  # noqa: RUF071 (not paths)
        rest = AltNode(_trie([text[len(shared) :] for text in same], depth + 1))
        ways.append((LiteralNode(shared), rest) if first else ())
    return ways


def build(grammar: Grammar, rules: dict[str, AltNode] | None = None) -> Node:
    def sub(part: Grammar) -> Node:
        return build(part, rules)

    match syntax.from_json(grammar) if isinstance(grammar, list) else grammar:
        case str(text):
            return LiteralNode(text.encode()) if text else AltNode([()])
        case syntax.Seq(parts=parts):
            return AltNode([tuple(map(sub, parts))])
        case syntax.Alt():
            choices = list(_choices(grammar))
            texts = _trie([one.encode() for one in choices if isinstance(one, str)])
            return AltNode([*texts, *((sub(one),) for one in choices if not isinstance(one, str))])
        case syntax.Repeat(body, between, least, most):
            return RepeatNode(sub(body), sub(between), least, most)
        case syntax.Bag(members, other, between):
            required = sum(1 << index for index, (_, needed) in enumerate(members) if needed)
            nodes = [sub(member) for member, _ in members]
            return BagNode(nodes, required, sub(other) if other else None, sub(between))
        case syntax.Range(low, high, integer, step):
            node = number_range(low, high, integer, step)
            lexeme = numbers(node.low, node.high, integer, node.step)
            return LexemeNode(lexeme, Progress()) if lexeme else node
        case syntax.Characters(least, most):
            return LexemeNode(_regex(_CHARACTERS), Progress(0, least, most))
        case syntax.Key(names):
            # No escapes, with which a known name could be spelled in another way.
            banned = frozenset(json.dumps(name, ensure_ascii=False)[1:].encode() for name in names)
            return LexemeNode(_regex(f"{_PLAIN}*"), Progress(banned=banned))
        case syntax.Regex(pattern):
            return LexemeNode(_regex(pattern), Progress())
        case syntax.Dfa(dump, least, most):
            return LexemeNode(_load(dump), Progress(0, least, most))
        case syntax.Scan(until, avoid, anchored):
            return LexemeNode(_scan(until, tuple(avoid), anchored), Progress())
        case syntax.Piece(text=text):
            return _piece(text)
        case syntax.Rule(name) if rules is not None:
            return rules[name]
    raise ValueError(f"not a grammar: {grammar!r:.80}")


def _bounded(make: Callable[[str], T], most: int) -> Callable[[str], T]:
    """A cache that begins anew once its texts have `most` characters. Clients choose their length."""
    known: dict[str, T] = {}
    size = 0

    def cached(text: str) -> T:
        nonlocal size
        if (found := known.get(text)) is None:
            if (size := size + len(text) + 1000) > most:
                known.clear()
                size = len(text)
            found = known[text] = make(text)
        return found

    return cached


def _built(text: str) -> Node:
    spec = json.loads(text)
    rules = {name: AltNode([]) for name in spec["rules"]}
    for name, rule in spec["rules"].items():
        rules[name].ways.append((build(rule, rules),))
    return build(spec["root"], rules)


_piece = _bounded(_built, 32 << 20)
_regex = lru_cache(maxsize=256)(from_regex)
_scan = lru_cache(maxsize=256)(scan)
_load = _bounded(Lexeme.loads, 32 << 20)
