"""What the model has been told in a conversation, and how a changed head is added to that."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from warmline.kernels.lazy import cached_property
from warmline.server.changes import Change, ChangeKind
from warmline.server.planner import notes
from warmline.server.planner.floating import Floating
from warmline.server.planner.memory import Charge
from warmline.server.planner.parts import joined, text_of
from warmline.server.planner.places import Place
from warmline.server.planner.revision import Revision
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

    @cached_property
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
    joins: bool = False  # it ends the user's message before it, and is no message of its own


@dataclass(frozen=True)
class View:
    """All that the model has been told in a conversation, besides its history."""

    shown: Head  # at the top of the prompt
    told: Head  # the client's newest, less what floats, which `shown` and the notes add up to
    known: Mapping[str, Tool]  # each tool's newest definition, also of those that were taken away
    allowed: frozenset[str]  # the tools that the model believes it may call
    born: datetime  # the template's own date stays at this
    dates: tuple[str, ...]  # the template's date as last told
    notes: tuple[Note, ...] = ()
    private: bool = False  # holds text of an earlier request that the newest lacks
    briefed: Briefing = field(default_factory=Briefing)  # as last told
    recitals: int = 0  # of its open tasks
    messages: Mapping[int, str] = field(default_factory=dict)  # by index, as last told, if not as rendered
    places: frozenset[Place] = frozenset()  # whose text floats in this conversation
    floating: Mapping[bool, Floating] = field(default_factory=dict)  # as last told; True is the head's
    moved: tuple[range, ...] = ()  # the characters of its first instructions that stand behind the tools
    # The last step of notes: the view without it, and the position of its notes.
    before: "View | None" = field(default=None, compare=False, repr=False)
    position: int = 0

    def rewound(self, position: int) -> "View":
        """Without the steps that come after so many messages."""
        view = self
        while view.before and view.position > position:
            view = view.before
        return view

    def floated_at(self, where: str) -> int:
        """The position of the last copy of the text that floats from there."""
        change = Change(ChangeKind.TEXT_FLOATED, where)
        return next(note.position for note in reversed(self.notes) if note.change == change)

    @property
    def note_tokens(self) -> int:
        return sum(note.tokens for note in self.notes)


@dataclass(frozen=True)
class Annotator:
    """The writer of one turn's notes."""

    position: int
    count_tokens: Callable[[str], int]
    before_call: bool = False
    settled: int = 0  # messages that are cached, so that no note may come before them

    def note(self, view: View, text: str, kind: ChangeKind, where: str) -> View:
        note = Note(self.position, text, Change(kind, where), self.count_tokens(text))
        return replace(view, notes=(*view.notes, note))

    def instructions(self, view: View, head: Head, gone: Callable[[], set[str]] | None = None) -> View | None:
        """None if the new instructions withdraw something.

        `gone` says what the client itself withdrew last. An older view may see a replacement in that, or
        a withdrawal in what were several replacements.
        """
        if head.names != view.told.names:
            return None
        if head.text == view.told.text:
            return view
        revision = Revision(text_of(view.told.system), text_of(head.system))
        withdraws = (
            revision.withdrawing
            if gone is None
            else gone() and (revision.withdrawing or revision.holding(gone()))
        )
        return None if withdraws or not view.told.system else self.revised(view, revision, head.where)

    def revised(self, view: View, revision: Revision, where: str, is_users: bool = False) -> View:
        if replaced := list(notes.replacements(revision)):
            view = self.note(view, notes.values_note(replaced, is_users), ChangeKind.VALUE_APPENDED, where)
        if added := list(notes.additions(revision)):
            view = self.note(view, notes.additions_note(added, is_users), ChangeKind.LINES_APPENDED, where)
        return replace(view, private=view.private or bool(replaced))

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
    messages = list(history)
    for note in appended:
        if note.joins:
            asked = messages[note.position - 1]
            messages[note.position - 1] = joined(asked, Message("user", (note.text,)), like=asked)
        else:
            texts.setdefault(note.position, []).append(note.text)
    for position in sorted(texts, reverse=True):
        messages.insert(position, Message("system", ("\n\n".join(texts[position]),)))
    return messages
