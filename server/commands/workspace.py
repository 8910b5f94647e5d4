"""`warmline workspace`: copy a folder to a workspace, or back. Neither way deletes a file."""

import argparse
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from warmline.server.commands.client import Client, add_options, connected
from warmline.server.names import MAX_FILE_BYTES, checked_path, key_of
from warmline.server.turn import RequestError

_NOT_PUSHED = ("__pycache__", "node_modules")
_FILES_FAULTS = (400, 409, 413, 415)


def run(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="warmline workspace", description=__doc__, allow_abbrev=False)
    parser.add_argument("way", choices=["push", "pull"])
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument(
        "--force", action="store_true", help="also replace files that are newer than the copy"
    )
    parser.add_argument("--hidden", action="store_true", help="also push names that begin with a dot")
    parser.add_argument(
        "--user", action="append", default=[], help="that end user's own files, in place of the tenant's"
    )
    add_options(parser)
    args = parser.parse_args(argv)
    with connected(args, args.user) as client:
        files = client.files()
        if args.way == "push":
            if not args.folder.is_dir():
                raise RequestError(f"{args.folder} is not a folder")
            there = {key_of(file["path"]): file["modified"] for file in files}
            copies = (
                partial(_push, client, args.folder, path, there.get(key_of(path)), args.force)
                for path in _paths(args.folder, args.hidden)
            )
        elif not files:
            raise RequestError(f"there is no workspace {args.name!r}, or it is empty")
        else:
            copies = (
                partial(_pull, client, args.folder, file["path"], file["modified"], args.force)
                for file in files
            )
        counts = _each(copies)
    print(f"{counts['copied']} copied, {counts['same']} unchanged, {counts['failed']} not copied")
    if counts["failed"]:
        raise SystemExit(1)


def _each(copies: Iterable[Callable[[], str]]) -> Counter[str]:
    """One file's fault doesn't stop the others."""
    counts: Counter[str] = Counter()
    for copy in copies:
        try:
            counts[copy()] += 1
        except (RequestError, OSError) as error:
            if isinstance(error, RequestError) and error.status not in _FILES_FAULTS:
                raise
            print(f"warmline: {error}", file=sys.stderr)
            counts["failed"] += 1
    return counts


def _paths(folder: Path, hidden: bool) -> Iterator[str]:
    """Hidden files hold secrets more often than others."""

    def wanted(name: str) -> bool:
        return name not in (".git", *_NOT_PUSHED) and (hidden or not name.startswith("."))

    def fail(error: OSError) -> None:
        raise error

    for root, folders, names in os.walk(folder, onerror=fail):
        folders[:] = sorted(filter(wanted, folders))
        links = [name for name in folders if Path(root, name).is_symlink()]
        for name in sorted(filter(wanted, [*names, *links])):
            yield Path(root, name).relative_to(folder).as_posix()


def _push(client: Client, folder: Path, path: str, modified: float | None, force: bool) -> str:
    source = _inside(folder, path)
    if not source.is_file():
        raise RequestError(f"{path} is not a file")
    with source.open("rb") as file:
        body = file.read(MAX_FILE_BYTES + 1)  # enough for the server to refuse it
    if modified is not None:
        if client.get(path) == body:
            return "same"
        if modified > source.stat().st_mtime and not force:
            raise RequestError(f"{path} is newer in the workspace. Pull it first, or use --force.")
    client.put(path, body)
    return "copied"


def _pull(client: Client, folder: Path, path: str, modified: float, force: bool) -> str:
    target, body = _inside(folder, path), client.get(path)
    if target.exists():
        if target.read_bytes() == body:
            return "same"
        if target.stat().st_mtime > modified and not force:
            raise RequestError(f"{target} is newer than the workspace's. Push it first, or use --force.")
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(body)
    os.utime(target, (modified, modified))
    return "copied"


def _inside(folder: Path, path: str) -> Path:
    place = folder / checked_path(path)
    if not Path(os.path.realpath(place)).is_relative_to(os.path.realpath(folder)):
        raise RequestError(f"{path} leads out of {folder} through a link")
    return place
