"""What a client has changed in its history since the turn that it continues, and where it keeps state."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from warmline.kernels.lazy import cached_property
from warmline.server.memory import unchain
from warmline.server.planner.diff import units_of
from warmline.server.planner.floating import Rest
from warmline.server.planner.ledger import Entry
from warmline.server.planner.places import MAX_PLACES, Place, by_beginning, places_of
from warmline.server.planner.request import Request
from warmline.server.planner.revision import Revision
from warmline.server.planner.view import View
from warmline.server.rendering.parts import text_of
from warmline.server.turn import Message

HEAD = -1  # in place of a message's index


@dataclass(frozen=True)
class HistoryDiff:
    """A request beside its parent. Both are without the text that floats."""

    request: Request
    parent: Entry
    rest: Rest

    @cached_property
    def shown(self) -> list[Message]:
        """The parent's history, as it was rendered."""
        return unchain(self.parent.history)

    @cached_property
    def different(self) -> list[int]:
        """The messages that aren't as they were rendered, or that a note has amended."""
        pairs, amended = zip(self.shown, self.rest.history, strict=False), self.parent.view.messages
        return [
            at
            for at, (old, new) in enumerate(pairs)
            if old.identity != new.identity or old.media != new.media or at in amended
        ]

    @cached_property
    def edit(self) -> int:
        """The first message that is another than it was, not just in its words. Else as many as both have."""
        history = self.rest.history
        edited = (
            at
            for at in self.different
            if not self.shown[at].may_change or self.shown[at].outline != history[at].outline
        )
        return next(edited, min(self.parent.length, len(history)))

    def revisions(self, view: View, before: int) -> dict[int, Revision]:
        """Of the messages up to there whose words are not those that the view has told."""
        texts = (
            (at, view.messages.get(at, text_of([self.shown[at]])), text_of([self.rest.history[at]]))
            for at in self.different
            if at < before
        )
        revised = ((at, self.request.revision(old, new)) for at, old, new in texts if old != new)
        return {at: revision for at, revision in revised if revision.hunks}

    def may_note(self, revision: Revision, in_head: bool) -> bool:
        """A line that begins or ceases to float can make one that was withdrawn look replaced."""
        replaced = (unit.text for hunk in revision.replacing for unit in revision.own(hunk, "old"))
        return self.request.may_note(revision, in_head) and self._withdrawn.isdisjoint(replaced)

    @cached_property
    def _withdrawn(self) -> set[str]:
        """The lines that the client's own texts have lost, if any text floats."""
        parent, request = self.parent, self.request
        if not any(one.text for one in (*parent.view.floating.values(), *self.rest.floating.values())):
            return set()
        pairs = [(parent.head.text, request.head.text)] + [
            (text_of([parent.sent.get(at, self.shown[at])]), text_of([request.history[at]]))
            for at in {*self.different, *parent.sent}
            if at < self.edit
        ]
        revisions = [request.revision(old, new) for old, new in pairs if old != new]
        return {unit.text for one in revisions for hunk in one.withdrawing for unit in one.own(hunk, "old")}

    def is_state(self, at: int, revision: Revision) -> bool:
        """Whether a message holds a client's changing state, and was not simply edited.

        Before the first reply any words may be state. Later it takes a label to say so.
        """
        history = self.rest.history
        if self.parent.view.messages.get(at) == revision.new:  # a note has told it already
            return True
        if not self._goes_on:
            return False
        if self.has_moved(revision):
            return True
        is_named = all(map(revision.keeps_its_name, revision.blocks(revision.hunks)))
        if any(one.role == "assistant" for one in history[:at]):
            return is_named and revision.keeps_a_unit
        is_framed = revision.keeps_a_unit or (is_named and history[at + 1].role == "user")
        return is_framed and (is_named or not revision.is_rewrite)

    def has_moved(self, revision: Revision) -> bool:
        """Whether it only loses blocks that now stand in the newest question."""
        return all(self._destination(revision, hunk) for hunk in revision.hunks)

    def places(self, start: int) -> Iterator[Place]:
        """Where state has changed, in the head and the messages from `start` on."""
        request, parent = self.request, self.parent
        if not request.floats or request.turn.is_new or request.turn.aside:
            return
        if start == HEAD and parent.head.text != request.head.text:
            head = request.revision(parent.head.text, request.head.text)
            is_same_agent = parent.head.toolset == request.head.toolset and head.units[0].side == "both"
            yield from (
                self._places(head, head.replacing, True) if is_same_agent or not head.is_rewrite else ()
            )
        for at, revision in self.revisions(parent.view, self.edit).items():
            if at >= start and self.is_state(at, revision):
                moved = {
                    hunk: place for hunk in revision.hunks if (place := self._destination(revision, hunk))
                }
                yield from (place for hunk, place in moved.items() if request.covers(revision, hunk, False))
                yield from self._places(
                    revision, [one for one in revision.replacing if one not in moved], False
                )

    def _places(self, revision: Revision, hunks: Sequence[range], in_head: bool) -> Iterator[Place]:
        """A rule that is simply gone marks no place."""
        own = [block for block in revision.blocks(hunks) if self.request.covers(revision, block, in_head)]
        hunks = [hunk for hunk in hunks if any(hunk.start in block for block in own)]
        for block in revision.blocks(hunks, with_neighbours=in_head)[:MAX_PLACES]:
            if revision.side(block, "new") or revision.keeps_its_name(block):
                yield from places_of(revision, block, in_head)

    @cached_property
    def _goes_on(self) -> bool:
        """It has all the parent's messages, and a reply follows each change. A sliding window has not."""
        last = max(self.revisions(self.parent.view, self.edit), default=0)
        is_answered = any(one.role == "assistant" for one in self.rest.history[last:])
        return self.edit == self.parent.length and is_answered

    def _destination(self, revision: Revision, hunk: range) -> Place | None:
        if revision.side(hunk, "new") or len(revision.hunks) > MAX_PLACES:
            return None
        block = [unit._replace(side="both") for unit in revision.side(hunk, "old")]
        newest = [
            units_of(text_of([one])) for one in self.rest.history[self.parent.length :] if one.may_change
        ]
        for place in by_beginning([block], False):
            is_whole = [revision.olds[at] for at in place.find(revision.olds)] == block
            if is_whole and not place.find(revision.news) and any(map(place.find, newest)):
                return place
        return None
