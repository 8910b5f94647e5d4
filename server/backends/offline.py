"""Plans one tenant's turns with no server around them, for the checks, the measuring and the commands."""

from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from secrets import token_hex

from warmline.server.history import Hashes, TurnIndex
from warmline.server.masking.policy import Mask
from warmline.server.planner.ledger import Written
from warmline.server.planner.plan import Plan
from warmline.server.planner.planner import Planner
from warmline.server.planner.rewrites import NONE, Rewrites
from warmline.server.rendering.results import paired
from warmline.server.turn import Message, Turn


@dataclass
class OfflinePlanner:
    """A planner with an index of its own. Each `record` is of the latest plan."""

    planner: Planner
    measured: Rewrites = NONE

    def __post_init__(self) -> None:
        self._index = TurnIndex(self.planner.settings.ledger_mb)
        self._latest: tuple[Hashes, Plan] | None = None

    def plan(self, turn: Turn, mask: Mask) -> Plan:
        turn, hashes = self._index.resolved(turn)
        self._latest = hashes, self.planner.plan(paired(turn), mask, self.measured)
        return self._latest[1]

    def record(
        self,
        reply: Message,
        generated: Sequence[int] = (),
        cached: int = 0,
        reply_id: str = "",
        issued: Collection[str] | None = None,
    ) -> str:
        """Returns the turn's lease, which by default is its reply's id too.

        `issued` are the calls' ids that count as proof, by default all.
        """
        assert self._latest
        (hashes, plan), lease, self._latest = self._latest, token_hex(8), None
        written = Written(reply, array("I", generated), bool(generated))
        self.planner.record(plan, lease, reply_id or lease, [written], cached)
        ids = [reply_id or lease, *([call.proof for call in reply.calls] if issued is None else issued)]
        self._index.add(hashes, hashes.turn.conversation.after(lease, len(plan.tokens)), [reply], ids)
        return lease
