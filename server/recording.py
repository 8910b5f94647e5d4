"""Recorded traffic: one request a line, as JSON with the fields of `Recorded`."""

from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, ValidationError, field_validator

from warmline.server.config import describe
from warmline.server.turn import Json

# The others may hold keys.
KEPT_HEADERS = {
    *("x-session-id", "session-id", "thread-id", "x-claude-code-session-id", "x-claude-code-agent-id"),
    *("anthropic-version", "anthropic-beta"),
}

Route = Literal["/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"]


class Recorded(BaseModel):
    path: Route
    body: Json
    headers: dict[str, str] = Field(default_factory=dict)
    t: float | None = Field(default=None, ge=0, lt=1e10)  # when it was sent, in seconds from any start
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
    requests = []
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    requests.append(Recorded.model_validate_json(line).model_copy(update={"line": number}))
    except ValidationError as error:
        raise ValueError(f"{path}, line {number}: {describe(error)}") from None
    except (OSError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None
    if not requests:
        raise ValueError(f"{path}: there is no request in it")
    return requests
