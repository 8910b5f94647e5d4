"""The owner of conversations: whose a request is, its proofs of descent, its last lease, and forgetting.

The stores below it only match what it has settled, and each keeps its own lifetime. The end users of one
API key must never meet in a conversation.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from cachetools import LRUCache

from warmline.server.backends.inbox import Inbox
from warmline.server.backends.local import LocalBackend
from warmline.server.reply import End
from warmline.server.serving.fork_points import ForkPoint, ForkPoints
from warmline.server.serving.steering import Inboxes
from warmline.server.turn import LastRun, RequestError, Turn, digest

_NAMES, _IDS = 100_000, 200_000  # that are remembered


def is_side(turn: Turn) -> bool:
    """Whether it may be a side request, such as one for a title, which clients send under an agent's name."""
    return not turn.tools and len(turn.history) <= 1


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
        head, history = (digest(*(message.meaning for message in part)) for part in parts)
        return cls(head, length, history, bool(turn.tools), is_side(turn))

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


class _Origin(NamedTuple):
    """Whose an id is."""

    user: str
    conversation: str


class ConversationStore(Protocol):
    """Something that keeps a part of each conversation in memory."""

    def forget(self, tenant: str, conversation: str) -> bool:
        """False if it kept nothing."""


class SlowStore(ConversationStore, Protocol):
    """One that may keep it on a disk."""

    async def run(self, tenant: str, method: Callable[..., bool], *args: Any) -> bool: ...


class Conversations:
    """The names that clients gave their conversations, and the ids that we issued. For the event loop."""

    def __init__(self, local: LocalBackend, points: ForkPoints, *stores: ConversationStore) -> None:
        self._local, self._points, self.stores = local, points, [points, *stores]
        self.responses: SlowStore | None = None
        self.inboxes = Inboxes()
        self._claims: LRUCache[tuple[str, str], _Claim] = LRUCache(_NAMES)
        self._issued: LRUCache[tuple[str, str], _Origin] = LRUCache(_IDS)
        self._last: LRUCache[tuple[str, str], tuple[str, LastRun]] = LRUCache(_NAMES)  # with its end user

    def identified(self, turn: Turn) -> Turn:
        """The turn with its proofs of descent. A name that is another end user's gets a suffix."""
        name = turn.conversation
        if (claim := self._claims.get((turn.tenant, name))) and claim.user != turn.user:
            name = f"{name}~{digest(turn.user).hex()[:16]}"
        origins = {one: origin for one in turn.ids if (origin := self._issued.get((turn.tenant, one)))}
        newest = [*turn.cited, *(call.proof for message in turn.history for call in message.calls)][::-1]
        own = (
            origins[one].conversation for one in newest if one in origins and origins[one].user == turn.user
        )
        known = name or next(own, "")
        turn = replace(turn, conversation=name, issued=frozenset(origins))
        user, last = self._last.get((turn.tenant, known), ("", None))
        if last is None or user != turn.user or is_side(turn):
            return turn
        return replace(turn, new_id=turn.new_id if name else known, last_run=last)

    def claim(self, turn: Turn) -> None:
        """Notes that the turn is being served under its name."""
        if not turn.conversation:
            return
        claim = self._claims.setdefault((turn.tenant, turn.conversation), _Claim(turn.user))
        if not turn.cache_key or (claim.line and claim.line.has_tools and is_side(turn)):
            return
        if claim.line and not (claim.line.is_side and turn.tools):
            claim.is_shared |= not claim.line.leads_to(turn)
        claim.line = _Line.of(turn, len(turn.history))

    def ran(self, turn: Turn, reply_id: str, end: End, last: LastRun | None) -> None:
        """From now on the ids in this reply prove descent, and the next turn continues its lease."""
        assert end.report
        origin = _Origin(turn.user, end.report.conversation)
        for one in (reply_id, *(one for ending in end.endings for one in ending.issued)):
            self._issued[turn.tenant, one] = origin
        if last and not is_side(turn):
            self._last[turn.tenant, origin.conversation] = turn.user, replace(last, tokens=end.usage.prompt)

    def reached(self, turn: Turn, point: ForkPoint) -> None:
        """Forks start from here now, unless a side request would take an agent's place."""
        known = self._points.get(turn.tenant, point.conversation)
        if not (known and known.is_agent and is_side(turn)):
            self._points.add(point)

    def fork_point(self, tenant: str, name: str) -> ForkPoint:
        self._check_unshared(tenant, name)
        if (point := self._points.get(tenant, name)) is None:
            raise RequestError(
                f"no turn of a conversation {name[:80]!r} is known. Send one first.", status=404
            )
        return point

    def inbox(self, tenant: str, name: str) -> Inbox:
        self._check_unshared(tenant, name)
        if (inbox := self.inboxes.find(tenant, name)) is None:
            status = 409 if self._points.get(tenant, name) else 404
            raise RequestError(f"no reply is running for {name[:80]!r}", status=status)
        return inbox

    async def forget(self, tenant: str, conversation: str) -> bool:
        """All that is in memory, and its leases. False if nothing was known of it."""
        if self.inboxes.find(tenant, conversation):
            raise RequestError(f"a reply is running for {conversation[:80]!r}", status=409)
        self._claims.pop((tenant, conversation), None)
        self._last.pop((tenant, conversation), None)
        known = [store.forget(tenant, conversation) for store in self.stores]
        if self.responses:
            known.append(await self.responses.run(tenant, self.responses.forget, tenant, conversation))
        return await self._local.forget(tenant, conversation) or any(known)

    def _check_unshared(self, tenant: str, name: str) -> None:
        if (claim := self._claims.get((tenant, name))) and claim.is_shared:
            raise RequestError(
                f"several conversations have used the prompt_cache_key {name[:80]!r}, so it names none of "
                "them. Give each an x-session-id header of its own.",
                status=409,
            )
