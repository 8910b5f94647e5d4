"""The names that clients give their conversations. Two end users may choose the same one."""

from dataclasses import dataclass

from cachetools import LRUCache

from warmline.server.turn import Ambiguous, RequestError, Turn, digest
from warmline.server.users import EndUser

_CLAIMS = 100_000  # that are remembered
_USERS = 10_000  # of one name


@dataclass(frozen=True)
class _Line:
    """The latest request under a `prompt_cache_key`, as hashes."""

    head: bytes
    length: int
    history: bytes
    has_tools: bool
    is_side: bool

    @classmethod
    def of(cls, turn: Turn, length: int) -> "_Line":
        parts = turn.head, turn.history[:length]
        head, history = (digest(b"".join([message.meaning for message in part])) for part in parts)
        return cls(head, length, history, bool(turn.tools), turn.is_side)

    def leads_to(self, turn: Turn) -> bool:
        """Whether the request repeats this one or goes on from it."""
        same = _Line.of(turn, self.length)
        return same.history == self.history and (len(turn.history) > self.length or same.head == self.head)


@dataclass
class _Claim:
    """One end user's use of a name."""

    conversation: str  # its id
    line: _Line | None = None
    is_shared: bool = False


class Names:
    """Which conversation each name stands for, by tenant and end user. For the event loop."""

    def __init__(self) -> None:
        self._claims: LRUCache[tuple[str, str], dict[EndUser, _Claim]] = LRUCache(_CLAIMS, len)

    def claim(self, tenant: str, name: str, user: EndUser) -> str:
        """The conversation's id: the name itself for its first end user, and with a suffix for the others."""
        claims = self._claims.get((tenant, name), {})
        if user not in claims:
            own = self.claim(tenant, user.suffixed(name), user) if claims else name
            if len(claims) >= _USERS:
                del claims[next(one for one, claim in claims.items() if claim.conversation != name)]
            claims[user] = _Claim(own)
            self._claims[tenant, name] = claims
        return claims[user].conversation

    def note(self, turn: Turn) -> None:
        """Finds out whether several conversations use one `prompt_cache_key`."""
        claim = self._claims.get((turn.tenant, turn.name), {}).get(turn.end_user)
        if not (claim and turn.cache_key) or (claim.line and claim.line.has_tools and turn.is_side):
            return
        if claim.line and not (claim.line.is_side and turn.tools):
            claim.is_shared |= not claim.line.leads_to(turn)
        claim.line = _Line.of(turn, len(turn.history))

    def find(self, tenant: str, name: str, user: EndUser | None) -> str | None:
        """The id that a route means. None if only other end users have the name."""
        claims = self._claims.get((tenant, name), {})
        if len(owners := EndUser.meant(user, claims)) > 1:
            raise Ambiguous(name)
        return claims[owners[0]].conversation if owners else None if claims else name

    def all_of(self, tenant: str, name: str) -> set[str]:
        return {name, *(claim.conversation for claim in self._claims.get((tenant, name), {}).values())}

    def check_unshared(self, tenant: str, conversation: str) -> None:
        claims = self._claims.get((tenant, conversation), {}).values()
        if any(claim.is_shared for claim in claims if claim.conversation == conversation):
            raise RequestError(
                f"several conversations have used the prompt_cache_key {conversation[:80]!r}, so it names "
                "none of them. Give each an x-session-id header of its own.",
                status=409,
            )

    def forget(self, tenant: str, conversation: str) -> None:
        for name in {conversation, conversation.rpartition("~")[0]}:
            claims = self._claims.pop((tenant, name), {})
            if others := {user: one for user, one in claims.items() if one.conversation != conversation}:
                self._claims[tenant, name] = others
