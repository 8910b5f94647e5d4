"""A workspace as one request sees it: the tenant's files, under those of the request's end user."""

from itertools import chain, zip_longest

from warmline.server.context.workspace.files import File, Hit, Workspace, Workspaces
from warmline.server.context.workspace.meanings import MEMORY
from warmline.server.names import as_text, key_of
from warmline.server.users import EndUser


class VisibleFiles:
    """What the model reads and writes. It writes only for the end user, if the request names one.

    Of two files with one path the newer is seen, but the memory is the tenant's and then the user's.
    """

    def __init__(self, workspaces: Workspaces, tenant: str, name: str, user: EndUser | None = None) -> None:
        self._shared, self._has_user = workspaces.get(tenant, name), bool(user and user.ids)
        self._own = workspaces.get(tenant, name, user) if self._has_user else self._shared
        self.name, self.settings = self._shared.name, workspaces.settings

    @property
    def exists(self) -> bool:
        return self._shared.exists

    def files(self) -> list[File]:
        by_age = sorted(
            (file for one in self._layers() for file in one.files()), key=lambda one: one.modified
        )
        return [file for _, file in sorted({key_of(file.path): file for file in by_age}.items())]

    def skills(self) -> list[tuple[str, str]]:
        """Each one's path and line."""
        found = (skill for one in self._layers() for skill in one.skills() if self._shows(one, skill[0]))
        return sorted(found, key=lambda skill: key_of(skill[0]))

    def text(self, path: str) -> str:
        *first, last = (one.text(path) for one in self._layers() if self._shows(one, path))
        return "".join(text.removesuffix("\n") + "\n" for text in first if text) + last

    def search(self, question: str, most: int) -> list[Hit]:
        """Ranks in two indexes can't be compared, so they take turns."""
        ranked = [
            [hit for hit in one.search(question, most) if self._shows(one, hit.path)]
            for one in self._layers()
        ]
        return [hit for hit in chain(*zip_longest(*ranked)) if hit][:most]

    def write(self, path: str, text: str, append: bool) -> tuple[File, bool]:
        """Also says if it replaced a text. A file keeps its spelling and, in appending, its line ends."""
        with self._own.locked():
            base = [one for one in self._layers() if self._shows(one, path)][-1]
            known, before = base.file(path), base.get(path) or b""
            body, appends = text.encode(), append and bool(as_text(before))
            if appends:
                added = ("" if as_text(before).endswith("\n") else "\n") + as_text(body)
                body = before + added.replace("\n", "\r\n" if b"\r\n" in before else "\n").encode()
            keeps_earlier = not appends or base is not self._own
            file = self._own.put(known.path if known else path, body, keeps_earlier)
        return file, bool(known) and not append and body != before

    def _layers(self) -> list[Workspace]:
        return [self._shared, self._own] if self._has_user else [self._shared]

    def _shows(self, layer: Workspace, path: str) -> bool:
        if not self._has_user or key_of(path) == key_of(MEMORY):
            return True
        shared = (own := self._own.file(path)) and self._shared.file(path)
        is_own = bool(own and not (shared and shared.modified > own.modified))
        return is_own == (layer is self._own)
