"""What runs the model: the engine in this server, or another server."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, Protocol

from warmline.server.backends.inbox import Inbox
from warmline.server.inspector.run import Run
from warmline.server.masking.policy import Mask
from warmline.server.reply import End, Event
from warmline.server.timeline import Timeline
from warmline.server.turn import Conversation, Role, Turn


@dataclass(frozen=True)
class Caller:
    """The HTTP request that a run answers."""

    reply_id: str
    request: Any  # over HTTP; vLLM reads its headers
    timeline: Timeline = field(default_factory=Timeline)


@dataclass(frozen=True)
class GenerationRequest:
    """What a backend needs for one run of the model."""

    turn: Turn
    mask: Mask
    caller: Caller
    window: int | None = None  # that the prompt is kept within, if not the model's own
    inbox: Inbox | None = None  # a message there stops the run at a safe point
    run: Run = field(default_factory=Run)

    def after(self, end: End) -> Conversation:
        return self.turn.conversation.after(self.run.lease, end.usage.prompt)


class Backend(Protocol):
    """Something that runs a model: the local engine, or another server."""

    longest: int  # prompt that it takes
    can_call: bool

    async def start(self, request: GenerationRequest) -> AsyncGenerator[Event, None]:
        """Raises `RequestError` before anything is sent, wherever that can be known."""

    def interjecting_role(self, turn: Turn) -> Role:
        """For a message that the server puts after the turn's history."""


async def begun(events: AsyncGenerator[Event, None]) -> AsyncGenerator[Event, None]:
    """Runs them as far as the first `Pending`, so that an early error can still set the HTTP status."""
    await anext(events)
    return events


async def finish(backend: Backend, request: GenerationRequest) -> End:
    """A run of which only the end matters."""
    async with aclosing(await backend.start(request)) as events:
        (end,) = [event async for event in events if isinstance(event, End)]
    return end
