"""Which earlier turns a request may continue, and which of them is its own conversation's last."""

from collections.abc import Callable
from dataclasses import dataclass

from warmline.server.planner.agents import are_alike
from warmline.server.planner.ledger import Entry, Ledger, Lineage
from warmline.server.planner.match import Match


@dataclass(frozen=True)
class Kin:
    """The turns that a request resembles, likeliest first."""

    latest: list[Match]  # that it follows with nothing between
    own: list[Match]  # that seem to be of its conversation, however far it has strayed from them
    parent: Entry | None  # whose history it begins with, to the letter

    def around(self, source: Match | None) -> tuple[Entry | None, Entry | None]:
        """For a prompt made from `source`: the turn that it continues, and its conversation's last."""
        first, own = source or next(iter(self.own), None), [one.entry for one in self.own]
        if not (first and first.goes_on):
            return self.parent, next(iter(own), None)
        is_last = first.entry in own and any(one.entry is first.entry for one in self.latest)
        return first.entry, first.entry if is_last else next(iter(own), None)


def kin_of(ledger: Ledger, lineage: Lineage, match: Callable[[Entry], Match]) -> Kin:
    parents = [*map(match, ledger.parents(lineage))]
    parent = parents[0].entry if parents else None
    own, shared = [one for one in parents if _is_own(one)], parent.length if parent else 0
    if parent and shared in (lineage.last_reply, len(lineage.history)):
        return Kin(parents, own, parent)
    traced = ledger.traced(lineage, shared)
    found = (match(entry) for entry in dict.fromkeys([*traced, *ledger.near(lineage)]))
    others = [one for one in found if not one.is_exact and _is_own(one, one.entry in traced)]
    # A window that slides resembles an older turn of its own.
    longest = max((one.entry.length for one in others if one.entry in traced), default=0)
    others = [one for one in others if one.entry in traced or one.entry.length >= longest]
    others.sort(key=lambda one: (not (one.goes_on and one.holds_state), one.distance if one.goes_on else 0))
    return Kin(others[:1] or parents, others + own, parent)


def _is_own(match: Match, is_traced: bool = True) -> bool:
    lineage, entry = match.lineage, match.entry
    turn, head, following = lineage.turn, entry.sent_head, lineage.following(entry)
    if lineage.is_new and not match.is_exact and not (head.tools or head.text == lineage.head.text):
        return False  # a request for a title is no conversation's last turn
    if lineage.proves(entry):
        return True
    is_answered = bool(following and following.meaning == entry.reply.meaning)
    if is_answered and match.is_exact:
        return True
    if turn.conversation and entry.client_id and turn.conversation != entry.client_id:
        return False
    is_named = bool(turn.conversation) and turn.conversation == entry.client_id
    if lineage.is_new and not is_named:  # many conversations begin with the same words
        return match.is_exact and head.text == lineage.head.text and head.toolset == lineage.head.toolset
    follows = match.is_exact and not (lineage.is_new or lineage.repeats(entry))
    if follows and (is_named or head.toolset == lineage.head.toolset):
        return True
    has_same_reply = any(one.role == "assistant" for one in match.shown[: match.edit])
    return (is_traced or is_named or is_answered or has_same_reply) and are_alike(head, lineage.head)
