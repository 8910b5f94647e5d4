"""Questions of the Berkeley Function Calling Leaderboard, and a check of a call against their answers."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warmline.benchmarks.workloads import Json

_TYPES = {"dict": "object", "float": "number", "tuple": "array"}


@dataclass(frozen=True)
class Question:
    """A question of the benchmark, with its tools and its right call."""

    text: str
    tools: list[Json]  # as in Chat
    name: str  # of the tool to call
    accepted: Json  # for each argument, its right values; "" among them means that it may be left out

    def is_answered_by(self, name: str, arguments: Any) -> bool:
        return name == self.name and _fits(arguments, self.accepted)

    @property
    def example(self) -> Json:
        return dict(_example(self.accepted))


def read_questions(file: Path) -> list[Question]:
    """The answers are under the same name in possible_answer/. Raises ValueError."""
    try:
        answers = {
            row["id"]: row["ground_truth"][0] for row in _rows(file.parent / "possible_answer" / file.name)
        }
        return [
            Question(
                row["question"][0][-1]["content"],
                [as_tool(function) for function in row["function"]],
                *next(iter(answers[row["id"]].items())),
            )
            for row in _rows(file)
        ]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{file}: these are not BFCL's questions and answers: {error!r}") from None


def _rows(file: Path) -> list[Json]:
    return [json.loads(line) for line in file.read_text(encoding="utf-8-sig").split("\n") if line.strip()]


def as_tool(function: Json) -> Json:
    own = {"name": function["name"], "description": function["description"]}
    return {"type": "function", "function": own | {"parameters": _schema(function["parameters"])}}


def _schema(value: Any) -> Any:
    if isinstance(value, list):
        return [_schema(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _TYPES.get(item, item) if key == "type" and isinstance(item, str) else _schema(item)
        for key, item in value.items()
        if (key, item) != ("type", "any")
    }


def _fits(value: Any, right: Any) -> bool:
    """Like BFCL's own check, it ignores case, spaces and some punctuation in strings."""
    if isinstance(right, dict):
        return (
            isinstance(value, dict)
            and value.keys() <= right.keys()
            and all(
                any(_fits(value[key], one) for one in _listed(ways)) if key in value else "" in _listed(ways)
                for key, ways in right.items()
            )
        )
    if isinstance(right, list):
        return isinstance(value, list) and len(value) == len(right) and all(map(_fits, value, right))
    if isinstance(right, str) and isinstance(value, str):
        return re.sub(r"[ ,./_*^-]", "", value.lower()) == re.sub(r"[ ,./_*^-]", "", right.lower())
    return bool(value == right)


def _listed(ways: Any) -> list[Any]:
    return ways if isinstance(ways, list) else [ways]


def _example(right: Any) -> Any:
    if isinstance(right, list):
        return [_example(item) for item in right]
    if not isinstance(right, dict):
        return right
    given = {key: [way for way in _listed(ways) if way != ""] for key, ways in right.items()}
    return {key: _example(ways[0]) for key, ways in given.items() if ways}
