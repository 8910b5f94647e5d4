"""What runs the model: the engine in this server, or another server."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, Protocol

from warmline.server.inspector.run import Run
from warmline.server.masking.policy import Mask
from warmline.server.planner.planner import Plan
from warmline.server.reply import End, Event
from warmline.server.steering import Inbox
from warmline.server.turn import Role, Turn


class PromptMismatch(Exception):
    """The engine was about to get other tokens than those that were planned."""


@dataclass(frozen=True)
class Caller:
    reply_id: str
    request: Any  # over HTTP; vLLM reads its headers


@dataclass(frozen=True)
class Order:
    """For one run."""

    turn: Turn
    mask: Mask
    caller: Caller
    window: int | None = None  # that the prompt is kept within, if not the model's own
    uncut: Plan | None = None  # of the same history, if the server has just cut it
    inbox: Inbox | None = None  # a message there stops the run at a safe point
    run: Run = field(default_factory=Run)


class Backend(Protocol):
    longest: int  # prompt that it takes
    can_call: bool

    async def start(self, order: Order) -> AsyncGenerator[Event, None]:
        """Raises `Refusal` before anything is sent, wherever that can be known."""

    def interjecting_role(self, turn: Turn) -> Role:
        """For a message that the server puts after the turn's history."""


async def finish(backend: Backend, order: Order) -> End:
    """A run of which only the end matters."""
    async with aclosing(await backend.start(order)) as events:
        (end,) = [event async for event in events if isinstance(event, End)]
    return end
