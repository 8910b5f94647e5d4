"""The server's own tools, as the model sees them and as their arguments are checked."""

from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, Field

from warmline.server.shapes import closed_object
from warmline.server.turn import Json, Tool

MAX_FORKS = 64


class Read(BaseModel):
    """The arguments of `store_read`."""

    name: str
    line: int = Field(default=1, ge=0)
    lines: int | None = Field(default=None, ge=1)
    column: int = Field(default=1, ge=0)


class Match(BaseModel):
    """The arguments of `store_grep` and `store_glob`."""

    pattern: str
    name: str = "*"


class Search(BaseModel):
    """The arguments of `store_search`."""

    query: str
    hits: int = Field(default=5, ge=1, le=50)


class Write(BaseModel):
    """The arguments of `store_write`."""

    path: str
    text: str
    append: bool = False


class Remember(BaseModel):
    """The arguments of `store_remember`."""

    fact: str = Field(pattern=r"\S")


class Fork(BaseModel):
    """The arguments of `fork_tasks`."""

    tasks: list[str] = Field(min_length=1, max_length=MAX_FORKS)
    context: Literal["shared", "fresh"] = "shared"


def _tool(name: str, description: str, required: int = 1, /, **properties: Json) -> Tool:
    return Tool(name, description, closed_object(properties) | {"required": list(properties)[:required]})


_TEXT: Json = {"type": "string"}
_SHORT: Json = {"type": "string", "maxLength": 500}
_NUMBER: Json = {"type": "integer"}

READ = _tool(
    "store_read",
    "Read text that was moved out of this conversation. name is its stored:... reference or its path.",
    name=_SHORT,
    line=_NUMBER,
    lines=_NUMBER,
    column=_NUMBER,
)
GREP = _tool(
    "store_grep",
    "Search all text that was moved out of this conversation for a word or a regular expression.",
    pattern=_SHORT,
    name=_SHORT,
)
GLOB = _tool("store_glob", "List the moved texts whose paths match a pattern such as *.py.", pattern=_SHORT)
SEARCH = _tool(
    "store_search", "Find the passages of the workspace that best fit some words.", query=_SHORT, hits=_NUMBER
)
WRITE = _tool(
    "store_write",
    "Write text to a file of the workspace. With append, add it to the file's end.",
    2,
    path=_SHORT,
    text=_TEXT,
    append={"type": "boolean"},
)
REMEMBER = _tool("store_remember", "Add a fact to your memory, for all later conversations.", fact=_SHORT)
FORK = _tool(
    "fork_tasks",
    "Have copies of you do tasks at once, and get only their results. A shared copy knows this conversation, "
    "and a fresh one knows only its task.",
    tasks={"type": "array", "items": _TEXT, "minItems": 1, "maxItems": 10},
    context={"enum": ["shared", "fresh"]},
)

FOR_STORE = (READ, GREP, GLOB)
FOR_WORKSPACE = (
    replace(
        READ, description="Read a file of the workspace by its path, or a text by its stored:... reference."
    ),
    replace(GREP, description="Search the workspace and all hidden text for a word or a regular expression."),
    replace(GLOB, description="List the files and hidden texts whose paths match a pattern such as *.py."),
    SEARCH,
)
FOR_WRITING = (WRITE, REMEMBER)
NAMES = frozenset(tool.name for tool in (*FOR_WORKSPACE, *FOR_WRITING, FORK))
