"""What the model has been told in a conversation, and how a changed head is added to that."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from warmline.server.changes import Change, ChangeKind
from warmline.server.planner import notes
from warmline.server.planner.memory import Charge
from warmline.server.turn import Briefing, Message, Tool


@dataclass(frozen=True, eq=False)
class Head:
    """Leading instructions and tools. Equal heads of a tenant are one object."""

    system: tuple[Message, ...]
    tools: tuple[Tool, ...]
    charge: Charge

    @property
    def text(self) -> str:
        return "\n".join(message.text for message in self.system)

    @property
    def names(self) -> list[str]:
        """Of its messages' authors, which some templates print."""
        return [message.name for message in self.system if message.name]

    @property
    def toolset(self) -> frozenset[bytes]:
        return frozenset(tool.meaning for tool in self.tools)

    @property
    def where(self) -> str:
        return self.system[0].where if self.system else "messages[0]"


@dataclass(frozen=True)
class Note:
    """Words of ours in a history, which tell the model of a change."""

    position: int  # how many messages of the history precede it
    text: str
    change: Change
    tokens: int


@dataclass(frozen=True)
class View:
    """All that the model has been told in a conversation, besides its history."""

    shown: Head  # at the top of the prompt
    told: Head  # the client's newest, which `shown` and the notes add up to
    known: Mapping[str, Tool]  # each tool's newest definition, also of those that were taken away
    allowed: frozenset[str]  # the tools that the model believes it may call
    born: datetime  # the template's own date stays at this
    dates: tuple[str, ...]  # the template's date as last told
    notes: tuple[Note, ...] = ()
    private: bool = False  # holds text of an earlier request that the newest lacks
    briefed: Briefing = field(default_factory=Briefing)  # as last told
    recitals: int = 0  # of its open tasks

    @property
    def note_tokens(self) -> int:
        return sum(note.tokens for note in self.notes)


@dataclass(frozen=True)
class Annotator:
    """The writer of one turn's notes."""

    position: int
    count_tokens: Callable[[str], int]
    before_call: bool = False

    def note(self, view: View, text: str, kind: ChangeKind, where: str) -> View:
        note = Note(self.position, text, Change(kind, where), self.count_tokens(text))
        return replace(view, notes=(*view.notes, note))

    def instructions(self, view: View, head: Head) -> View | None:
        """None if the new instructions withdraw something."""
        if head.names != view.told.names:
            return None
        if head.text == view.told.text:
            return view
        change = notes.amendment(view.told.text, head.text) if view.told.system else None
        if change is None:
            return None
        if change.replaced:
            view = self.note(view, notes.values_note(change.replaced), ChangeKind.VALUE_APPENDED, head.where)
        if change.added:
            view = self.note(view, notes.additions_note(change.added), ChangeKind.LINES_APPENDED, head.where)
        return replace(view, private=view.private or bool(change.replaced))

    def tools(self, view: View, head: Head, can_mask: bool) -> View | None:
        """None if the new tools can't be had by appending and masking."""
        if head.toolset == view.told.toolset:
            return view
        removed = view.known.keys() - {tool.name for tool in head.tools}
        # Without tools in its head, the prompt lacks the template's words on how to call one.
        if not view.shown.tools or (removed and not can_mask):
            return None
        new = [tool for tool in head.tools if view.known.get(tool.name, Tool("")).meaning != tool.meaning]
        reworded = any(tool.name in view.known for tool in new)
        if new:
            view = self.note(view, notes.tools_note(new), ChangeKind.TOOL_APPENDED, "tools")
        return replace(
            view,
            known={**view.known, **{tool.name: tool for tool in new}},
            allowed=view.allowed | {tool.name for tool in new},
            private=view.private or bool(removed) or reworded,
        )

    def dates(self, view: View, dates: tuple[str, ...]) -> View:
        if dates == view.dates:
            return view
        text = notes.values_note(f"Today's date: {date}" for date in dates)
        return replace(self.note(view, text, ChangeKind.VALUE_APPENDED, "template"), dates=dates)

    def allowed(self, view: View, allowed: Sequence[str], deferred: Sequence[str]) -> View:
        """Tools defined in mid-history are announced by the history itself."""
        in_head = frozenset(allowed).difference(deferred)
        if in_head == view.allowed:
            return view
        text = notes.allowed_note(allowed, [*view.known, *deferred], self.before_call)
        return replace(self.note(view, text, ChangeKind.ALLOWED_TOOLS_APPENDED, "tools"), allowed=in_head)


def interleave(history: Sequence[Message], appended: Sequence[Note]) -> list[Message]:
    texts: dict[int, list[str]] = {}
    for note in appended:
        texts.setdefault(note.position, []).append(note.text)
    messages = list(history)
    for position in sorted(texts, reverse=True):
        messages.insert(position, Message("system", ("\n\n".join(texts[position]),)))
    return messages
