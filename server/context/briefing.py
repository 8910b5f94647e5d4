"""What a workspace puts in the head of a conversation."""

from dataclasses import replace

from warmline.server.changes import Change, ChangeKind
from warmline.server.context import recitation
from warmline.server.context.workspace.meanings import DESIGN, MEMORY, REQUIREMENTS, TASKS
from warmline.server.context.workspace.visible import VisibleFiles
from warmline.server.turn import Briefing, Turn

_TASKS = f"Still open in {TASKS}"


def briefed(turn: Turn, workspace: VisibleFiles) -> Turn:
    """A mistyped name is an empty workspace, so the reply says so."""
    missing = [] if workspace.exists else [Change(ChangeKind.WORKSPACE_EMPTY, workspace.name)]
    return replace(turn, briefing=briefing(workspace), changes=(*turn.changes, *missing))


def briefing(workspace: VisibleFiles) -> Briefing:
    """What changes most often comes last, so that new conversations share the rest."""
    # A small model finds the file only if each line spells out the call.
    skills = (f'- {line} To use it, call store_read with name "{path}".' for path, line in workspace.skills())
    sections = {
        "Your skills": "\n".join(skills),
        f"The requirements ({REQUIREMENTS})": workspace.text(REQUIREMENTS),
        f"The design ({DESIGN})": workspace.text(DESIGN),
        f"Your memory ({MEMORY})": workspace.text(MEMORY),
        _TASKS: recitation.as_list(recitation.unticked(workspace.text(TASKS)) or ()),
    }
    filled = {title: text.strip() for title, text in sections.items() if text.strip()}
    return Briefing(workspace.name, filled, _TASKS, workspace.settings.recite_every)
