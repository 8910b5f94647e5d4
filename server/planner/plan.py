"""The values that go into the planner and come out of it."""

from array import array
from dataclasses import dataclass

from warmline.server.changes import Change
from warmline.server.planner.draft import Draft
from warmline.server.planner.ledger import Anchors, Entry
from warmline.server.planner.request import Request
from warmline.server.planner.view import View
from warmline.server.rendering.encoding import images_in
from warmline.server.rendering.prompt import Prompt
from warmline.server.turn import Image


@dataclass(frozen=True)
class Limits:
    """The engine's sizes, in tokens."""

    context: int
    block: int
    cache: int | None = None  # with its tiers. None if unknown
    has_states: bool = False  # it has sliding-window or recurrent layers, which hit only where one was kept
    gpu: int = 0  # the cache without its tiers; 0 if unknown


@dataclass(frozen=True)
class Plan:
    """The prompt for a turn, and how it was arrived at."""

    tokens: "array[int]"
    changes: tuple[Change, ...]
    breakpoints: tuple[tuple[int, float], ...]  # tokens, and seconds to keep them
    checkpoints: tuple[int, ...]  # tokens after which a later prompt may differ, if the model has states
    anchors: Anchors
    request: Request
    draft: Draft
    prompt: Prompt
    parent: Entry | None
    previous: Entry | None  # as in `Conversation`
    cold: bool  # laid out afresh, since the cache had lost it anyway

    @property
    def view(self) -> View:
        return self.draft.view

    @property
    def images(self) -> list[tuple[int, str, Image]]:
        """Each one's offset among the tokens, and its URL."""
        urls = [url for message in self.request.history for url in message.urls]
        return [
            (at, url, image) for (at, image), url in zip(images_in(self.prompt.pieces), urls, strict=True)
        ]

    @property
    def loses_history(self) -> bool:
        """The conversation has been served before, and yet none of its history can be in the cache."""
        return self.cold or (self.previous is not None and self.view.shown is not self.previous.view.shown)
