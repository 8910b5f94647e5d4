"""Checks a finished value against a client's schema, which may be broken in any way."""

import threading
import time
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import re2
import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

from warmline.server.masking.string_formats import STRING_FORMATS
from warmline.server.turn import Json

_PATTERN_SECONDS = 0.5
_budget = threading.local()


@lru_cache(64)  # each may take RE2's 8 MB
def _linear(pattern: str) -> Any:
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern, options)
    except re2.error:
        return None


def _matches(pattern: str, text: str) -> bool:
    """jsonschema's own keywords use Python's `re`, whose time can double with each letter."""
    if linear := _linear(pattern):
        return bool(linear.search(text))
    compiled, began = regex.compile(pattern), time.thread_time()
    if _budget.seconds <= 0:
        raise TimeoutError
    found = compiled.search(text, timeout=_budget.seconds, concurrent=True)
    _budget.seconds -= time.thread_time() - began
    return bool(found)


def _pattern(validator: Any, pattern: str, value: Any, schema: Json) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"does not match {pattern!r}")


def _format(validator: Any, name: str, value: Any, schema: Json) -> Iterator[ValidationError]:
    yield from _pattern(validator, STRING_FORMATS.get(name, ""), value, schema)


def _by_pattern(validator: Any, patterns: Json, value: Any, schema: Json) -> Iterator[ValidationError]:
    for key in value if isinstance(value, dict) else ():
        for own in (own for pattern, own in patterns.items() if _matches(pattern, key)):
            yield from validator.descend(value[key], own, path=key)


def _additional(validator: Any, own: Any, value: Any, schema: Json) -> Iterator[ValidationError]:
    for key in value if isinstance(value, dict) else ():
        is_known = key in schema.get("properties", ())
        if not (is_known or any(_matches(pattern, key) for pattern in schema.get("patternProperties", ()))):
            yield from (
                [ValidationError(key)] if own is False else validator.descend(value[key], own, path=key)
            )


def _unevaluated(validator: Any, own: Any, value: Any, schema: Json) -> Iterator[ValidationError]:
    """It would match the keys with `re` again, so it is passed over where it might meet a pattern."""
    if not any(word in repr(schema) for word in ("patternProperties", "$ref", "$dynamicRef")):
        yield from Draft202012Validator.VALIDATORS["unevaluatedProperties"](validator, own, value, schema)


def _type(validator: Any, kinds: Any, value: Any, schema: Json) -> Iterator[ValidationError]:
    if value is not None or schema.get("nullable") is not True:  # OpenAPI's way to allow null
        yield from Draft202012Validator.VALIDATORS["type"](validator, kinds, value, schema)


_KEYWORDS = {"pattern": _pattern, "format": _format, "type": _type, "patternProperties": _by_pattern}
_KEYWORDS |= {"additionalProperties": _additional, "unevaluatedProperties": _unevaluated}
_Validator = validators.extend(Draft202012Validator, _KEYWORDS)


def _undeclared(schema: Any) -> Any:
    if isinstance(schema, dict):
        return {
            key: _undeclared(one)
            for key, one in schema.items()
            if not (key == "$schema" and isinstance(one, str))
        }
    return [*map(_undeclared, schema)] if isinstance(schema, list) else schema


def violation(value: Any, schema: Any, root: Json, seconds: float = _PATTERN_SECONDS) -> str | None:
    """The place and keyword of the first thing that `schema`, a part of `root`, forbids.

    Patterns that only backtracking can match have `seconds` in all. What they can't settle is not valid.
    """
    _budget.seconds = seconds
    try:
        # An empty registry: a $ref to a URL must never be fetched.
        # With `$schema`, jsonschema would go back to its own keywords.
        own = _undeclared(schema)
        error = next(
            _Validator(_undeclared(root) if "$ref" in repr(own) else own, registry=Registry())
            .evolve(schema=own)
            .iter_errors(value),
            None,
        )
    except TimeoutError:
        return "$: pattern, which took too long to check"
    except Exception:  # a schema that can't be evaluated forbids nothing
        return None
    return error and f"{error.json_path}: {error.validator}"


def is_valid(value: Any, schema: Any, root: Json, seconds: float = _PATTERN_SECONDS) -> bool:
    return violation(value, schema, root, seconds) is None
