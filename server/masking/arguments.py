"""Reads a call's arguments, in each notation. A reader gives the value and where it ends, or a ValueError."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from warmline.server.masking.formats import CallFormat, Tags
from warmline.server.masking.spelling import spaced_regex
from warmline.server.masking.validation import is_valid
from warmline.server.turn import Json

PYTHONS = {"True": True, "False": False, "None": None}
_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"\s*")


def _fits(value: Any, schema: Any, root: Json) -> bool:
    """Replies are read on the event loop, so a pattern gets next to no time to choose a value's type."""
    return is_valid(value, schema, root, seconds=0.001)


def read_arguments(form: CallFormat, schema: Json, text: str, at: int) -> tuple[Any, int]:
    if form.tags and form.tags.item:
        members, at = _tree(form.tags, text, at)
        return _from_tree(members, schema | {"type": "object"}, schema, form.tags.item), at
    if form.tags:
        return _members(form.tags, schema, text, at)
    return _quoted(form.quote, text, at) if form.quote else _DECODER.raw_decode(text, at)


def _past_space(text: str, at: int) -> int:
    return _SPACE.match(text, at).end()  # type: ignore[union-attr]


def _quoted(quote: str, text: str, at: int) -> tuple[Any, int]:
    """JSON, but with bare keys, and strings that stand unescaped between two `quote`s."""
    at = _past_space(text, at)
    if text.startswith(quote, at):
        end = text.index(quote, at + len(quote))
        return text[at + len(quote) : end], end + len(quote)
    if not (closer := {"{": "}", "[": "]"}.get(text[at : at + 1])):
        return _DECODER.raw_decode(text, at)
    keys, values = list[str](), []
    while not text.startswith(closer, at := _past_space(text, at + 1)):
        if closer == "}":
            colon = text.index(":", at)
            keys, at = [*keys, text[at:colon].strip()], colon + 1
        value, at = _quoted(quote, text, at)
        values.append(value)
        if not text.startswith(",", at := _past_space(text, at)):
            break
    if not text.startswith(closer, at):
        raise ValueError("it is not closed")
    return dict(zip(keys, values, strict=True)) if closer == "}" else values, at + 1


def _members(tags: Tags, schema: Json, text: str, at: int) -> tuple[Json, int]:
    json_start = spaced_regex(tags.json_start) or "(?!)"
    starts = f"(?:(?P<json>{json_start})|{spaced_regex(tags.value_start)})"
    head, arguments = re.compile(f"{re.escape(tags.key_start)}(.*?){starts}", re.DOTALL), {}
    while member := head.match(text, at):
        own = inner_schema(schema, schema, member[1])
        if tags.json_start:  # the tag says which it is
            own = {"not": {"type": "string"}} if member["json"] else {"type": "string"}
        arguments[member[1]], at = read_value(tags, own, schema, text, member.end())
        at = _past_space(text, at)
    return arguments, at


def read_value(tags: Tags, own: Any, root: Json, text: str, start: int) -> tuple[Any, int]:
    """Between tags, `5` is a number only if the schema lets it be one."""
    stop = text.index(tags.value_end, start)
    bare = text[start:stop]
    if is_text(own, root):
        return bare, stop + len(tags.value_end)
    with suppress(ValueError):
        is_python = tags.python and bare in PYTHONS
        value, after = (PYTHONS[bare], stop) if is_python else _DECODER.raw_decode(text, start)
        json.dumps(value, allow_nan=False)
        typed = _fits(value, own, root) or not _fits(bare, own, root)
        if typed and not isinstance(value, str) and text.startswith(tags.value_end, after):
            return value, after + len(tags.value_end)
    return bare, stop + len(tags.value_end)


def _tree(tags: Tags, text: str, at: int) -> tuple[list[tuple[str, Any]], int]:
    """Nested tags, whose leaves are still text."""
    head = re.compile(f"{re.escape(tags.key_start)}([^/].*?){re.escape(tags.value_start)}")
    members = []
    while member := head.match(text, at):
        children, at = _tree(tags, text, member.end())
        stop = text.index(tags.value_end, at)
        members.append((member[1], children or text[at:stop]))
        at = _past_space(text, text.index(">", stop + len(tags.value_end)) + 1)
    return members, at


def _from_tree(node: str | list[tuple[str, Any]], own: Any, root: Json, item: str) -> Any:
    """The first reading that fits the schema."""
    if isinstance(node, str) and is_text(own, root):
        return node
    readings: list[Any] = [node] if node else ["", None, [], {}]
    if isinstance(node, list):
        readings = []
        if all(key == item for key, _ in node):
            inner = [inner_schema(own, root, index) for index in range(len(node))]
            readings.append([_from_tree(one, inner[at], root, item) for at, (_, one) in enumerate(node)])
        if len(dict(node)) == len(node) and not (readings and _fits(readings[0], own, root)):
            readings.insert(
                0, {key: _from_tree(one, inner_schema(own, root, key), root, item) for key, one in node}
            )
        return readings[0] if readings else {}
    with suppress(ValueError):
        if not isinstance(value := json.loads(node), str | list | dict):
            readings.insert(0, json.loads(json.dumps(value, allow_nan=False)))
    return next((value for value in readings if _fits(value, own, root)), readings[0])


def is_text(schema: Any, root: Json) -> bool | None:
    """Whether its types say that a value must be a string, or can't be. None if they say neither."""
    kinds = []
    for branch in _branches(schema, root, 0):
        if "type" in branch or not branch.keys() & {"anyOf", "oneOf", "allOf", "$ref"}:
            own = branch.get("type")
            kinds += [
                *(own if isinstance(own, list) else [own]),
                *(["null"] if branch.get("nullable") else []),
            ]
    if schema == {"not": {"type": "string"}} or (
        kinds and not any(kind in ("string", None) for kind in kinds)
    ):
        return False
    return True if kinds and all(kind == "string" for kind in kinds) else None


def inner_schema(schema: Any, root: Json, place: str | int) -> Any:
    """A schema that admits at least what the member or item at `place` may be."""
    found = []
    for branch in _branches(schema, root, 0):
        named, other = branch.get("properties"), branch.get("additionalProperties")
        if isinstance(place, int):
            leading, other = branch.get("prefixItems"), branch.get("items")
            named = dict(enumerate(leading)) if isinstance(leading, list) else None
        found.append(named.get(place, other) if isinstance(named, dict) else other)
    found = [one for one in found if isinstance(one, dict)]
    return {"anyOf": found} if found else True


def _branches(schema: Any, root: Json, depth: int) -> Iterator[Json]:
    if not isinstance(schema, dict) or depth > 6:
        return
    yield schema
    parts = [
        part
        for key in ("anyOf", "oneOf", "allOf")
        if isinstance(schema.get(key), list)
        for part in schema[key]
    ]
    if str(schema.get("$ref")).startswith("#"):
        target: Any = root
        for step in schema["$ref"].split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        parts.append(target)
    for part in parts:
        yield from _branches(part, root, depth + 1)
