"""Whose conversation a request belongs to. The end users of one API key must not meet in one."""

from dataclasses import dataclass, replace

from cachetools import LRUCache

from warmline.server.reply import End
from warmline.server.turn import Refusal, Turn, digest

_NAMES, _IDS = 100_000, 200_000  # that are remembered


@dataclass(frozen=True)
class _Line:
    """The latest request under a `prompt_cache_key`, as hashes."""

    head: bytes
    length: int
    history: bytes
    has_tools: bool

    @classmethod
    def of(cls, turn: Turn, length: int) -> "_Line":
        parts = turn.head, turn.history[:length]
        head, history = (digest(*(message.meaning for message in part)) for part in parts)
        return cls(head, length, history, bool(turn.tools))

    @property
    def may_be_side(self) -> bool:
        return not self.has_tools and self.length <= 1

    def leads_to(self, turn: Turn) -> bool:
        """Whether the request repeats this one or goes on from it."""
        same = _Line.of(turn, self.length)
        return same.history == self.history and (len(turn.history) > self.length or same.head == self.head)


@dataclass
class _Claim:
    """Who uses a name."""

    user: str
    line: _Line | None = None
    is_shared: bool = False


class Identities:
    """The names that clients gave their conversations, and the ids that we issued. For the event loop."""

    def __init__(self) -> None:
        self._claims: LRUCache[tuple[str, str], _Claim] = LRUCache(_NAMES)
        self._issued: LRUCache[tuple[str, str], bool] = LRUCache(_IDS)

    def identified(self, turn: Turn) -> Turn:
        """The turn with the ids that we issued. A name that is another end user's gets a suffix."""
        name = turn.conversation
        if (claim := self._claims.get((turn.tenant, name))) and claim.user != turn.user:
            name = f"{name}~{digest(turn.user).hex()[:16]}"
        issued = frozenset(one for one in turn.ids if self._issued.get((turn.tenant, one)))
        return replace(turn, conversation=name, issued=issued)

    def claim(self, turn: Turn) -> None:
        """Notes that the turn is being served under its name."""
        if not turn.conversation:
            return
        claim = self._claims.setdefault((turn.tenant, turn.conversation), _Claim(turn.user))
        if not turn.cache_key:
            return
        known, line = claim.line, _Line.of(turn, len(turn.history))
        if known and known.has_tools and line.may_be_side:
            return
        if known and not (known.may_be_side and line.has_tools):
            claim.is_shared |= not known.leads_to(turn)
        claim.line = line

    def issue(self, tenant: str, reply_id: str, end: End) -> None:
        for one in (reply_id, *(one for ending in end.endings for one in ending.issued)):
            self._issued[tenant, one] = True

    def check_unshared(self, tenant: str, name: str) -> None:
        """For the routes that act on a conversation by its name alone."""
        if (claim := self._claims.get((tenant, name))) and claim.is_shared:
            raise Refusal(
                f"several conversations have used the prompt_cache_key {name[:80]!r}, so it names none of "
                "them. Give each an x-session-id header of its own.",
                status=409,
            )

    def forget(self, tenant: str, name: str) -> None:
        self._claims.pop((tenant, name), None)
