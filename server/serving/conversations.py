"""The owner of conversations: it resolves each request's, and finds or forgets one by its name.

The end users of one API key must never meet in a conversation.
"""

from collections import defaultdict
from dataclasses import replace

from warmline.server.backends.inbox import Inbox
from warmline.server.backends.local import LocalBackend
from warmline.server.history import Filed, Hashes, TurnIndex
from warmline.server.inspector.records import Records
from warmline.server.reply import End
from warmline.server.serving.fork_points import ForkPoint, ForkPoints
from warmline.server.serving.names import Names
from warmline.server.serving.saved import SavedTurn, SavedTurns
from warmline.server.serving.steering import Inboxes
from warmline.server.threads import TenantThreads
from warmline.server.turn import Conversation, RequestError, Turn
from warmline.server.users import EndUser


class Conversations:
    """All that is in memory of each conversation. For the event loop.

    A `user` is the end user that a route was asked for, or None if it was given none.
    """

    def __init__(self, local: LocalBackend, ledger_mb: int, points: ForkPoints, records: Records) -> None:
        self._local, self._points, self._records = local, points, records
        self.inboxes, self.names = Inboxes(), Names()
        self._indexes = defaultdict[str, TurnIndex](lambda: TurnIndex(ledger_mb))
        self._threads = TenantThreads()
        self._saved: SavedTurns | None = None

    def restore(self, saved: SavedTurns) -> None:
        """Takes in the turns of the last run, and saves all from now on. For before the first request."""
        self._saved = saved
        for tenant, turn in saved.read(lambda tenant: self._local.planner_of(tenant).ledger):
            planner, served = self._local.planner_of(tenant), turn.filed.served
            planner.ledger.add(served.run.lease, replace(turn.entry, computed=0))
            planner.agents.restore(turn.entry.head, turn.agent)
            self._indexes[tenant].file(turn.filed)
            if served.name:
                self.names.claim(tenant, served.name, turn.end_user)

    async def resolved(self, turn: Turn) -> tuple[Turn, Hashes]:
        """The turn with its conversation."""
        if turn.name:
            turn = replace(turn, name=self.names.claim(turn.tenant, turn.name, turn.end_user))
        return await self._threads.run(turn.tenant, self._indexes[turn.tenant].resolved, turn)

    def served(self, hashes: Hashes, conversation: Conversation, reply_id: str, end: End) -> None:
        """Later requests may continue this reply. `conversation` is as its last run left it."""
        ids = [reply_id, *(one for ending in end.endings for one in ending.issued)]
        replies = [ending.message for ending in end.endings]
        self._save(hashes.turn, self._indexes[hashes.turn.tenant].add(hashes, conversation, replies, ids))

    def _save(self, turn: Turn, filed: Filed) -> None:
        planner = self._saved and self._local.planner_of(turn.tenant)
        if self._saved and planner and (entry := planner.ledger.get(filed.served.run)):
            user = turn.end_user
            self._saved.add(
                turn.tenant,
                filed.served.conversation,
                turn.is_side,
                lambda: SavedTurn(filed, entry, planner.agents.of(entry.head), user),
            )

    def reached(self, turn: Turn, point: ForkPoint) -> None:
        """Forks start from here now, unless a side request would take an agent's place."""
        known = self._points.get(turn.tenant, point.turn.conversation.id)
        if not (known and known.is_agent and turn.is_side):
            self._points.add(point)

    def find(self, tenant: str, name: str, user: EndUser | None) -> str:
        """The id of the conversation or the reply that a route means. It is empty for another user's."""
        found = self.names.find(tenant, name, user) or ""
        known = self.inboxes.find(tenant, found) or self._points.get(tenant, found)
        return "" if known and not EndUser.meant(user, [known.turn.end_user]) else found

    def fork_point(self, tenant: str, name: str, user: EndUser | None) -> ForkPoint:
        self.names.check_unshared(tenant, found := self.find(tenant, name, user))
        if (point := self._points.get(tenant, found)) is None:
            raise RequestError(
                f"no turn of a conversation {name[:80]!r} is known. Send one first.", status=404
            )
        return point

    def inbox(self, tenant: str, name: str, user: EndUser | None) -> Inbox:
        self.names.check_unshared(tenant, found := self.find(tenant, name, user))
        if (inbox := self.inboxes.find(tenant, found)) is None:
            status = 409 if self._points.get(tenant, found) else 404
            raise RequestError(f"no reply is running for {name[:80]!r}", status=status)
        return inbox

    def check_idle(self, tenant: str, conversation: str) -> None:
        if self.inboxes.find(tenant, conversation):
            raise RequestError(f"a reply is running for {conversation[:80]!r}", status=409)

    async def forget(self, tenant: str, conversation: str) -> bool:
        """All that is in memory, and its leases. False if nothing was known of it."""
        self.names.forget(tenant, conversation)
        was_shown = self._records.forget(tenant, conversation)
        return await self._forget_prompts(tenant, conversation) or was_shown

    async def forget_all(self, tenant: str, name: str) -> None:
        """Of every end user who has used the name."""
        for conversation in self.names.all_of(tenant, name):
            await self.forget(tenant, conversation)

    def hide(self, tenant: str, name: str) -> None:
        """A part of its history is deleted. The inspector loses its text, and no fork begins with that."""
        for conversation in self.names.all_of(tenant, name):
            self._records.hide_from(tenant, conversation, "")
            self._points.forget(tenant, conversation)

    async def doubt(self, tenant: str, conversation: str) -> None:
        """Its client has gone, so it may be over."""
        if not self.inboxes.find(tenant, conversation):
            await self._local.doubt(tenant, conversation)

    async def forget_reply(self, tenant: str, conversation: str, reply_id: str, has_later: bool) -> None:
        """A conversation that has gone on from the reply keeps its cache."""
        self._records.hide_from(tenant, conversation, reply_id)
        if not (has_later or self.inboxes.find(tenant, conversation)):
            await self._forget_prompts(tenant, conversation)

    async def _forget_prompts(self, tenant: str, conversation: str) -> bool:
        had_point = self._points.forget(tenant, conversation)
        was_indexed = await self._threads.run(tenant, self._indexes[tenant].forget, conversation)
        if self._saved:
            await self._threads.run(tenant, self._saved.forget, tenant, conversation)
        return await self._local.forget(tenant, conversation) or had_point or was_indexed
