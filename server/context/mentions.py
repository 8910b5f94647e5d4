"""Brings in the files that a user's message names with `@path`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from warmline.kernels.lazy import cached_property
from warmline.server.changes import Change, ChangeKind
from warmline.server.context.sizes import Sizes
from warmline.server.context.workspace.links import Index
from warmline.server.context.workspace.visible import VisibleFiles
from warmline.server.turn import Message

MAX_FILES, MAX_TOKENS = 20, 8000  # for one message
OPENING = "<workspace-files>"

_MENTION = re.compile(r'(?<![A-Za-z0-9_@/\\+-])@(?:"([^"\n]{1,512})"|(?=([^\s"]{1,512})))')
_MOST_MENTIONS = 2000  # that are looked up in one request
_FOOTER_SHARE, _LEAST_PART = 1 / 16, 100


class Mentions:
    """The `@file` mentions of one request, and the files that they attach."""

    def __init__(self, workspace: VisibleFiles, sizes: Sizes, window: int) -> None:
        self._workspace, self._sizes, self._window = workspace, sizes, window
        self._limit = min(MAX_TOKENS, window // 3)
        self.seen = 0  # mentions, even of files that aren't there
        self.changes: list[Change] = []

    def expanded(self, messages: Sequence[Message]) -> list[Message]:
        """The newest are served first, if all together would fill the window."""
        result, room = list(messages), self._window
        for index, message in reversed(list(enumerate(messages))):
            if message.role != "user" or message.change or not (paths := self._paths(message)):
                continue
            block = self._block(paths, self._limit if room > 0 else 0)
            room -= self._sizes.text(block)
            # The user's words come last, since a small model answers what it read last.
            media = message.media and ({"type": "text", "text": block}, *message.media)
            result[index] = replace(
                message, parts=(block, *message.parts), media=media, change=ChangeKind.FILES_ATTACHED
            )
        return result

    @cached_property
    def _index(self) -> Index:
        return Index(file.path for file in self._workspace.files())

    def _paths(self, message: Message) -> list[str]:
        paths: dict[str, None] = {}
        found = [
            match.groups() for match in islice(_MENTION.finditer(message.text), _MOST_MENTIONS - self.seen)
        ]
        self.seen += len(found)
        for quoted, bare in dict.fromkeys(found):
            meant = self._index.mentioned(quoted or bare, quoted is not None)
            paths |= dict.fromkeys(meant)
            if not meant and len(self.changes) < MAX_FILES and re.search(r"\w[./]\w", quoted or bare):
                self.changes.append(Change(ChangeKind.FILE_NOT_FOUND, quoted or bare))
        return list(paths)

    def _block(self, paths: Sequence[str], limit: int) -> str:
        """Whole files while they fit, and then the beginning of the first that didn't."""
        footer = max(int(_FOOTER_SHARE * self._limit), 40)
        room, shown = limit - 2 * footer - 20, dict[str, str]()
        texts = {path: self._workspace.text(path) for path in paths[: MAX_FILES if limit else 0]}
        for path, text in texts.items():
            if self._sizes.within(entry := _fenced(path, text), room) == entry:
                shown[path], room = entry, room - self._sizes.text(entry) - 1
        left_out = [path for path in paths if path not in shown]
        self.changes += [Change(ChangeKind.FILE_LEFT_OUT, path) for path in left_out[:MAX_FILES]]
        if left_out and left_out[0] in texts:
            path = left_out[0]
            room -= self._sizes.text(_fenced(path, "")) + 30
            if room > _LEAST_PART:
                part = self._sizes.within(texts[path], room)
                part = part[: part.rfind("\n") + 1] or part
                shown[path] = _fenced(
                    f"{path}, cut off; the rest begins in line {part.count(chr(10)) + 1}", part
                )
        related = [other for path in shown for other in self._index.referred(path, texts[path])]
        related = [path for path in dict.fromkeys(related) if path not in paths][: MAX_FILES - len(shown)]
        lists = {
            f"Left out, past the limit of {MAX_FILES} files and {self._limit} tokens": left_out,
            "Not shown, but these files refer to": related,
        }
        footers = [self._listed(title, names, footer) for title, names in lists.items() if names]
        return "\n".join([OPENING, *shown.values(), *footers, "</workspace-files>"])

    def _listed(self, title: str, paths: Sequence[str], tokens: int) -> str:
        for count in range(min(len(paths), MAX_FILES), -1, -1):
            rest = [f"{len(paths) - count} more"] if count < len(paths) else []
            if self._sizes.text(line := f"{title}: {', '.join([*paths[:count], *rest])}.") < tokens:
                break
        return line


def _fenced(title: str, text: str) -> str:
    """No file can close its own fence."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`{3,}", text))])
    return f"{title}:\n{fence}\n{text.removesuffix(chr(10))}\n{fence}"
