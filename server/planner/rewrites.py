"""The ways in which a prompt may differ from the plain one. Each can change an answer, so each is named."""

from dataclasses import dataclass
from enum import StrEnum, auto

from warmline.server.config import Placement


class Rewrite(StrEnum):
    """Every rewrite. A chat is a conversation with no tools, and a loop is one with tools."""

    CHAT_FLOATING = auto()  # changing text leaves its place, and is shown near the end
    CHAT_NOTE = auto()  # the old text stays, and a note near the end replaces it
    LOOP_FLOATING = auto()
    LOOP_NOTE = auto()
    # Those four cover values in the instructions. These two widen them.
    RULES = auto()  # to any other sentence
    USER_TEXT = auto()  # to the user's messages
    TOOL_APPENDED = auto()
    TOOL_MASKED = auto()
    HEAD_MOVED = auto()


@dataclass(frozen=True)
class Rewrites:
    """The rewrites that are allowed, and where they put their text in a tool loop."""

    on: frozenset[Rewrite] = frozenset()
    placement: Placement | None = None  # None unless one has been measured
    weights: str = ""  # a hash of the adapter that they were measured on, if any

    def __contains__(self, rewrite: Rewrite) -> bool:
        return rewrite in self.on


NONE, ALL = Rewrites(), Rewrites(frozenset(Rewrite))
