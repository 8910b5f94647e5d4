"""Shapes of JSON that several layers make."""

from collections.abc import Mapping
from typing import Any

from warmline.server.turn import Json


def without(fields: Mapping[str, Any], *keys: str) -> Json:
    return {key: value for key, value in fields.items() if key not in keys}


def closed_object(properties: Json) -> Json:
    """The schema of an object that has exactly these."""
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    return schema | {"additionalProperties": False}


def json_format(name: str, schema: Json) -> Json:
    """A `response_format`."""
    return {"type": "json_schema", "json_schema": {"name": name, "schema": schema}}
