"""The words in which the model is told of a change, and where they stand.

Both decide whether a model takes a change in. A new wording must be measured: see `server/measuring`.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from warmline.kernels.lazy import cached_property
from warmline.server.changes import Change, ChangeKind
from warmline.server.config import Placement
from warmline.server.planner.blocks import is_named
from warmline.server.planner.diff import Unit, spelled
from warmline.server.planner.floating import Floating
from warmline.server.planner.request import Request
from warmline.server.planner.revision import Revision
from warmline.server.rendering.script import Note, reminder
from warmline.server.turn import Message, Tool

_CONTEXT = 80  # characters that are quoted to say where something is
_DEFINITIONS = "You also have access to these tools. A definition here replaces an earlier one:"
_USERS = "the user's earlier message"
_LONG = 1000  # characters of a question


@dataclass(frozen=True)
class NoteWriter:
    """The writer of one request's notes. They stand before the newest question, or with the newest result."""

    request: Request
    count: Callable[[str], int]

    @cached_property
    def _messages(self) -> Sequence[Message]:
        return self.request.history[: len(self.request.history) - self.request.turn.prefill]

    @cached_property
    def _placement(self) -> Placement | None:
        """None unless the model is to go on from a result."""
        if self._messages and self._messages[-1].role == "tool":
            return self.request.settings.notes or self.request.rewrites.placement or "in_result"
        return None

    @property
    def is_before_call(self) -> bool:
        return self._placement == "before_call"

    @cached_property
    def position(self) -> int:
        messages = self._messages
        if self.is_before_call:
            return max((at for at, message in enumerate(messages) if message.role != "tool"), default=0)
        return len(messages) - (bool(messages) and messages[-1].role == "user")

    def note(self, text: str, kind: ChangeKind, where: str) -> Note:
        """Without a closing line, a small model answers the note and forgets the task."""
        closing = ""
        if self._placement in ("after_result", "in_result"):
            closing = "Now go on with the task, using the tool's result."
        elif text == reminder(text):
            closing = "The conversation continues."
        joins = self._placement == "in_result"
        return Note(self.position, text, Change(kind, where), self.count(text), joins, closing)

    def values(self, lines: Iterable[str], is_users: bool = False) -> str:
        """A user's text must not pass for an instruction."""
        source = f" from {_USERS}" if is_users else ""
        if self.is_before_call:
            return "\n".join([f"Use this up-to-date information{source} when you answer:", *lines])
        if self._placement:
            return "\n".join([f"Background{source}, in case it is needed:", *lines])
        return reminder("\n".join([f"This is{source}:", *lines] if is_users else lines))

    def revised(self, revision: Revision, message: Message) -> list[Note]:
        """What has become of a text whose old form stays in the prompt."""
        said, is_users = [], message.role == "user"
        if replaced := list(_replacements(revision)):
            said.append(self.note(self.values(replaced, is_users), ChangeKind.VALUE_APPENDED, message.where))
        if added := list(_additions(revision)):
            said.append(self.note(_additions_note(added, is_users), ChangeKind.LINES_APPENDED, message.where))
        return said

    def floated(self, old: Floating, new: Floating, in_head: bool) -> Note:
        """`old` is a copy that stays. Only then does the new one count against the notes' budget."""
        lines = [new.text]
        if is_amended := bool(old.text) and old.where == new.where:
            revision = self.request.revision(old.text, new.text)
            lines = [*_replacements(revision), *(text for _, text in _additions(revision))]
        note = self.note(self.values(lines, not in_head), ChangeKind.TEXT_FLOATED, new.where)
        note = note if old.text else replace(note, tokens=0)
        question = (
            self._messages[-1].text if self.position < len(self._messages) and not self._placement else ""
        )
        # What follows floating text is prefilled again. For a long question, only a verdict is worth that.
        if question and not is_amended and (not in_head or (len(question) > _LONG and self._is_unmeasured)):
            text = reminder(new.text) if in_head else new.text
            return replace(note, position=self.position + 1, text=text, joins=True, closing="")
        return note

    @property
    def _is_unmeasured(self) -> bool:
        return self.request.turn.prefix == "stable" or not self.request.floats


def _replacements(revision: Revision) -> Iterator[str]:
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


def _additions(revision: Revision) -> Iterator[tuple[str, str]]:
    """Each new text that `_replacements` doesn't show, with that which it follows."""
    said = [part for part, _ in _replaced(revision)]
    for hunk in revision.hunks:
        text = spelled(revision.side(hunk, "new"))
        if hunk not in revision.replacing and not any(
            hunk.start in part and hunk[-1] in part for part in said
        ):
            above: Sequence[Unit] = revision.units[max(hunk.start - 1, 0) : hunk.start]
            yield spelled(above)[-_CONTEXT:], text


def _additions_note(added: Iterable[tuple[str, str]], is_users: bool) -> str:
    return "\n\n".join(
        f"Added to {_USERS if is_users else 'your instructions'}"
        + (f", after {json.dumps(anchor, ensure_ascii=False)}" if anchor else "")
        + f":\n{text}"
        for anchor, text in added
    )


def tools_note(tools: Sequence[Tool], separators: tuple[str, str] = (", ", ": ")) -> str:
    """The protocols write it into histories too, whose hashes the store keeps, so the default must stay."""
    definitions = (json.dumps(tool.definition(), ensure_ascii=False, separators=separators) for tool in tools)
    return "\n".join([_DEFINITIONS, "<tools>", *definitions, "</tools>"])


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
