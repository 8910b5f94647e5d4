"""A JSON Schema as a grammar. What a grammar can't hold is relaxed, and listed with its place."""

from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeGuard
from urllib.parse import unquote

from warmline.kernels import syntax
from warmline.kernels.grammar import number_range
from warmline.kernels.syntax import Alt, Characters, Grammar, Piece, Regex, Repeat, Rule, Scan, Seq, piece
from warmline.server.masking.algebra import (
    ANNOTATIONS,
    Unsupported,
    apart,
    merge,
    types_of,
    unenforced,
    values_of,
)
from warmline.server.masking.formats import Tags
from warmline.server.masking.notations import INTEGER, JSON, NUMBER, Notation, Quoted, Tagged
from warmline.server.masking.patterns import OutOfTime, PatternCompiler, counted
from warmline.server.masking.string_formats import STRING_FORMATS
from warmline.server.masking.validation import is_valid
from warmline.server.shapes import without
from warmline.server.turn import Json

MAX_NODES = 20_000
MAX_DEPTH = 64
_STRING_KEYS = {"pattern", "format", "minLength", "maxLength"}
_MAX_BARE = 256  # characters of a string with no quotes, each of which takes states of its own


@dataclass(frozen=True)
class Compiled:
    """A schema as a grammar."""

    grammar: Piece
    relaxed: tuple[str, ...]  # "place: reason" for each thing that the grammar lets through
    is_hurried: bool = False  # some of that only for want of time


def compile_schema(
    schema: Json,
    patterns: PatternCompiler,
    deadline: float,
    *,
    closed: bool,
    tags: Tags | None = None,
    quote: str = "",
) -> Compiled:
    """A grammar for JSON, or for an object in a call format's `tags` or with its `quote`.

    An object that lists properties gets no others, unless it asks for them. If `closed`, the same goes for
    an empty list. So the grammar may be narrower than the schema, and is wider only where that is listed.
    """
    compiler = _Compiler(schema, patterns, deadline, closed)
    root = compiler.value(schema, "#", Tagged(tags) if tags else Quoted(quote) if quote else JSON)
    return Compiled(piece(root, compiler.rules), tuple(dict.fromkeys(compiler.relaxed)), compiler.is_hurried)


