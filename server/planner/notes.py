"""The words in which the model is told of a change."""

import json
from collections.abc import Iterable, Iterator, Sequence

from warmline.server.planner.blocks import is_named
from warmline.server.planner.diff import Unit, spelled
from warmline.server.planner.revision import Revision
from warmline.server.turn import Tool

_CONTEXT = 80  # characters that are quoted to say where something is
_DEFINITIONS = "You also have access to these tools. A definition here replaces an earlier one:"
_USERS = "the user's earlier message"


def replacements(revision: Revision) -> Iterator[str]:
    """What to say of the text that was replaced."""
    return (_replacement(revision, part, label) for part, label in _replaced(revision))


def _replaced(revision: Revision) -> Iterator[tuple[range, str]]:
    """Each part to show, and its block's label. Lines that changed places are shown with their block."""
    for block in revision.blocks(revision.replacing):
        hunks = [hunk for hunk in revision.replacing if hunk.start in block]
        is_shuffled = any(len(revision.own(hunk, "old")) < len(revision.side(hunk, "old")) for hunk in hunks)
        if is_shuffled or not all(revision.side(hunk, "new") for hunk in hunks):
            # Neighbours say where it is, if it doesn't itself.
            margin = not (revision.keeps_its_name(block) and revision.side(block, "new"))
            yield range(max(block.start - margin, 0), block.stop + margin), ""
            continue
        first = revision.units[block.start]
        label = f"{first.text.strip()}\n" if first.side == "both" and is_named(first) else ""
        yield from ((hunk, label) for hunk in hunks)


def _replacement(revision: Revision, part: range, label: str) -> str:
    old, new = (spelled(revision.side(part, side)) for side in ("old", "new"))
    if len(old) > 2 * _CONTEXT:
        old = f"{old[:_CONTEXT]} ... {old[-_CONTEXT:]}"
    return f'{label}"{old}" has changed to "{new}".'


def additions(revision: Revision) -> Iterator[tuple[str, str]]:
    """Each new text that `replacements` doesn't show, with that which it follows."""
    said = [part for part, _ in _replaced(revision)]
    for hunk in revision.hunks:
        text = spelled(revision.side(hunk, "new"))
        if hunk not in revision.replacing and not any(
            hunk.start in part and hunk[-1] in part for part in said
        ):
            above: Sequence[Unit] = revision.units[max(hunk.start - 1, 0) : hunk.start]
            yield spelled(above)[-_CONTEXT:], text


def reminder(text: str) -> str:
    """Instructions inside a user's message."""
    return f"<system-reminder>\n{text}\n</system-reminder>"


def values_note(lines: Iterable[str], is_users: bool = False) -> str:
    """Small models overlook a bare line in mid-history. A user's text must not pass for an instruction."""
    source = f" from {_USERS}" if is_users else ""
    return "\n".join([f"Use this up-to-date information{source} when you answer:", *lines])


def moved_note(text: str) -> str:
    return f"Use this information when you answer:\n{text}"


def additions_note(added: Iterable[tuple[str, str]], is_users: bool = False) -> str:
    return "\n\n".join(
        f"Added to {_USERS if is_users else 'your instructions'}"
        + (f", after {json.dumps(anchor, ensure_ascii=False)}" if anchor else "")
        + f":\n{text}"
        for anchor, text in added
    )


def tools_note(tools: Sequence[Tool]) -> str:
    definitions = "\n".join(json.dumps(tool.definition(), ensure_ascii=False) for tool in tools)
    return f"{_DEFINITIONS}\n<tools>\n{definitions}\n</tools>"


def defines_tools(text: str) -> bool:
    return text.startswith(_DEFINITIONS)


def allowed_note(allowed: Sequence[str], known: Sequence[str], before_call: bool) -> str:
    """A note that stands before a call must not seem to forbid that call."""
    denied = [name for name in known if name not in allowed]
    if not denied:
        rule = "all tools are available again"
    elif len(denied) < len(allowed):
        rule = f"all tools are available, except: {', '.join(denied)}"
    else:
        rule = f"only these tools are available: {', '.join(allowed)}"
    return f"{'After your next call' if before_call else 'From now on'}, {rule}."
