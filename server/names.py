"""What may be a workspace's name, a file's path and a file's text."""

import re
import unicodedata

from warmline.server.turn import RequestError

MAX_FILE_BYTES = 1 << 20
MAX_PATH_BYTES = 512

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\\\u2028\u2029\ud800-\udfff]")


def checked_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise RequestError(
            f"the workspace name {name[:80]!r} must be 1 to 64 letters, digits, dots, hyphens or "
            "underscores, and begin with a letter or a digit",
            "workspace",
        )
    return name.lower()


def key_of(path: str) -> str:
    """Paths that macOS or Windows takes for one file have one key."""
    return unicodedata.normalize("NFC", path.casefold())


def checked_path(path: str) -> str:
    """Paths are only keys on the server, but `pull` makes files of them."""
    parts = path.split("/")
    if _UNSAFE.search(path):
        problem = "has a backslash or a control character"
    elif {"", ".", ".."}.intersection(parts) or re.match(r"[A-Za-z]:/", path):
        problem = "must be relative to the workspace, with no empty, '.' or '..' part"
    elif ".git" in map(key_of, parts):
        problem = "is in .git, where a pulled file could be run"
    elif len(path.encode()) > MAX_PATH_BYTES or any(len(part.encode()) > 255 for part in parts):
        problem = f"is longer than {MAX_PATH_BYTES} bytes, or than 255 in one part"
    else:
        return path
    raise RequestError(f"the path {path[:80]!r} {problem}", "path")


def checked_text(path: str, body: bytes, limit: int = MAX_FILE_BYTES) -> str:
    if len(body) > limit:
        raise RequestError(f"{path} is larger than its limit of {limit >> 10} KB", status=413)
    try:
        text = as_text(body)
    except UnicodeDecodeError as error:
        raise RequestError(f"{path} is not UTF-8 text: see byte {error.start}", status=415) from None
    if "\0" in text:
        raise RequestError(f"{path} is not UTF-8 text: it has a zero byte", status=415)
    return text


def as_text(body: bytes) -> str:
    """As the model sees it: the same whichever editor saved it."""
    return re.sub(r"\r\n?", "\n", body.decode("utf-8-sig"))
