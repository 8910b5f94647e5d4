"""What a history holds that no open model can use becomes text, since a client would only send it again."""

import re
from collections.abc import Iterator
from typing import Any

from warmline.server.turn import Json

_MARKS = re.compile(
    r"type|status|role|data|file_data|signature|fingerprint|caller|(?:.*_)?id|encrypted.*|.*cache.*"
)
_WORDS = ("text", "content", "refusal", "transcript")  # these say it all, and need no label
_BLOB = re.compile(r"\S{512}")


def as_text(block: Json) -> str:
    """Its words, if it has any, and else a short placeholder. It needs to know no kind of block."""
    kind, fields = str(block.get("type"))[:64], list(_fields(block, ""))
    if fields and all(key in _WORDS for key, _ in fields) and not kind.endswith(("_result", "_output")):
        return "\n".join(text for _, text in fields)
    lines = (text if key in _WORDS else f"{key}: {text}" for key, text in fields)
    return "\n".join([f"[{kind}]" if fields else left_out(kind), *lines])


def left_out(kind: str) -> str:
    return f"[{kind} left out: this model can't read it]"


def _fields(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from () if _MARKS.fullmatch(name) else _fields(inner, name)
    elif isinstance(value, list):
        for inner in value:
            yield from _fields(inner, key)
    elif value not in (None, "") and not (_BLOB.match(str(value)) and key not in _WORDS):
        yield key, str(value)
