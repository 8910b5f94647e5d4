"""A turn as the planner reads it."""

from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime

from warmline.kernels.lazy import cached_property
from warmline.server.config import PlannerSettings
from warmline.server.masking.policy import Mask
from warmline.server.planner.floating import Rest, lift
from warmline.server.planner.places import Place
from warmline.server.planner.revision import Revision
from warmline.server.planner.rewrites import Rewrite, Rewrites
from warmline.server.planner.view import Head
from warmline.server.turn import Message, Turn


@dataclass(frozen=True)
class Request:
    """A turn, and what may be done to it."""

    turn: Turn
    head: Head
    mask: Mask
    rewrites: Rewrites
    settings: PlannerSettings
    now: datetime
    _revisions: dict[tuple[str, str], Revision] = field(default_factory=dict)

    @property
    def history(self) -> tuple[Message, ...]:
        return self.turn.history

    @property
    def scope(self) -> tuple[str, ...]:
        return self.turn.model, self.rewrites.weights, self.turn.prefix, self.turn.briefing.workspace

    @property
    def is_proven(self) -> bool:
        return self.turn.conversation.is_proven

    @cached_property
    def is_loop(self) -> bool:
        return bool(self.turn.tools) or any(message.calls for message in self.history)

    @property
    def takes_notes(self) -> bool:
        return (Rewrite.LOOP_NOTE if self.is_loop else Rewrite.CHAT_NOTE) in self.rewrites

    @property
    def floats(self) -> bool:
        return (Rewrite.LOOP_FLOATING if self.is_loop else Rewrite.CHAT_FLOATING) in self.rewrites

    def covers(self, revision: Revision, block: range, in_head: bool) -> bool:
        """Whether notes and floating, where they are allowed, extend to this kind of text."""
        is_covered = Rewrite.RULES in self.rewrites or revision.is_value(block)
        return is_covered and (in_head or Rewrite.USER_TEXT in self.rewrites)

    def may_note(self, revision: Revision, in_head: bool) -> bool:
        """A note can add text, or with proof replace it. It can't take any away."""
        if not self.takes_notes or revision.withdrawing or (revision.replacing and not self.is_proven):
            return False
        return all(self.covers(revision, block, in_head) for block in revision.blocks(revision.hunks))

    def revision(self, old: str, new: str) -> Revision:
        """Several drafts may ask for the same."""
        if (old, new) not in self._revisions:
            self._revisions[old, new] = Revision(old, new)
        return self._revisions[old, new]

    def without(self, places: Collection[Place]) -> Rest:
        """What is declared volatile floats whatever was measured, since the user asked for it."""
        is_rewritten = self.turn.prefix in ("auto", "stable")
        patterns = [*self.settings.volatile, *self.turn.volatile] if is_rewritten else []
        return lift(self.head.system, self.history, places if self.floats else (), patterns)
