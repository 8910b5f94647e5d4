"""Decides what a prompt holds. Each change has one of three outcomes:

the old tokens serve       the same tools in another order, a respelled reply
text is shown near the end a note, or text that floats
a miss                     all before the change stays as it was rendered
"""

from dataclasses import dataclass, replace

from rapidfuzz.distance import Prefix

from warmline.server.changes import Change, ChangeKind
from warmline.server.planner import briefing, notes
from warmline.server.planner.agents import Agents, Layout
from warmline.server.planner.floating import Floating, Rest
from warmline.server.planner.history_diff import HEAD, HistoryDiff
from warmline.server.planner.ledger import Entry, Ledger, beginning_of
from warmline.server.planner.notes import NoteWriter
from warmline.server.planner.places import Place
from warmline.server.planner.request import Request
from warmline.server.planner.rewrites import Rewrite
from warmline.server.planner.view import Head, View
from warmline.server.rendering.script import Note
from warmline.server.turn import Message, Tool


@dataclass(frozen=True)
class Draft:
    """All that decides a prompt."""

    view: View
    history: tuple[Message, ...]  # as it is rendered
    kept: int  # of the parent's messages, which stay as they were. `HEAD` if its head doesn't either
    would_move: bool = False  # a part of the head, were that allowed


@dataclass(frozen=True)
class Drafter:
    """The maker of one request's drafts."""

    request: Request
    writer: NoteWriter
    ledger: Ledger
    agents: Agents
    dates: tuple[str, ...]  # that the template prints now
    learns: bool

    def draft(self, parent: Entry | None) -> Draft:
        """Where the client's state costs a miss, it floats from now on."""
        if parent is None:
            return self.afresh(None, frozenset())
        request, places = self.request, parent.view.places
        draft = self.resumed(diff := self.diff(parent, places))
        if draft is None or draft.kept == 0:
            # A beginning that comes back as it was once shown is still cached, unless more of it floats.
            earlier = parent.beginnings[:-1]
            for rest in (diff.rest, request.without(())) if earlier else ():
                if beginning_of(rest.system, rest.history) in earlier:
                    return self._opened(parent, rest)
        if learned := frozenset(diff.places(draft.kept if draft else HEAD)) - places:
            if self.learns:
                self.agents.learn(request.head, learned)
            draft = draft and self.resumed(self.diff(parent, places | learned))
        # What merely begins like the parent is a new conversation, which should have its agent's places.
        is_other = not request.is_proven and len(request.history) <= parent.length and diff.different
        if draft is None or (is_other and request.floats and self.agents.places(request.head) - places):
            return self.afresh(parent, places | learned)
        return draft

    def diff(self, parent: Entry, places: frozenset[Place]) -> HistoryDiff:
        return HistoryDiff(self.request, parent, self.request.without(places))

    def resumed(self, diff: HistoryDiff) -> Draft | None:
        """From the parent's prompt. None if its head can't stay."""
        request, rest, latest = self.request, diff.rest, diff.parent.view
        head = self._head(rest)
        # An older view may see a replacement in what the client has just withdrawn, so ask the latest too.
        if not self._may_amend(diff, latest.told, head):
            return None
        kept = self._kept(diff, latest, diff.edit)
        while True:
            view = latest.rewound(min(kept, self.writer.position))
            while view.before and self._must_drop_floating(view, diff):
                view = view.before
            if (still := self._kept(diff, view, kept)) == kept:
                break
            kept = still
        told = self._with_head(diff, view, head)
        if told is None or (request.turn.is_new and told.briefed != request.turn.briefing):
            return None
        for at, revision in diff.revisions(told, kept).items():
            message = rest.history[at]
            said = [] if diff.has_moved(revision) else self.writer.revised(revision, message)
            amended = {**told.messages, at: revision.new}
            told = told.step(self.writer.position, *said, private=bool(revision.replacing), messages=amended)
        told = self._finished(told, rest)
        is_over = told.note_tokens > max(request.settings.note_tokens, view.note_tokens)
        if is_over or (told.private and not request.is_proven):
            return None
        return Draft(told, (*diff.shown[:kept], *rest.history[kept:]), kept)

    def afresh(self, parent: Entry | None, places: frozenset[Place]) -> Draft:
        """With the request's own head. It begins like the parent's, for as long as the two are the same."""
        if self.request.floats:
            places |= self.agents.places(self.request.head)
        return self._opened(parent, self.request.without(places))

    def _opened(self, parent: Entry | None, rest: Rest) -> Draft:
        request, turn, head = self.request, self.request.turn, self._head(rest)
        layout = best = Layout(head.system, head.tools)
        if parent and (request.is_proven or not turn.is_new):
            best = _like(parent.view.rewound(HEAD), head)
        elif turn.prefix != "off":
            best = self.agents.arrange(request.head, head.system, self.learns and turn.is_new)
        layout = best if Rewrite.HEAD_MOVED in request.rewrites else layout
        system, moved = layout.split()
        change = Change(ChangeKind.VARYING_PART_MOVED, head.where)
        view = View(
            shown=self.ledger.head(system, layout.tools),
            told=head,
            known={tool.name: tool for tool in layout.tools},
            allowed=frozenset(tool.name for tool in head.tools),
            born=request.now,
            dates=self.dates,
            notes=(Note(0, moved, change),) if moved else (),
            moved=layout.spans,
        )
        view = self._finished(briefing.opened(view, turn.briefing), rest)
        return Draft(view, rest.history, HEAD, would_move=best.spans != layout.spans)

    def _kept(self, diff: HistoryDiff, view: View, most: int) -> int:
        """How many messages can stay as they were rendered."""
        request = self.request
        may_move = request.is_proven and request.takes_notes and Rewrite.USER_TEXT in request.rewrites
        for at, revision in diff.revisions(view, most).items():
            is_served = (may_move and diff.has_moved(revision)) or diff.may_note(revision, False)
            if not (is_served and diff.is_state(at, revision)):
                # What is withdrawn here may have an old copy in a message that it has moved on from.
                moved = [one for one in view.messages if one < at and revision.withdrawing]
                return min([at, *moved])
        return most

    def _may_amend(self, diff: HistoryDiff, told: Head, head: Head) -> bool:
        if head.text == told.text or head.names != told.names:
            return head.names == told.names
        revision = self.request.revision(told.text, head.text)
        return not revision.hunks or (bool(told.system) and diff.may_note(revision, True))

    def _with_head(self, diff: HistoryDiff, view: View, head: Head) -> View | None:
        """With notes on the instructions, the tools and the date. None if one of them takes a miss."""
        request, writer, rewrites = self.request, self.writer, self.request.rewrites
        new = [tool for tool in head.tools if view.known.get(tool.name, Tool("")).meaning != tool.meaning]
        removed = view.known.keys() - {tool.name for tool in head.tools}
        # Without tools in its head, the prompt lacks the template's words on how to call one.
        if new and not (view.shown.tools and Rewrite.TOOL_APPENDED in rewrites):
            return None
        if (removed and Rewrite.TOOL_MASKED not in rewrites) or not self._may_amend(diff, view.told, head):
            return None
        if self.dates != view.dates and not request.takes_notes:
            return None
        said, is_private = [], bool(removed) or any(tool.name in view.known for tool in new)
        if head.text != view.told.text:
            said += writer.revised(revision := request.revision(view.told.text, head.text), head.system[0])
            is_private |= bool(revision.replacing)
        if new:
            said.append(writer.note(notes.tools_note(new, (",", ":")), ChangeKind.TOOL_APPENDED, "tools"))
        if self.dates != view.dates:
            text = writer.values(f"Today's date: {date}" for date in self.dates)
            said.append(writer.note(text, ChangeKind.VALUE_APPENDED, "template"))
        if not said and is_private <= view.private:
            return replace(view, told=head)
        known, allowed = {tool.name: tool for tool in new}, view.allowed | {tool.name for tool in new}
        now = {"told": head, "known": {**view.known, **known}, "allowed": allowed, "dates": self.dates}
        return view.step(writer.position, *said, private=is_private, **now)

    def _finished(self, view: View, rest: Rest) -> View:
        """With the workspace, the tools that may be called, and last the text that floats."""
        turn, mask, writer = self.request.turn, self.request.mask, self.writer
        if not turn.aside or view.briefed != turn.briefing:
            view = briefing.updated(writer, view, turn)
        # Tools defined in mid-history are announced by the history itself.
        allowed, deferred = [one.name for one in mask.tools], [one.name for one in turn.tools if one.deferred]
        is_told = Rewrite.TOOL_MASKED in self.request.rewrites and view.known
        offered = frozenset(allowed).difference(deferred)
        if is_told and not (turn.aside or mask.mode == "none" or mask.named) and offered != view.allowed:
            text = notes.allowed_note(allowed, [*view.known, *deferred], writer.is_before_call)
            note = writer.note(text, ChangeKind.ALLOWED_TOOLS_APPENDED, "tools")
            view = view.step(writer.position, note, allowed=offered)
        for in_head, new in rest.floating.items():
            if new.text != (old := view.floating.get(in_head, Floating())).text:
                note = writer.floated(old, new, in_head)
                floating = {**view.floating, in_head: replace(new, position=note.position)}
                view = view.step(writer.position, note, private=bool(old.text), floating=floating)
        return replace(view, places=rest.places)

    def _must_drop_floating(self, view: View, diff: HistoryDiff) -> bool:
        """Whether floating text has an old copy that must go. One that is far back may stay, with a note."""
        request = self.request
        for in_head, new in diff.rest.floating.items():
            if (old := view.floating.get(in_head, Floating())).text in ("", new.text):
                continue
            has_room = view.note_tokens + len(new.text) // 2 <= request.settings.note_tokens
            if not (request.is_proven and request.takes_notes and new.text and has_room):
                return True
            if old.where == new.where or in_head:  # else it has moved on to a new message
                behind = diff.shown[old.position :]
                size = sum(len(one.text) + len(one.reasoning) + len(repr(one.calls)) for one in behind) // 4
                is_near = size < request.settings.refloat_tokens and not any(one.media for one in behind)
                if is_near or not diff.may_note(request.revision(old.text, new.text), in_head):
                    return True
        return False

    def _head(self, rest: Rest) -> Head:
        head = self.request.head
        return self.ledger.head(rest.system, head.tools) if rest.floating[True].text else head


def _like(first: View, head: Head) -> Layout:
    same = Prefix.similarity(*(one.system[0].text if one.system else "" for one in (first.told, head)))
    kept = [tool for tool in first.shown.tools if tool.meaning in head.toolset]
    tools = (*kept, *(tool for tool in head.tools if tool.meaning not in first.shown.toolset))
    return Layout(head.system, tools, tuple(span for span in first.moved if span.stop <= same))
