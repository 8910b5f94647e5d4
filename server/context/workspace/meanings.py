"""The files that have a meaning: memory, skills and the spec."""

import re

import yaml

from warmline.server.names import MAX_FILE_BYTES, key_of
from warmline.server.turn import RequestError

MEMORY = "MEMORY.md"
REQUIREMENTS, DESIGN, TASKS = SPEC = ("spec/requirements.md", "spec/design.md", "spec/tasks.md")
MAX_HEAD_BYTES = 64 << 10

_SKILL = re.compile(r"skills/[^/]+/skill\.md")
_FRONT = re.compile(r"\s*+---[ \t]*+\n((?:.*+\n)*?)---[ \t]*+(?:\n|\Z)")
_MAX_FRONT, _LINE = 8 << 10, 1024  # characters; the Agent Skills format allows a description that long


def size_limit(key: str) -> int:
    """These are in every prompt."""
    return MAX_HEAD_BYTES if key in map(key_of, (MEMORY, *SPEC)) else MAX_FILE_BYTES


def skill_line(path: str, text: str) -> str | None:
    """The front matter's description, else the first line of prose. None if the file is no skill."""
    if not _SKILL.fullmatch(key_of(path)):
        return None
    front = _FRONT.match(text)
    lines = [line for line in text[front.end() if front else 0 :].split("\n") if line.strip()]
    prose = (line for line in lines if not line.lstrip().startswith("#"))
    line = (front and _description(path, front[1])) or next(prose, "".join(lines[:1]).lstrip("# "))
    return " ".join(line.split())[:_LINE]


def _description(path: str, front: str) -> str:
    if len(front) > _MAX_FRONT:
        raise RequestError(f"{path}: the front matter is longer than {_MAX_FRONT} characters")
    try:
        fields = yaml.load(front, yaml.BaseLoader)  # builds only strings, lists and maps
    except (yaml.YAMLError, RecursionError) as error:
        # Many skills have a colon in an unquoted description, which YAML forbids and agents accept.
        if plain := re.search(r"(?im)^description:[ \t]+([^\s\"'|>\[{].*(?:\n[ \t]+\S.*)*)", front):
            return plain[1]
        raise RequestError(f"{path}: the front matter is not YAML: {' '.join(str(error).split())}") from None
    fields = {key.lower(): value for key, value in fields.items()} if isinstance(fields, dict) else {}
    if not isinstance(description := fields.get("description", ""), str):
        raise RequestError(f"{path}: the front matter's description must be text")
    return description
