"""Reasoning about JSON Schemas: what two allow together, and how to keep one apart from another."""

from collections.abc import Iterator
from typing import Any

from warmline.server.masking.string_formats import STRING_FORMATS
from warmline.server.turn import Json

_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
ANNOTATIONS = {"title", "description", "default", "examples", "$defs", "definitions", "$schema", "$comment"}
_OBJECT_KEYS = {"properties", "additionalProperties"}
# The keywords that no grammar holds, by the type that they apply to, and the values that forbid nothing.
_FREE: tuple[Any, ...] = (True, {})
_UNENFORCED: dict[str, dict[str, tuple[Any, ...]]] = {
    "": {"not": (False,), "then": _FREE, "else": _FREE, "$dynamicRef": (), "$recursiveRef": ()},
    "array": {"contains": (), "uniqueItems": (False,), "unevaluatedItems": _FREE},
    "object": {
        **dict.fromkeys(
            ("patternProperties", "dependentRequired", "dependentSchemas", "dependencies"), ({},)
        ),
        **{"minProperties": (0,), "maxProperties": (), "unevaluatedProperties": _FREE},
    },
}


class Unsupported(Exception):
    pass


def types_of(schema: Json) -> list[str]:
    kinds = schema.get("type", _TYPES)
    kinds = [kinds] if isinstance(kinds, str) else list(kinds)
    if unknown := [kind for kind in kinds if kind not in _TYPES]:
        raise Unsupported(f"{unknown[0]!r} is not a JSON type")
    return [kind for kind in kinds if kind != "integer" or "number" not in kinds]


def values_of(schema: Json) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]] if schema["const"] in schema.get("enum", [schema["const"]]) else []
    return list(schema["enum"]) if "enum" in schema else None


def merge(first: Json, second: Json) -> Json:
    """A schema that holds where both do."""
    merged = first | second
    for key in (first.keys() & second.keys()) - ANNOTATIONS - _OBJECT_KEYS:
        a, b = first[key], second[key]
        if a == b:
            continue
        if key == "type":
            sides = [
                {*own, "integer"} if "number" in own else {*own} for own in map(types_of, (first, second))
            ]
            merged[key] = sorted(sides[0] & sides[1])
        elif key == "required":
            merged[key] = list(dict.fromkeys(a + b))
        elif key == "enum":
            merged[key] = [value for value in a if value in b]
        elif key == "items":
            merged[key] = {"allOf": [a, b]}
        elif key.startswith(("min", "exclusiveMin", "max", "exclusiveMax")):
            merged[key] = max(a, b) if "min" in key.lower() else min(a, b)
        elif key == "format" and not {a, b} <= STRING_FORMATS.keys():
            merged[key] = a if a in STRING_FORMATS else b
        elif key in ("const", "pattern", "prefixItems", "format", "multipleOf", "propertyNames") or any(
            key in keys for keys in _UNENFORCED.values()
        ):
            raise Unsupported(f"two different {key} keywords apply at once")
    for one, other in ((first, second), (second, first)):
        # `items` begins after the `prefixItems` of its own schema alone.
        if "items" in one and "prefixItems" not in one and "prefixItems" in other:
            merged["prefixItems"] = [{"allOf": [own, one["items"]]} for own in other["prefixItems"]]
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


def unenforced(schema: Json) -> Iterator[str]:
    for kind in ("", *types_of(schema)):
        yield from (
            key
            for key, free in _UNENFORCED.get(kind, {}).items()
            if key in schema and schema[key] not in free
        )


def apart(own: Json, other: Json) -> Json | None:
    """`own`, with one more key forbidden if need be, so that none of its values fits `other`. Or None."""
    shared = types_of(merge({"type": types_of(own)}, {"type": types_of(other)}))
    if not shared or _differ(own, other):
        return own
    needed, wanted = (side.get("required", ()) for side in (own, other))
    if shared != ["object"] or "patternProperties" in own | other:
        return None
    if any(_differ(_member(own, name), _member(other, name)) for name in [*needed, *wanted]):
        return own
    spare = [name for name in wanted if name not in needed]
    name = next((name for name in spare if name not in own.get("properties", ())), next(iter(spare), None))
    if name is None:
        return None
    return own | {"properties": own.get("properties", {}) | {name: False}}


def _member(schema: Json, name: str) -> Any:
    return schema.get("properties", {}).get(name, schema.get("additionalProperties", True))


def _differ(first: Any, second: Any) -> bool:
    """True if their types or values show that nothing fits both."""
    if isinstance(first, bool) or isinstance(second, bool):
        return first is False or second is False
    if first.get("nullable") or second.get("nullable"):
        return False
    a, b = values_of(first), values_of(second)
    is_apart = a is not None and b is not None and not any(value in b for value in a)
    return is_apart or not types_of(merge({"type": types_of(first)}, {"type": types_of(second)}))