class _Compiler:
    def __init__(self, root: Json, patterns: PatternCompiler, deadline: float, closed: bool) -> None:
        self._root, self._patterns, self._deadline, self._closed = root, patterns, deadline, closed
        self._nodes = self._depth = 0
        self.is_hurried = False
        self.rules: dict[str, Grammar] = {}
        self.relaxed: list[str] = []

    def value(self, schema: Any, place: str, notation: Notation) -> Grammar:
        self._depth += 1
        try:
            if isinstance(schema, dict) and schema.keys() - ANNOTATIONS == {"$ref"}:
                return self._rule(schema["$ref"], notation)
            branches = self._branches(schema, place, ())
            ways = [way for branch in branches for way in self._ways(branch, place, notation)]
            if not ways:
                raise Unsupported("no value is valid")
            return ways[0] if len(ways) == 1 else Alt(*ways)
        except Unsupported as reason:
            self.relaxed.append(f"{place}: {reason}")
        except (TypeError, ValueError, AttributeError, LookupError, ArithmeticError):
            self.relaxed.append(f"{place}: this is not a valid schema")
        finally:
            self._depth -= 1
        if self._depth == 0 and self._root.get("type") == "object":
            return self._object({}, place, notation)
        return notation.anything

    def _rule(self, reference: str, notation: Notation) -> Grammar:
        if (name := f"{type(notation).__name__} {reference}") not in self.rules:
            target = self._resolve(reference)
            self.rules[name] = ""  # stands in while the rule refers to itself
            self.rules[name] = self.value({"allOf": [target]}, reference, notation)
        return Rule(name)

    def _resolve(self, reference: str) -> Any:
        if reference != "#" and not reference.startswith("#/"):
            raise Unsupported(f"$ref {reference!r} is outside the schema")
        target: Any = self._root
        for step in reference.split("/")[1:]:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            target = target[int(key)] if isinstance(target, list) else target[key]
        return target

    def _branches(self, schema: Any, place: str, entered: tuple[str, ...]) -> list[Json]:
        """The schema as alternatives that have no $ref, allOf, anyOf or oneOf at their top."""
        self._spend(1)
        if self._depth + len(entered) > MAX_DEPTH:
            raise Unsupported(f"it is nested more than {MAX_DEPTH} deep")
        if isinstance(schema, bool):
            return [{}] if schema else []
        factors = []
        if (reference := schema.get("$ref")) is not None:
            if reference in entered:
                raise Unsupported("$ref is nothing but itself")
            factors.append(self._branches(self._resolve(reference), place, (*entered, reference)))
        factors += [self._branches(part, place, entered) for part in schema.get("allOf", ())]
        for keyword in schema.keys() & {"anyOf", "oneOf"}:
            parts = [self._branches(part, place, entered) for part in schema[keyword]]
            factors.append(self._exclusive(parts, schema, place) if keyword == "oneOf" else [*chain(*parts)])
        branches = [without(schema, "$ref", "allOf", "anyOf", "oneOf")]
        for factor in factors:
            self._spend(len(branches) * len(factor))
            branches = [merge(first, second) for first in branches for second in factor]
        return [*branches, {"type": "null"}] if schema.get("nullable") is True else branches

    def _exclusive(self, parts: list[list[Json]], schema: Json, place: str) -> list[Json]:
        """The branches of a oneOf, each narrowed until it shares no value with another."""
        self._spend(sum(map(len, parts)) ** 2 // 16)
        outer, options = {key: schema[key] for key in schema.keys() & {"type", "required"}}, []
        for index, option in ((index, option) for index, part in enumerate(parts) for option in part):
            narrowed: Json | None = merge(outer, option)
            for other in (other for part in (*parts[:index], *parts[index + 1 :]) for other in part):
                narrowed = None if narrowed is None else apart(narrowed, other)
            if narrowed is None:
                self.relaxed.append(f"{place}: the branches of oneOf may overlap")
            options.append(option if narrowed is None else narrowed)
        return options

    def _spend(self, nodes: int) -> None:
        self._nodes += nodes
        if self._nodes > MAX_NODES:
            raise Unsupported(f"the schema has more than {MAX_NODES} parts")

    def _ways(self, schema: Json, place: str, notation: Notation) -> list[Grammar]:
        if (values := values_of(schema)) is not None:
            rest = without(schema, "enum", "const")
            valid = [value for value in values if is_valid(value, rest, self._root)]
            texts = [value for value in valid if isinstance(value, str)]
            others = [notation.exactly(value) for value in valid if not isinstance(value, str)]
            return [notation.strings(texts), *others] if texts else others
        self.relaxed += [
            f"{place}: {keyword} can't be enforced while decoding" for keyword in unenforced(schema)
        ]
        if not schema.keys() - ANNOTATIONS:
            return [notation.anything]
        return [self._of_type(kind, schema, place, notation) for kind in types_of(schema)]

    def _of_type(self, kind: str, schema: Json, place: str, notation: Notation) -> Grammar:
        match kind:
            case "string":
                inside = self._characters(schema, place, notation.end)
                return notation.bare(inside) if notation.is_raw else notation.string(inside)
            case "object":
                return notation.whole(self._object(schema, place, notation))
            case "array":
                return notation.whole(self._array(schema, place, notation))
            case "number" | "integer":
                return notation.whole(_number(schema, kind == "integer"))
            case "boolean":
                return Alt(notation.exactly(True), notation.exactly(False))
        return notation.exactly(None)

    def _characters(self, schema: Json, place: str, end: str = "") -> Grammar:
        """The inside of a JSON string; or bare text through its `end`."""
        least, most = _counts(schema, "minLength", "maxLength")
        given = schema.get("pattern"), STRING_FORMATS.get(str(schema.get("format")))
        patterns = [str(one) for one in given if one is not None]
        if patterns or (end and (least or most is not None)):
            try:
                return self._lexeme(*[*patterns, "", ""][:2], least=least, most=most, end=end)
            except ValueError as error:
                self.is_hurried |= isinstance(error, OutOfTime)
                self.relaxed.append(
                    f"{place}: {'pattern' if patterns else 'its length'} can't be enforced: {error}"
                )
        return Scan(end) if end else Characters(least, most)

    def _lexeme(self, *patterns: str, least: int, most: int | None, end: str) -> Grammar:
        pattern, also = patterns
        if not (also or end) and (simple := counted(pattern, least, most)):
            pattern, least, most = simple
            if most is not None and most < least:
                raise Unsupported("no value is valid")
            return syntax.Dfa(self._patterns.compile(pattern, 0, None, deadline=self._deadline), least, most)
        if not pattern and max(least, most or 0) > _MAX_BARE:
            raise ValueError(f"this call format can't count past {_MAX_BARE}")
        return syntax.Dfa(self._patterns.compile(pattern, least, most, also, end, self._deadline))

    def _array(self, schema: Json, place: str, notation: Notation) -> Grammar:
        least, most = _counts(schema, "minItems", "maxItems")
        leading, items = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(items, list):  # the tuple form before draft 2020-12
            leading, items = items, schema.get("additionalItems", True)
        if len(leading) > MAX_DEPTH:
            raise Unsupported(f"it has more than {MAX_DEPTH} prefixItems")
        if items is False:
            most = len(leading) if most is None else min(most, len(leading))
            if least > most:
                raise Unsupported("no value is valid")
        leading, comma = leading[:most], notation.comma

        def item(own: Any, path: str) -> Grammar:
            return notation.item(self.value(own, f"{place}/{path}", notation.inner))

        further = item(items is False or items, "items")
        if not leading:
            return notation.array(Repeat(further, comma, least, most))
        more = None if most is None else most - len(leading)
        body: Grammar = Repeat(Seq(comma, further), least=max(least - len(leading), 0), most=more)
        for index in reversed(range(len(leading))):
            body = Seq(comma if index else "", item(leading[index], f"prefixItems/{index}"), body)
            body = body if index < least else Alt(body, "")
        return notation.array(body)

    def _object(self, schema: Json, place: str, notation: Notation) -> Grammar:
        declared, required = schema.get("properties") or {}, schema.get("required") or []
        if not isinstance(required, list):  # draft 3 had `"required": true` on the property itself
            required = []
        if not all(isinstance(name, str) for name in required):
            raise Unsupported("required holds something other than names")
        extra = schema.get("additionalProperties", not self._lists_keys(schema, place))
        if "patternProperties" in schema:
            extra = True
        properties = declared | {
            name: schema.get("additionalProperties", True) for name in required if name not in declared
        }

        names = schema.get("propertyNames", True)
        properties = {name: is_valid(name, names, self._root) and own for name, own in properties.items()}

        def member(key: Grammar, value: Any, path: str) -> Grammar:
            return notation.member(key, self.value(value, f"{place}/{path}", notation.inner))

        members = [
            (member(notation.key(name), value, f"properties/{name}"), name in required)
            for name, value in properties.items()
            if value is not False or name in required
        ]
        other = None if extra is False else self._other_key(names, list(properties), place, notation)
        return notation.object(members, other and member(other, extra, "additionalProperties"))

    def _lists_keys(self, schema: Json, place: str) -> bool:
        """A model invents keys, which many clients reject. But `"properties": {}` often means any object."""
        listed = [own for own in (schema.get("properties") or {}).values() if own is not False]
        return bool(listed) or (schema.get("properties") == {} and (self._closed or place == "#"))

    def _other_key(self, names: Any, declared: list[str], place: str, notation: Notation) -> Grammar | None:
        """`names` is the schema of all keys. One that it bounds can't also be told from those declared."""
        if names is True or (names is not False and without(names, *ANNOTATIONS) in ({}, {"type": "string"})):
            return notation.other_key(declared)
        if names is False or declared:
            return None
        bounds = without(names, "type", *ANNOTATIONS)
        if notation == JSON and (values := values_of(names)) is not None:
            valid = [
                notation.key(one)
                for one in values
                if isinstance(one, str) and is_valid(one, names, self._root)
            ]
            return Alt(*valid) if valid else None
        if notation == JSON and "string" in types_of(names) and bounds.keys() <= _STRING_KEYS:
            return self._characters(names, f"{place}/propertyNames")
        self.relaxed.append(f"{place}: propertyNames can't be enforced while decoding")
        return notation.other_key(declared)


def _counts(schema: Json, low: str, high: str) -> tuple[int, int | None]:
    least, most = max(int(schema.get(low, 0)), 0), schema.get(high)
    if most is not None and int(most) < least:
        raise Unsupported(f"{high} is less than {low}")
    return least, None if most is None else int(most)


def _is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float)


def _number(schema: Json, integer: bool) -> Grammar:
    def bound(closed: str, exclusive: str, inward: int) -> tuple[str, bool] | None:
        # In draft 4 the exclusive keyword is a flag on the other one.
        bounds = [(schema.get(closed), schema.get(exclusive) is True), (schema.get(exclusive), True)]
        given = [(value * inward, flag) for value, flag in bounds if _is_number(value)]
        return (repr(max(given)[0] * inward), max(given)[1]) if given else None

    low, high = bound("minimum", "exclusiveMinimum", 1), bound("maximum", "exclusiveMaximum", -1)
    step = (
        repr(schema["multipleOf"])
        if _is_number(schema.get("multipleOf")) and schema["multipleOf"] > 0
        else None
    )
    if low is None and high is None and step is None:
        return Regex(INTEGER if integer else NUMBER)
    numbers = number_range(low, high, integer, step)
    inverted = numbers.low is not None and numbers.high is not None and numbers.low > numbers.high
    if inverted or not any(numbers.expand("")):
        raise Unsupported("no number is within its bounds")
    return syntax.Range(low, high, integer, step)
