"""Which files a mention means, and which files a file refers to."""

import posixpath
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import islice
from urllib.parse import unquote

from warmline.kernels.lazy import cached_property
from warmline.server.names import key_of

# Where a path can end in running text: not inside an ASCII word, or before more of a path.
_END = re.compile(r"(?![A-Za-z0-9_]|[./-][A-Za-z0-9_])")
_IMPORT = re.compile(
    r"^[ \t]*+(?:from[ \t]++([\w.]++)[ \t]++import[ \t]++(\([^)]{0,999}|.*)"
    r"|(?:import|use|mod)[ \t]++([\w.:, ]++)(?:;|#|$))",
    re.MULTILINE,
)
_PATH = re.compile(r"[\w./%-]++", re.ASCII)
_WIDE_PATH = re.compile(r"[\w./%-]++")
_PACKAGES = ("/__init__", "/index", "/mod")
_MOST_WORDS = 5000


class Index:
    """A workspace's paths, arranged to find the file that a text refers to."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = {key_of(path): path for path in paths}
        self._keys = sorted(self._paths)

    def mentioned(self, text: str, quoted: bool) -> list[str]:
        """The file or the folder that `text` begins with. Chinese has no space to end a path."""
        key = key_of(text).replace("\\", "/").removeprefix("./").lstrip("/")
        ends = [len(key)] if quoted else [match.start() for match in _END.finditer(key, 1)]
        for end in reversed(ends):
            name = key[:end]
            if name in self._paths:
                return [self._paths[name]]
            if name.endswith("/") or not any(map(str.isalnum, key[end:])):
                folder = name.rstrip("/")
                inside = self._keys[
                    bisect_left(self._keys, f"{folder}/") : bisect_left(self._keys, f"{folder}0")
                ]
                if inside:
                    return [self._paths[one] for one in inside]
            if "." in name and len(found := self._by_end.get(name, ())) == 1:
                return list(found)
        return []

    def referred(self, path: str, text: str) -> list[str]:
        """By an import, a link or a path, in the order of the text."""
        folder = posixpath.dirname(key_of(path))
        words = (
            unquote(word[0]).rstrip(".")
            for pattern in ((_PATH,) if text.isascii() else (_PATH, _WIDE_PATH))
            for word in pattern.finditer(text)
            if "." in word[0].rstrip(".") or "/" in word[0]
        )
        names = dict.fromkeys([*islice(_modules(text), _MOST_WORDS), *islice(words, _MOST_WORDS)])
        found = (self._resolved(folder, key_of(name)) for name in names)
        return [other for other in dict.fromkeys(found) if other and other != path]

    def _resolved(self, folder: str, name: str) -> str:
        near, rooted = posixpath.normpath(posixpath.join(folder, name)), name.lstrip("/")
        exact = self._paths.get(near) or self._paths.get(rooted)
        found = self._by_end.get(f"/{near}") or self._by_end.get(f"/{rooted}") or ()
        ends = self._by_end.get(rooted, ())
        return exact or next(iter(found), ends[0] if len(ends) == 1 else "")

    @cached_property
    def _by_end(self) -> dict[str, list[str]]:
        """Paths by their last parts, with and without the extension. A leading slash means all parts."""
        ends: dict[str, list[str]] = {}
        for key, path in self._paths.items():
            stem = posixpath.splitext(key)[0]
            for name in {key, stem, *(stem.removesuffix(package) for package in _PACKAGES)}:
                parts = name.split("/")
                for end in {f"/{name}", *("/".join(parts[-count:]) for count in range(1, 5))}:
                    ends.setdefault(end, []).append(path)
        return ends


def _modules(text: str) -> Iterator[str]:
    """The imports of Python, Java and Rust as paths. Other languages spell them as paths."""
    for source, members, plain in (match.groups("") for match in _IMPORT.finditer(text)):
        bare = source.lstrip(".")
        package = "../" * max(len(source) - len(bare) - 1, 0) + (bare.replace(".", "/") or ".")
        if source:
            yield from (package, *(f"{package}/{member}" for member in re.findall(r"\w+", members)))
        yield from re.findall(r"[\w/]+", re.sub(r"\.|::", "/", plain.replace("crate::", "")))
