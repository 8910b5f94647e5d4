"""Checks a finished value against a client's schema, which may be broken in any way."""

from collections.abc import Iterator
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

from warmline.server.turn import Json

_PATTERN_SECONDS = 0.1


def _pattern(validator: Any, pattern: str, value: Any, schema: Json) -> Iterator[ValidationError]:
    if isinstance(value, str) and not regex.search(pattern, value, timeout=_PATTERN_SECONDS):
        yield ValidationError(f"does not match {pattern!r}")


def _type(validator: Any, kinds: Any, value: Any, schema: Json) -> Iterator[ValidationError]:
    if value is not None or schema.get("nullable") is not True:  # OpenAPI's way to allow null
        yield from Draft202012Validator.VALIDATORS["type"](validator, kinds, value, schema)


_Validator = validators.extend(Draft202012Validator, {"pattern": _pattern, "type": _type})


def violation(value: Any, schema: Any, root: Json) -> str | None:
    """The place and keyword of the first thing that `schema`, a part of `root`, forbids."""
    try:
        # An empty registry: a $ref to a URL must never be fetched.
        error = next(_Validator(root, registry=Registry()).evolve(schema=schema).iter_errors(value), None)
    except Exception:  # a schema that can't be evaluated forbids nothing
        return None
    return error and f"{error.json_path}: {error.validator}"


def is_valid(value: Any, schema: Any, root: Json) -> bool:
    return violation(value, schema, root) is None
