"""What a workspace puts in the head of a conversation."""

from warmline.server.context import recitation
from warmline.server.context.workspace.files import Workspace
from warmline.server.context.workspace.meanings import DESIGN, MEMORY, REQUIREMENTS, TASKS
from warmline.server.turn import Briefing

_SKILLS = "Your skills. When one fits the task, first read its file with store_read"
_TASKS = f"Still open in {TASKS}"


def briefing(workspace: Workspace) -> Briefing:
    """What changes most often comes last, so that new conversations share the rest."""
    sections = {
        _SKILLS: "\n".join(f"- {path}: {line}" for path, line in workspace.skills()),
        f"The requirements ({REQUIREMENTS})": workspace.text(REQUIREMENTS),
        f"The design ({DESIGN})": workspace.text(DESIGN),
        f"Your memory ({MEMORY})": workspace.text(MEMORY),
        _TASKS: recitation.as_list(recitation.unticked(workspace.text(TASKS)) or ()),
    }
    filled = {title: text.strip() for title, text in sections.items() if text.strip()}
    return Briefing(workspace.name, filled, _TASKS, workspace.settings.recite_every)
