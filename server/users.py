"""End users. What is found by a name, or written by the model, is the end user's whose request made it."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

# Claude Code puts its session into `metadata.user_id`, at the end or as a member of a JSON object.
_SESSION = re.compile(r'(?<=_account_)([0-9a-f-]*)_session_[0-9a-f-]{36}$|("session_id"): ?"[0-9a-f-]{36}"')


@dataclass(frozen=True)
class EndUser:
    """Whom a request is for, within its tenant. A request that names nobody has no `ids`."""

    ids: tuple[str, ...] = ()  # a hash of each, sorted

    @classmethod
    def of(cls, given: Iterable[Any]) -> "EndUser":
        texts = (one if isinstance(one, str) else json.dumps(one) for one in given if one not in (None, ""))
        return cls(tuple(sorted({_hash(_SESSION.sub(r"\1\2", text)) for text in texts})))

    @property
    def key(self) -> str:
        """It is part of the data folder's format. It is empty for nobody."""
        return _hash(" ".join(self.ids)) if self.ids else ""

    def suffixed(self, name: str) -> str:
        """The id of this user's conversation, if another has the name already."""
        return f"{name}~{_hash(self.key)[:16]}"

    @staticmethod
    def meant(asking: "EndUser | None", owners: "Iterable[EndUser]") -> "list[EndUser]":
        """The owners that a route's `user` may mean. With none given, it may mean any."""
        owners = list(owners)
        if asking is None:
            return owners
        if asking in owners:
            return [asking]
        return [one for one in owners if asking.ids and set(asking.ids) <= set(one.ids)]


NOBODY = EndUser()


def _hash(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:32]
