"""Goes on from an earlier turn: keeps what it can of that prompt, and tells the model of the rest.

Notes are added in steps, each at a place in the history. Where a note can't do, or text has to go, the last
step is taken back and the request is compared with what the model had been told before it. So whatever
precedes the text that has to go stays as it was rendered.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from warmline.server.changes import Change, ChangeKind
from warmline.server.config import PlannerSettings
from warmline.server.masking.policy import Mask
from warmline.server.planner import briefing, notes
from warmline.server.planner.floating import Floating, Lifted
from warmline.server.planner.ledger import Lineage
from warmline.server.planner.match import Match
from warmline.server.planner.parts import text_of
from warmline.server.planner.revision import Revision
from warmline.server.planner.view import Annotator, Head, Note, View
from warmline.server.turn import Message

_MAX_STEPS = 8  # that are taken back one by one; then all of them are


@dataclass(frozen=True)
class Draft:
    """All that decides a prompt, and how much of an earlier one it keeps."""

    view: View
    view_before: View
    history: tuple[Message, ...]
    settled: int  # messages that stay as they were rendered
    changes: tuple[Change, ...] = ()  # that no note stands for


@dataclass(frozen=True)
class Drafter:
    """The maker of one request's drafts."""

    lineage: Lineage
    lifted: Lifted
    head: Head  # without what floats
    mask: Mask
    settings: PlannerSettings
    can_mask: bool
    dates: tuple[str, ...]
    count: Callable[[str], int]

    def opened(self, view: View, is_proven: bool = False) -> Draft | None:
        """From a view with no steps, and none of an earlier history."""
        annotator = self._annotator(0)
        told = self._told(view, annotator)
        if told is None or (told.private and not is_proven):
            return None
        return Draft(self._finished(view, told, annotator), view, self.lifted.history, 0)

    def resumed(self, match: Match, may_step_back: bool) -> Draft | None:
        """None if the head can't stay. Floating text is dropped whether or not it `may_step_back`."""
        entry, history, steps = match.entry, self.lifted.history, 0
        is_retry = len(history) == entry.length and match.kept == entry.length
        view = entry.view_before if is_retry else entry.view
        kept, shown = match.kept, match.shown[: match.kept]
        shown += self._spliced(match, kept) if kept < entry.length else []
        while True:
            view = view.rewound(min(kept, len(history) - (kept < entry.length)))
            annotator = self._annotator(min(kept, entry.settled) if is_retry else kept)
            blocked = self._blocking_float(view, match)
            is_latest = view.told is entry.sent_head and self.head is self.lineage.head
            if not blocked and (told := self._told(view, annotator, None if is_latest else match.gone)):
                told, changes, failed = self._with_messages(told, annotator, match, shown)
                if failed is not None and failed not in view.messages and may_step_back:
                    shown = shown[:failed] + (self._spliced(match, failed) if failed < kept else [])
                    kept = min(kept, failed)
                    continue
                if failed is None and (match.is_proven or not told.private):
                    done = self._finished(view, told, annotator)
                    if done.note_tokens > self.settings.note_tokens and done.note_tokens > view.note_tokens:
                        return None
                    return Draft(done, view, (*shown, *history[len(shown) :]), annotator.settled, changes)
            if view.before is None or not (blocked or may_step_back):
                return None
            steps += not blocked
            while view.before:
                kept, view = min(kept, view.position), view.before
                if steps <= _MAX_STEPS:
                    break
            shown = shown[:kept]

    def _spliced(self, match: Match, at: int) -> list[Message]:
        """The edited message, if it has to begin with its old words for the text before the edit to stay."""
        edit = match.revisions.get(at)
        if not (edit and at in match.entry.view.messages) or edit.is_rewrite:
            return []
        later = self.lifted.history[at : len(self.lifted.history) - self.lineage.turn.prefill]
        if match.shown[at].media or not any(one.role == "assistant" for one in later):
            return []
        return list(
            spliced(
                match.shown[at : at + 1],
                later[:1],
                match.gone(at) if match.is_proven else None,
                edit.ends_before(edit.hunks[0])[1],
            )
        )

    def _told(
        self, view: View, annotator: Annotator, gone: Callable[[], set[str]] | None = None
    ) -> View | None:
        """With notes on the head, the date and the workspace."""
        turn = self.lineage.turn
        told = annotator.instructions(view, self.head, gone)
        told = told and annotator.tools(told, self.head, self.can_mask)
        if told is None or (self.lineage.is_new and told.briefed != turn.briefing):
            return None
        told = annotator.dates(replace(told, told=self.head), self.dates)
        if not turn.aside or told.briefed != turn.briefing:
            told = briefing.updated(annotator, told, turn.briefing, self.lineage.history)
        return None if turn.prefix == "exact" and (told.notes or told.private) else told

    def _with_messages(
        self, view: View, annotator: Annotator, match: Match, shown: list[Message]
    ) -> tuple[View, tuple[Change, ...], int | None]:
        """With notes on earlier messages; the changes to list; and the first message that no note mends."""
        changes = []
        for at in (at for at in sorted({*match.respelled, len(shown) - 1}) if 0 <= at < len(shown)):
            message, old = self.lifted.history[at], view.messages.get(at, text_of([shown[at]]))
            if shown[at].identity == message.identity and at not in view.messages:
                continue
            changes.append(Change(ChangeKind.OLD_TEXT_KEPT, message.where))
            if old == (new := text_of([message])) or not (revision := Revision(old, new)).hunks:
                continue
            has_moved = all(match.has_moved(revision, hunk) for hunk in revision.hunks)
            is_allowed = self.lineage.turn.prefix == "stable" and (match.is_proven or not revision.replacing)
            if not is_allowed or (
                not has_moved and (revision.withdrawing or revision.holding(match.gone(at)))
            ):
                return view, (), at
            view = (
                view
                if has_moved
                else annotator.revised(view, revision, message.where, message.role == "user")
            )
            view = replace(view, messages={**view.messages, at: new}, private=view.private or has_moved)
        return view, tuple(changes[-1:]), None

    def _finished(self, before: View, view: View, annotator: Annotator) -> View:
        """The turn's notes are one step. Each floating text is another, so that it can go alone."""
        turn, view = self.lineage.turn, replace(view, places=self.lifted.places)
        if (
            turn.prefix == "stable"
            and not (turn.aside or self.mask.mode == "none" or self.mask.named)
            and view.known
        ):
            deferred = [tool.name for tool in turn.tools if tool.deferred]
            view = annotator.allowed(view, [tool.name for tool in self.mask.tools], deferred)
        if (view.notes, view.private, view.messages) != (before.notes, before.private, before.messages):
            view = replace(view, before=before, position=annotator.position)
        for is_head, floating in self._floating:
            if floating.text != (old := view.floating.get(is_head, Floating())).text:
                note = self._floated(floating, is_head, old, annotator)
                view = replace(
                    view,
                    notes=(*view.notes, note),
                    floating={**view.floating, is_head: floating},
                    private=view.private or bool(old.text),
                    before=view,
                    position=note.position,
                )
        return view

    def _floated(self, floating: Floating, is_head: bool, old: Floating, annotator: Annotator) -> Note:
        """It ends the newest question, if there is one. A copy that goes again takes no budget."""
        history, position = self.lifted.history, annotator.position
        joins = position < len(history) and history[position].role == "user"
        text = notes.values_note([floating.text], not is_head)
        replaced = (
            list(notes.replacements(Revision(old.text, floating.text))) if old.where == floating.where else []
        )
        if replaced:  # the old copy stays
            added = (text for _, text in notes.additions(Revision(old.text, floating.text)))
            text, joins = notes.values_note([*replaced, *added], not is_head), False
        elif joins:
            text, position = notes.reminder(floating.text) if is_head else floating.text, position + 1
        change = Change(ChangeKind.TEXT_FLOATED, floating.where)
        return Note(position, text, change, self.count(text) if old.text else 0, joins)

    def _blocking_float(self, view: View, match: Match) -> bool:
        """Whether floating text has an old copy that must go. One that is far back may stay, given proof."""
        for is_head, new in self._floating:
            if (old := view.floating.get(is_head, Floating())).text in ("", new.text):
                continue
            if not (match.is_proven and new.text):
                return True
            if view.note_tokens + len(new.text) // 2 > self.settings.note_tokens:
                return True
            has_moved = old.where != new.where and not is_head  # on to a new message
            behind = match.shown[view.floated_at(old.where) :]
            size = sum(len(one.text) + len(one.reasoning) + len(repr(one.calls)) for one in behind) // 4
            is_near = size < self.settings.refloat_tokens and not any(one.media for one in behind)
            if not has_moved and (is_near or Revision(old.text, new.text).withdrawing):
                return True
        return False

    @property
    def _floating(self) -> list[tuple[bool, Floating]]:
        return [(True, self.lifted.from_head), (False, self.lifted.from_history)]

    def _annotator(self, settled: int) -> Annotator:
        """Notes go before what the model must answer: a new question, or its call and the results.

        A small model that finds a note after a result answers the note, and never reports the result.
        """
        history = self.lineage.history
        position = call = len(history) - self.lineage.turn.prefill
        while call > settled and history[call - 1].role == "tool":
            call -= 1
        if position > settled and history[position - 1].role == "user":
            position -= 1
        elif settled < call < position and history[call - 1].calls and self.settings.notes == "before_call":
            return Annotator(call - 1, self.count, before_call=True, settled=settled)
        return Annotator(position, self.count, settled=settled)


def spliced(
    old: Sequence[Message], new: Sequence[Message], gone: set[str] | None, end: int = sys.maxsize
) -> tuple[Message, ...]:
    """The old words up to the first that can't stay, or that `new` changes past its character `end`.

    `gone` is what the client withdrew last, or None if there is no proof, so that no old word can stay.
    """
    for at, (was, now) in enumerate(zip(old, new, strict=False)):
        for index, (before, after) in enumerate(zip_longest(was.parts, now.parts, fillvalue="")):
            revision = Revision(before, after)
            late = (hunk for hunk in revision.hunks if revision.ends_before(hunk)[1] >= end)
            lost = revision.replacing if gone is None else [*revision.withdrawing, *revision.holding(gone)]
            if first := min([*lost, *late], key=lambda hunk: hunk.start, default=None):
                old_end, new_end = revision.ends_before(first)
                parts = *was.parts[:index], before[:old_end] + after[new_end:], *now.parts[index + 1 :]
                return (*old[:at], replace(now, parts=tuple(filter(None, parts))), *new[at + 1 :])
            end -= len(after) + 2
    return tuple(old[: len(new)])
