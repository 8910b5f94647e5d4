"""A JSON Schema as a grammar. What a grammar can't hold is relaxed, and listed with its place."""

import time
from dataclasses import dataclass
from typing import Any, TypeGuard
from urllib.parse import unquote

from warmline.kernels import syntax
from warmline.kernels.grammar import number_range
from warmline.kernels.syntax import Alt, Characters, Grammar, Piece, Regex, Repeat, Rule, Seq, piece
from warmline.server.masking.formats import Tags
from warmline.server.masking.notations import INTEGER, JSON, NUMBER, Notation, Quoted, Tagged
from warmline.server.masking.patterns import PatternCompiler
from warmline.server.masking.validation import is_valid
from warmline.server.shapes import without
from warmline.server.turn import Json

MAX_NODES = 20_000
MAX_DEPTH = 64

_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_UNENFORCED = (
    *("not", "if", "contains", "uniqueItems", "multipleOf", "patternProperties", "propertyNames"),
    *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "dependencies"),
    *("unevaluatedProperties", "unevaluatedItems", "$dynamicRef"),
)
_ANNOTATIONS = {"title", "description", "default", "examples", "$defs", "definitions", "$schema", "$comment"}
_OBJECT_KEYS = {"properties", "additionalProperties"}


@dataclass(frozen=True)
class Compiled:
    """A schema as a grammar."""

    grammar: Piece
    relaxed: tuple[str, ...]  # "place: reason" for each thing that the grammar lets through


