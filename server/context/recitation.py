"""Says the goal and the open to-do items again at the window's end, where the model attends most."""

import re
from collections.abc import Iterator, Sequence

from warmline.server.changes import ChangeKind
from warmline.server.context.sizes import clip
from warmline.server.turn import Message

_GOAL_CHARACTERS, _ITEM_CHARACTERS, _MOST_ITEMS = 500, 160, 12
_WHOLE_REQUEST = 40  # characters; a shorter message, such as "go on", leans on the one before
_BOX = re.compile(r"^[ \t]*(?:[-*+]|\d{1,4}[.)])[ \t]+\[([ xX~-])\]\*?[ \t]+(\S[^\r\n]*)", re.MULTILINE)
_TAG = re.compile(r"<([\w-]{1,40})>")
_TITLES = ("content", "step", "title", "task", "text", "description")
_CLOSED = {"completed", "complete", "done", "cancelled", "canceled", "skipped"}


def recited(
    history: Sequence[Message], start: int, every: int, steered: Sequence[str] = ()
) -> Iterator[Message]:
    """The history from `start`, with a recitation after the results of every so many steps.

    Each depends only on the messages before it, so it is in the same place in every later turn.
    `steered` is what the user added before `start`, which the history doesn't hold.
    """
    goal, items, steps = list[str](), list[str](), 0
    for index, message in enumerate(history):
        goal += steered if index == start else ()
        if message.role == "user" and (words := _own_words(message)):
            goal = [words] if len(words) >= _WHOLE_REQUEST else [*goal[:1], words]
            steps = 0
        elif message.role == "assistant":
            items = items if (latest := _open_items(message)) is None else latest
            steps += bool(message.calls)
        if index < start:
            continue
        yield message
        ends_step = message.role == "tool" and (
            index + 1 == len(history) or history[index + 1].role != "tool"
        )
        if ends_step and steps and steps % every == 0 and (goal or items):
            text = _recitation(goal, items)
            yield Message("system", (text,), where=message.where, change=ChangeKind.GOAL_RECITED)


def _recitation(goal: Sequence[str], items: Sequence[str]) -> str:
    lines = ["Keep working on the user's request:", clip("\n".join(goal), _GOAL_CHARACTERS)] if goal else []
    if items:
        lines += ["Still open on your to-do list:", as_list(items)]
    return "\n".join(lines)


def as_list(items: Sequence[str]) -> str:
    lines = [f"- {' '.join(item[:_ITEM_CHARACTERS].split())}" for item in items[:_MOST_ITEMS]]
    more = len(items) - _MOST_ITEMS
    return "\n".join([*lines, f"- and {more} more"] if more > 0 else lines)


def unticked(text: str) -> list[str] | None:
    """The open items of a Markdown checklist. None if the text has none, open or not."""
    boxes = _BOX.findall(text)
    return [title for mark, title in boxes if mark in " ~"] if boxes else None


def _own_words(message: Message) -> str:
    """Agents add reminders and environments to the user's turn, each as a part in a tag."""
    parts = (part.strip() for part in message.parts)
    return "\n".join(
        part for part in parts if not ((tag := _TAG.match(part)) and part.endswith(f"</{tag[1]}>"))
    ).strip()


def _open_items(reply: Message) -> list[str] | None:
    """None if the reply holds no list. To-do tools have many names, so a list is known by its shape."""
    values = [reply.text, *(value for call in reply.calls for value in call.arguments.values())]
    for value in reversed(values):
        if isinstance(value, str) and (items := unticked(value)) is not None:
            return items
        if isinstance(value, list) and value and all(_title(item) and "status" in item for item in value):
            return [_title(item) for item in value if str(item["status"]).lower() not in _CLOSED]
    emptied = any(call.arguments.get(key) == [] for call in reply.calls for key in ("todos", "plan"))
    return [] if emptied else None


def _title(item: object) -> str:
    titles = [item.get(key) for key in _TITLES] if isinstance(item, dict) else []
    return next((title for title in titles if isinstance(title, str)), "")
