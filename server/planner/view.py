"""What the model has been told in a conversation, besides its history."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from warmline.kernels.lazy import cached_property
from warmline.server.memory import Charge
from warmline.server.planner.floating import Floating
from warmline.server.planner.places import Place
from warmline.server.rendering.parts import text_of
from warmline.server.rendering.script import Note
from warmline.server.turn import Briefing, Message, Tool


@dataclass(frozen=True, eq=False)
class Head:
    """Leading instructions and tools. Equal heads of a tenant are one object."""

    system: tuple[Message, ...]
    tools: tuple[Tool, ...]
    charge: Charge

    @property
    def text(self) -> str:
        return text_of(self.system)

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
class View:
    """A head and the notes that amend it. It grows in steps, which can be taken back, the last one first."""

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
    before: "View | None" = field(default=None, compare=False, repr=False)  # the last step
    position: int = 0  # messages that precede the last step

    def step(self, position: int, *notes: Note, private: bool = False, **changes: Any) -> "View":
        """`private` says that from now on the prompt holds text which the client no longer sends."""
        position = max([position, self.position, *(note.position for note in notes)])
        changes |= {"notes": (*self.notes, *notes), "private": self.private or private}
        return replace(self, before=self, position=position, **changes)

    def rewound(self, position: int) -> "View":
        """Without the steps that come after so many messages."""
        view = self
        while view.before and view.position > position:
            view = view.before
        return view

    @property
    def note_tokens(self) -> int:
        return sum(note.tokens for note in self.notes)