class _Unsupported(Exception):
    pass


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

    If `closed`, an object that declares properties gets no others, unless it asks for them.
    """
    compiler = _Compiler(schema, patterns, deadline, closed)
    root = compiler.value(schema, "#", Tagged(tags) if tags else Quoted(quote) if quote else JSON)
    return Compiled(piece(root, compiler.rules), tuple(dict.fromkeys(compiler.relaxed)))


ANY = JSON.anything


class _Compiler:
    def __init__(self, root: Json, patterns: PatternCompiler, deadline: float, closed: bool) -> None:
        self._root, self._patterns, self._deadline, self._closed = root, patterns, deadline, closed
        self._nodes = self._depth = 0
        self.rules: dict[str, Grammar] = {}
        self.relaxed: list[str] = []

    def value(self, schema: Any, place: str, notation: Notation) -> Grammar:
        self._depth += 1
        try:
            if isinstance(schema, dict) and schema.keys() - _ANNOTATIONS == {"$ref"}:
                return self._rule(schema["$ref"], notation)
            branches = self._branches(schema, place, ())
            ways = [way for branch in branches for way in self._ways(branch, place, notation)]
            if not ways:
                raise _Unsupported("no value is valid")
            return ways[0] if len(ways) == 1 else Alt(*ways)
        except _Unsupported as reason:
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
            raise _Unsupported(f"$ref {reference!r} is outside the schema")
        target: Any = self._root
        for step in reference.split("/")[1:]:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            target = target[int(key)] if isinstance(target, list) else target[key]
        return target

    def _branches(self, schema: Any, place: str, entered: tuple[str, ...]) -> list[Json]:
        """The schema as alternatives that have no $ref, allOf, anyOf or oneOf at their top."""
        self._spend(1)
        if self._depth + len(entered) > MAX_DEPTH:
            raise _Unsupported(f"it is nested more than {MAX_DEPTH} deep")
        if isinstance(schema, bool):
            return [{}] if schema else []
        factors = []
        if (reference := schema.get("$ref")) is not None:
            if reference in entered:
                raise _Unsupported("$ref is nothing but itself")
            factors.append(self._branches(self._resolve(reference), place, (*entered, reference)))
        factors += [self._branches(part, place, entered) for part in schema.get("allOf", ())]
        for keyword in schema.keys() & {"anyOf", "oneOf"}:
            options = [branch for part in schema[keyword] for branch in self._branches(part, place, entered)]
            self._spend(len(options) ** 2 // 16 if keyword == "oneOf" else 0)
            if keyword == "oneOf" and not all(
                _disjoint(a, b) for i, a in enumerate(options) for b in options[:i]
            ):
                self.relaxed.append(f"{place}: the branches of oneOf may overlap")
            factors.append(options)
        branches = [without(schema, "$ref", "allOf", "anyOf", "oneOf")]
        for factor in factors:
            self._spend(len(branches) * len(factor))
            branches = [_merge(first, second) for first in branches for second in factor]
        return [*branches, {"type": "null"}] if schema.get("nullable") is True else branches

    def _spend(self, nodes: int) -> None:
        self._nodes += nodes
        if self._nodes > MAX_NODES:
            raise _Unsupported(f"the schema has more than {MAX_NODES} parts")

    def _ways(self, schema: Json, place: str, notation: Notation) -> list[Grammar]:
        if (values := _values(schema)) is not None:
            rest = without(schema, "enum", "const")
            return [notation.exactly(value) for value in values if is_valid(value, rest, self._root)]
        for keyword in _UNENFORCED:
            if schema.get(keyword, False) is not False:
                self.relaxed.append(f"{place}: {keyword} can't be enforced while decoding")
        if not schema.keys() - _ANNOTATIONS:
            return [notation.anything]
        return [self._of_type(kind, schema, place, notation) for kind in _types(schema)]

    def _of_type(self, kind: str, schema: Json, place: str, notation: Notation) -> Grammar:
        match kind:
            case "string" if notation.is_raw:
                if schema.keys() & {"pattern", "minLength", "maxLength"}:
                    self.relaxed.append(f"{place}: this call format can't bound a string argument")
                return notation.string("")
            case "string":
                return notation.string(self._characters(schema, place))
            case "object":
                return notation.whole(self._object(schema, place, notation))
            case "array":
                return notation.whole(self._array(schema, place, notation))
            case "number" | "integer":
                return notation.whole(_number(schema, kind == "integer"))
            case "boolean":
                return Alt(notation.exactly(True), notation.exactly(False))
        return notation.exactly(None)

    def _characters(self, schema: Json, place: str) -> Grammar:
        least, most = _counts(schema, "minLength", "maxLength")
        if (pattern := schema.get("pattern")) is not None:
            try:
                if time.monotonic() > self._deadline:
                    raise ValueError("the request's time for compiling patterns is spent")
                return syntax.Dfa(self._patterns.compile(str(pattern), least, most))
            except ValueError as error:
                self.relaxed.append(f"{place}: pattern can't be enforced: {error}")
        return Characters(least, most)

    def _array(self, schema: Json, place: str, notation: Notation) -> Grammar:
        least, most = _counts(schema, "minItems", "maxItems")
        leading, items = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(items, list):  # the tuple form before draft 2020-12
            leading, items = items, schema.get("additionalItems", True)
        if len(leading) > MAX_DEPTH:
            raise _Unsupported(f"it has more than {MAX_DEPTH} prefixItems")
        if items is False:
            most = len(leading) if most is None else min(most, len(leading))
            if least > most:
                raise _Unsupported("no value is valid")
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
            raise _Unsupported("required holds something other than names")
        extra = schema.get("additionalProperties", not (self._closed and "properties" in schema))
        if "patternProperties" in schema:
            extra = True
        properties = declared | {
            name: schema.get("additionalProperties", True) for name in required if name not in declared
        }

        def member(key: Grammar, value: Any, path: str) -> Grammar:
            return notation.member(key, self.value(value, f"{place}/{path}", notation.inner))

        members = [
            (member(notation.key(name), value, f"properties/{name}"), name in required)
            for name, value in properties.items()
            if value is not False or name in required
        ]
        other = None if extra is False else notation.other_key(list(properties))
        return notation.object(members, other and member(other, extra, "additionalProperties"))


def _types(schema: Json) -> list[str]:
    kinds = schema.get("type", _TYPES)
    kinds = [kinds] if isinstance(kinds, str) else list(kinds)
    if unknown := [kind for kind in kinds if kind not in _TYPES]:
        raise _Unsupported(f"{unknown[0]!r} is not a JSON type")
    return [kind for kind in kinds if kind != "integer" or "number" not in kinds]


def _values(schema: Json) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]] if schema["const"] in schema.get("enum", [schema["const"]]) else []
    return list(schema["enum"]) if "enum" in schema else None


def _counts(schema: Json, low: str, high: str) -> tuple[int, int | None]:
    least, most = max(int(schema.get(low, 0)), 0), schema.get(high)
    if most is not None and int(most) < least:
        raise _Unsupported(f"{high} is less than {low}")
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
    if low is None and high is None:
        return Regex(INTEGER if integer else NUMBER)
    numbers = number_range(low, high, integer)
    inverted = numbers.low is not None and numbers.high is not None and numbers.low > numbers.high
    if inverted or not any(numbers.expand("")):
        raise _Unsupported("no number is within its bounds")
    return syntax.Range(low, high, integer)


def _merge(first: Json, second: Json) -> Json:
    """A schema that holds where both do."""
    merged = first | second
    for key in (first.keys() & second.keys()) - _ANNOTATIONS - _OBJECT_KEYS:
        a, b = first[key], second[key]
        if a == b:
            continue
        if key == "type":
            sides = [{*own, "integer"} if "number" in own else {*own} for own in map(_types, (first, second))]
            merged[key] = sorted(sides[0] & sides[1])
        elif key == "required":
            merged[key] = list(dict.fromkeys(a + b))
        elif key == "enum":
            merged[key] = [value for value in a if value in b]
        elif key == "items":
            merged[key] = {"allOf": [a, b]}
        elif key.startswith(("min", "exclusiveMin", "max", "exclusiveMax")):
            merged[key] = max(a, b) if "min" in key.lower() else min(a, b)
        elif key in ("const", "pattern", "prefixItems"):
            raise _Unsupported(f"two different {key} keywords apply at once")
    if first.keys() & _OBJECT_KEYS and second.keys() & _OBJECT_KEYS:

        def both(name: str | None) -> Any:
            parts = [
                s.get("properties", {}).get(name, s.get("additionalProperties", True))
                for s in (first, second)
            ]
            parts = [part for part in parts if part is not True]
            return False if False in parts else parts[0] if len(parts) == 1 else {"allOf": parts}

        merged["properties"] = {
            name: both(name) for side in (first, second) for name in side.get("properties", {})
        }
        if "additionalProperties" in merged:
            merged["additionalProperties"] = both(None)
    return merged


def _disjoint(first: Json, second: Json) -> bool:
    """True if the types, the values or a required discriminator show that nothing fits both."""
    shared = _types(_merge({"type": _types(first)}, {"type": _types(second)}))
    a, b = _values(first), _values(second)
    if not shared or (a is not None and b is not None and not any(value in b for value in a)):
        return True
    return shared == ["object"] and any(
        _disjoint(first.get("properties", {}).get(name, {}), second.get("properties", {}).get(name, {}))
        for name in first.get("required", ())
        if name in second.get("required", ())
    )
