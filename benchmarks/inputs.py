"""Reads the files that the benchmarks and `explain` are given."""

from pathlib import Path
from typing import Any, Literal, TypeVar
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, TypeAdapter, ValidationError, field_validator

M = TypeVar("M", bound=BaseModel)
Route = Literal["/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"]


class Recorded(BaseModel):
    """One line of a recording."""

    path: Route
    body: dict[str, Any]
    headers: dict[str, str] = Field(default_factory=dict)
    t: float | None = Field(default=None, ge=0, lt=1e10)  # when it was sent, in seconds from any start
    seconds: float = Field(default=0, ge=0, lt=1e10)  # until its reply ended
    output_tokens: int | None = Field(default=None, ge=0, le=1 << 20)
    tenant: str = ""
    conversation: str = ""
    line: int = 0

    @field_validator("path", mode="before")
    @classmethod
    def _without_query(cls, path: object) -> object:
        return urlsplit(path.strip()).path if isinstance(path, str) else path

    @field_validator("headers")
    @classmethod
    def _in_lower_case(cls, headers: dict[str, str]) -> dict[str, str]:
        return {name.lower(): value for name, value in headers.items()}


def read_recording(path: Path) -> list[Recorded]:
    """Raises ValueError with the file and the line."""
    requests = [one.model_copy(update={"line": number}) for number, one in read_lines(path, Recorded)]
    if not requests:
        raise ValueError(f"{path}: there is no request in it")
    return requests


def read_lines(path: Path, shape: type[M]) -> list[tuple[int, M]]:
    """JSON Lines, each with its number. Raises ValueError with the file and the line."""
    values = []
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    values.append((number, shape.model_validate_json(line)))
    except ValidationError as error:
        raise ValueError(f"{path}, line {number}: {_problem(error)}") from None
    except (OSError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None
    return values


def read_json(path: Path, shape: Any) -> Any:
    """Raises ValueError with the file and the place in it."""
    try:
        return TypeAdapter(shape).validate_json(path.read_text(encoding="utf-8-sig"))
    except ValidationError as error:
        raise ValueError(f"{path}: {_problem(error)}") from None
    except (OSError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def files_in(path: Path, *suffixes: str) -> list[Path]:
    if not path.exists():
        raise ValueError(f"{path}: there is no such file or folder")
    found = [path]
    if path.is_dir():
        found = [file for file in sorted(path.iterdir()) if file.suffix.lower() in suffixes]
    if not found:
        raise ValueError(f"{path}: there is no {' or '.join(suffixes)} file in it")
    return found


def _problem(error: ValidationError) -> str:
    first = error.errors()[0]
    place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
    return f"{place}: {first['msg']}".lstrip(".: ")
