"""One comparison of a request with an earlier turn, over the head and the history alike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from warmline.kernels.lazy import cached_property
from warmline.server.planner.diff import Unit, units_of
from warmline.server.planner.floating import Lifted
from warmline.server.planner.ledger import Entry, Lineage
from warmline.server.planner.memory import unchain
from warmline.server.planner.parts import may_change, text_of
from warmline.server.planner.places import HEAD, LATEST, MAX_PLACES, Place, by_beginning, places_of
from warmline.server.planner.revision import Revision
from warmline.server.turn import Message


@dataclass(frozen=True)
class Match:
    """A request beside a turn that it may continue. Both are without the text that floats."""

    lineage: Lineage
    entry: Entry
    lifted: Lifted

    @cached_property
    def shown(self) -> list[Message]:
        """The entry's history, as it was rendered."""
        return unchain(self.entry.history)

    @cached_property
    def is_exact(self) -> bool:
        """The client's history begins with the very messages that it sent then."""
        return self.lineage.links[self.entry.length : self.entry.length + 1] == [self.entry.link]

    @cached_property
    def respelled(self) -> list[int]:
        """The messages before `edit` whose text is not that which was rendered."""
        return [at for at in self._different if at < self.edit]

    @cached_property
    def edit(self) -> int:
        """The first message that is another than it was, or the number that both have."""
        other = (at for at in self._different if not _may_become(self.shown[at], self.lifted.history[at]))
        return next(other, min(self.entry.length, len(self.lifted.history)))

    @cached_property
    def revisions(self) -> dict[int, Revision]:
        """What the client has changed in those since that turn."""
        told = ((at, self.entry.view.messages.get(at, text_of([self.shown[at]]))) for at in self.respelled)
        texts = ((at, old, text_of([self.lifted.history[at]])) for at, old in told)
        return {at: one for at, old, new in texts if old != new and (one := Revision(old, new)).hunks}

    @cached_property
    def goes_on(self) -> bool:
        """Whether it is that turn's retry or its successor. A window that slides is neither."""
        history, length = self.lifted.history, self.entry.length
        if self.edit < length:
            return False
        if len(history) == length:
            return not self.revisions or any(
                one.role == "assistant" for one in history[max(self.revisions) :]
            )
        later = [one.role == "assistant" for one in history[length:]]
        return self.is_exact or (later[0] and later == sorted(later, reverse=True))

    @cached_property
    def holds_state(self) -> bool:
        return all(self.is_state(at, revision) for at, revision in self.revisions.items())

    @property
    def distance(self) -> int:
        """The sentences of the history that differ."""
        return sum(len(hunk) for revision in self.revisions.values() for hunk in revision.hunks)

    @cached_property
    def kept(self) -> int:
        """How many messages can stay as they were rendered."""
        may_stay = self.goes_on and self._is_vouched
        edited = (
            at
            for at, revision in self.revisions.items()
            if not (self.goes_on and self.is_state(at, revision)) or (revision.replacing and not may_stay)
        )
        return next(edited, self.edit)

    @cached_property
    def is_proven(self) -> bool:
        """Whether text of that turn may stay. A header counts only as far as the history is the same."""
        if self.is_exact:
            return self.lineage.proves(self.entry)
        has_header = bool(self.entry.session) and self.entry.session == self.lineage.turn.session
        return self._is_vouched or (has_header and self.kept > 0)

    def gone(self, at: int = HEAD) -> set[str]:
        """The sentences that the client has withdrawn since that turn, with nothing in their place."""
        if (revision := self._head if at == HEAD else self.revisions.get(at)) is None:
            return set()
        hunks = (hunk for hunk in revision.withdrawing if at == HEAD or not self.has_moved(revision, hunk))
        return {unit.text for hunk in hunks for unit in revision.own(hunk, "old")}

    def is_state(self, at: int, revision: Revision) -> bool:
        """Whether a message holds a client's changing state, and was not simply edited.

        Before the first reply any words may be state. Later it takes a label to say so.
        """
        history = self.lifted.history
        if revision.hunks and all(self.has_moved(revision, hunk) for hunk in revision.hunks):
            return True
        is_named = all(map(revision.keeps_its_name, revision.blocks(revision.hunks)))
        if any(one.role == "assistant" for one in history[:at]):
            return is_named and revision.keeps_a_unit
        has_neighbour = history[at + 1 : at + 2] and history[at + 1].role == "user"
        is_framed = revision.keeps_a_unit or (is_named and has_neighbour)
        return bool(is_framed) and (is_named or not revision.is_rewrite)

    def has_moved(self, revision: Revision, hunk: range) -> bool:
        """Whether the hunk is a block that has left its message, and has come in one that is new."""
        return bool(self._destination(revision, hunk))

    def places(self, only_withdrawn: bool) -> Iterator[Place]:
        """Where text has changed since that turn."""
        if self.lineage.is_new or self.lineage.turn.aside:
            return
        told, head = self.entry.sent_head, self._head
        is_same_agent = told.toolset == self.lineage.head.toolset
        if not head.is_rewrite or (is_same_agent and head.units[0].side == "both"):
            yield from _places(head, head.withdrawing if only_withdrawn else head.replacing, HEAD)
        for at, revision in self.revisions.items() if self.goes_on else ():
            if not self.is_state(at, revision):
                return
            hunks = revision.withdrawing if only_withdrawn and self._is_vouched else revision.replacing
            moved = {hunk: place for hunk in hunks if (place := self._destination(revision, hunk))}
            yield from () if self._is_vouched else moved.values()
            # A first question that is also the latest may keep its state, or hand it on to the next.
            is_latest = not any(map(may_change, self.lifted.history[at + 1 :]))
            is_later = any(one.role == "assistant" for one in self.shown[:at])
            for message in {LATEST if is_latest else at, LATEST if is_latest and is_later else at}:
                yield from _places(revision, [one for one in hunks if one not in moved], message)

    @cached_property
    def _head(self) -> Revision:
        return Revision(text_of(self.entry.sent_head.system), text_of(self.lineage.head.system))

    @cached_property
    def _is_vouched(self) -> bool:
        """An id that the turn only inherited counts if the request has all of the turn's history."""
        is_whole = self.is_exact or (self.goes_on and len(self.lifted.history) > self.entry.length)
        return bool(self.lineage.vouched(self.entry) if is_whole else self.entry.ids & self.lineage.turn.ids)

    @cached_property
    def _different(self) -> list[int]:
        shown, history = self.shown, self.lifted.history
        size = min(len(shown), len(history))
        suspects = sorted({*self.entry.sent, *self.lifted.changed}) if self.is_exact else range(size)
        return [
            at
            for at in suspects
            if at < size
            and (
                at in self.entry.view.messages
                or (shown[at].identity, shown[at].media) != (history[at].identity, history[at].media)
            )
        ]

    def _destination(self, revision: Revision, hunk: range) -> Place | None:
        if revision.side(hunk, "new") or len(revision.hunks) > MAX_PLACES:
            return None
        block = [unit._replace(side="both") for unit in revision.side(hunk, "old")]
        for place in by_beginning([block], LATEST):
            is_whole = [revision.olds[at] for at in place.find(revision.olds)] == block
            if is_whole and not place.find(revision.news) and any(map(place.find, self._newest)):
                return place
        return None

    @cached_property
    def _newest(self) -> list[Sequence[Unit]]:
        later = self.lifted.history[self.entry.length :]
        return [units_of(text_of([message])) for message in later if may_change(message)]


def _may_become(old: Message, new: Message) -> bool:
    """Whether only the text differs, and in a kind of message that may hold state."""
    frames = ((one.role, one.name, [part.get("image_url", "") for part in one.media]) for one in (old, new))
    return may_change(old) and may_change(new) and next(frames) == next(frames)


def _places(revision: Revision, hunks: Sequence[range], message: int) -> Iterator[Place]:
    """A rule that is simply gone marks no place."""
    for block in revision.blocks(hunks, with_neighbours=message == HEAD)[:MAX_PLACES]:
        if revision.side(block, "new") or revision.keeps_its_name(block):
            yield from places_of(revision, block, message)
