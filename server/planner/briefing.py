"""Tells the model of a workspace: at the end of the head at first, and in notes once it changes."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from warmline.server.changes import Change, ChangeKind
from warmline.server.planner.notes import NoteWriter
from warmline.server.planner.view import View
from warmline.server.rendering.script import Note
from warmline.server.turn import Briefing, Message, Turn

_SHORT = 1000  # characters; a section this short is said again whole


def opened(view: View, briefing: Briefing) -> View:
    """It follows the tools, so conversations with different memories still share the client's head."""
    note = Note(0, briefing.text, Change(ChangeKind.WORKSPACE_IN_HEAD, briefing.workspace))
    return replace(view, notes=(note, *view.notes) if note.text else view.notes, briefed=briefing)


def inlined(turn: Turn) -> Turn:
    """For a prompt that takes no notes."""
    briefing, head = turn.briefing, turn.head
    if not briefing.sections:
        return turn
    last = head[-1] if head else Message("system")
    last = replace(last, parts=(f"{last.text}\n\n{briefing.text}".lstrip("\n"),))
    return replace(
        turn,
        messages=(*head[:-1], last, *turn.history),
        briefing=Briefing(briefing.workspace),
        changes=(*turn.changes, Change(ChangeKind.WORKSPACE_IN_HEAD, briefing.workspace)),
        breakpoints=tuple(
            replace(mark, message=mark.message + (not head and mark.message >= 0))
            for mark in turn.breakpoints
        ),
    )


def updated(writer: NoteWriter, view: View, turn: Turn) -> View:
    briefing = turn.briefing
    if briefing != view.briefed:
        text = "\n\n".join(_edits(view.briefed, briefing))
        said = [writer.note(text, ChangeKind.WORKSPACE_EDIT_APPENDED, briefing.workspace)] if text else []
        withdraws = bool(_missing(view.briefed.text, briefing.text))
        view = view.step(writer.position, *said, private=withdraws, briefed=briefing)
    if briefing.every and (items := briefing.sections.get(briefing.recited)):
        due = sum(message.role == "assistant" for message in turn.history) // briefing.every
        if due > view.recitals:
            note = writer.note(f"{briefing.recited}:\n{items}", ChangeKind.TASKS_RECITED, briefing.workspace)
            # It counts no tokens, or recitations alone would have a long task rendered afresh.
            view = view.step(writer.position, replace(note, tokens=0), recitals=due)
    return view


def _edits(old: Briefing, new: Briefing) -> Iterator[str]:
    for title in {**old.sections, **new.sections}:
        before, after = old.sections.get(title, ""), new.sections.get(title, "")
        if before == after:
            continue
        gone, come = _missing(before, after), _missing(after, before)
        if not after:
            yield f"{title}. This is empty now, and what it said no longer holds."
        elif not before:
            yield f"{title}:\n{after}"
        elif come and not gone:
            yield f"{title}. These lines are new:\n{come}"
        elif not gone or len(after) <= max(len(gone) + len(come), _SHORT):
            yield f"{title}. This has changed, and now reads:\n{after}"
        else:
            added = f"\nThese lines are new:\n{come}" if come else ""
            yield f"{title}. These lines no longer hold:\n{gone}{added}"


def _missing(text: str, other: str) -> str:
    """The lines of `text` that `other` lacks."""
    counts, lines = Counter(other.split("\n")), []
    for line in text.split("\n"):
        counts[line] -= 1
        if counts[line] < 0 and line.strip():
            lines.append(line)
    return "\n".join(lines)
