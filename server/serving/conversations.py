"""The owner of conversations: it resolves each request's, and finds or forgets one by its name.

The end users of one API key must never meet in a conversation.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from cachetools import LRUCache

from warmline.server.backends.inbox import Inbox
from warmline.server.backends.local import LocalBackend
from warmline.server.history import Hashes, TurnIndex
from warmline.server.reply import End
from warmline.server.serving.fork_points import ForkPoint, ForkPoints
from warmline.server.serving.steering import Inboxes
from warmline.server.threads import TenantThreads
from warmline.server.turn import Conversation, RequestError, Turn, digest

_NAMES = 100_000  # that are remembered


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
        return cls(head, length, history, bool(turn.tools), turn.is_side)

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


class ConversationStore(Protocol):
    """Something that keeps a part of each conversation in memory."""

    def forget(self, tenant: str, conversation: str) -> bool:
        """False if it kept nothing."""


class SlowStore(ConversationStore, Protocol):
    """One that may keep it on a disk."""

    async def run(self, tenant: str, method: Callable[..., bool], *args: Any) -> bool: ...


class Conversations:
    """The names that clients gave their conversations, and the turns that were served. For the event loop."""

    def __init__(
        self, local: LocalBackend, ledger_mb: int, points: ForkPoints, *stores: ConversationStore
    ) -> None:
        self._local, self._points, self.stores = local, points, [points, *stores]
        self.responses: SlowStore | None = None
        self.inboxes = Inboxes()
        self._claims: LRUCache[tuple[str, str], _Claim] = LRUCache(_NAMES)
        self._indexes = defaultdict[str, TurnIndex](lambda: TurnIndex(ledger_mb))
        self._threads = TenantThreads()

    async def resolved(self, turn: Turn) -> tuple[Turn, Hashes]:
        """The turn with its conversation. A name that is another end user's gets a suffix."""
        if (claim := self._claims.get((turn.tenant, turn.name))) and claim.user != turn.user:
            turn = replace(turn, name=f"{turn.name}~{digest(turn.user).hex()[:16]}")
        return await self._threads.run(turn.tenant, self._indexes[turn.tenant].resolved, turn)

    def claim(self, turn: Turn) -> None:
        """Notes that the turn is being served under its name."""
        if not turn.name:
            return
        claim = self._claims.setdefault((turn.tenant, turn.name), _Claim(turn.user))
        if not turn.cache_key or (claim.line and claim.line.has_tools and turn.is_side):
            return
        if claim.line and not (claim.line.is_side and turn.tools):
            claim.is_shared |= not claim.line.leads_to(turn)
        claim.line = _Line.of(turn, len(turn.history))

    def served(self, hashes: Hashes, conversation: Conversation, reply_id: str, end: End) -> None:
        """Later requests may continue this reply. `conversation` is as its last run left it."""
        ids = [reply_id, *(one for ending in end.endings for one in ending.issued)]
        replies, tenant = [ending.message for ending in end.endings], hashes.turn.tenant
        self._threads.of(tenant).submit(self._indexes[tenant].add, hashes, conversation, replies, ids)

    def reached(self, turn: Turn, point: ForkPoint) -> None:
        """Forks start from here now, unless a side request would take an agent's place."""
        known = self._points.get(turn.tenant, point.turn.conversation.id)
        if not (known and known.is_agent and turn.is_side):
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
        known = [store.forget(tenant, conversation) for store in self.stores]
        known.append(await self._threads.run(tenant, self._indexes[tenant].forget, conversation))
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
