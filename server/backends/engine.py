"""What the local backend needs of an engine. `server/engine` gives it vLLM."""

import sys
from array import array
from collections.abc import AsyncGenerator, Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Protocol

from warmline.scheduler.hints import Hints
from warmline.server.backends.inbox import Inbox
from warmline.server.backends.stops import StopStrings
from warmline.server.masking.policy import Mask
from warmline.server.masking.reader import CallReader
from warmline.server.masking.thoughts import Thinking, ThoughtReader
from warmline.server.planner.plan import Limits
from warmline.server.reply import Event
from warmline.server.turn import Image, Turn


class PromptMismatch(Exception):
    """The engine was about to get other tokens than those that were planned."""


@dataclass(frozen=True)
class InterruptCheck:
    """The test of whether a run should stop now for a steering message."""

    inbox: Inbox
    is_safe: Callable[[Sequence[int]], bool]  # to stop after these tokens

    def is_due(self, tokens: Sequence[int]) -> bool:
        return bool(self.inbox.waiting) and self.is_safe(tokens)


@dataclass(frozen=True)
class Job:
    """One run as an engine takes it: the prompt, the grammar and the scheduler's hints."""

    turn: Turn
    mask: Mask
    tokens: "array[int] | None"  # None has vLLM render the turn
    hints: Hints
    reader: Callable[[], CallReader] | None  # None leaves calls to vLLM's parser and grammars
    check: InterruptCheck | None = None
    table: bytes | None = None  # the packed grammar, if the mask is enforced on the device
    thoughts: Callable[[], ThoughtReader] | None = None  # None leaves reasoning to vLLM's parser
    in_thought: bool | None = None  # whether the reply begins inside one; None if that is up to the model
    images: Sequence[tuple[int, str, Image]] = ()  # among `tokens`: each one's offset and URL
    stops: StopStrings | None = None  # in place of vLLM's own
    trace: Mapping[str, str] | None = None  # headers that name the parent of the engine's span


class Generation(Protocol):
    """What an engine has made of one job so far."""

    prompt: Sequence[int] = ()
    generated: Mapping[int, Sequence[int]]  # by choice
    interrupted: bool = False
    loaded: Sequence[int] = (0, 0)  # cached tokens that came from RAM, and from disk
    looped: int = 0  # tokens in a passage that its thought repeated, until that was ended
    drafted: int = 0  # tokens that were drafts, and took no step of their own
    first_token_at: float | None = None  # on the monotonic clock
    queue_s: float = 0  # until the scheduler took it up
    prefill_s: float = 0

    def has_begun(self) -> bool: ...


class Engine(Protocol):
    """Runs jobs on the model."""

    limits: Limits
    parses_calls: bool
    holds_names: bool = False  # its parser has a grammar for them
    think_tags: tuple[str, str] | None = None
    media_limits: Mapping[str, int] = MappingProxyType({"image": sys.maxsize})  # in one prompt, by kind
    adapters: Collection[str] = ()  # the names of its LoRA adapters
    weights: Mapping[str, str] = MappingProxyType({})  # a hash of each adapter's

    def unrecorded(self) -> AbstractAsyncContextManager[None]:
        """Within it, the engine's own metrics count nothing. No client's request may run meanwhile."""
        return nullcontext()

    def thinking(self, prompt_tail: str) -> Thinking | None:
        if self.think_tags is None:
            return None
        start, end = self.think_tags
        return Thinking(start, end, begun=prompt_tail.rfind(start) > prompt_tail.rfind(end))

    def proxy(self, job: Job) -> Generation: ...

    async def start(self, job: Job, proxy: Any, http_request: Any) -> AsyncGenerator[Event, None]:
        """Takes the job's own `proxy`. For an unstreamed reply it returns only at the end."""

    async def fetch(self, url: str) -> str:
        """The image behind a link, as a data URL. It is empty for what is no link."""
        return ""

    async def image(self, url: str, tenant: str) -> Image | None:
        """None if a prompt with it can't be planned."""
        return None

    async def count(self, job: Job) -> int: ...

    async def release(self, tenant: str, conversation: str) -> None: ...

    async def doubt(self, tenant: str, conversation: str) -> None:
        """Tells the scheduler that the conversation may be over."""
