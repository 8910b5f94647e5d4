"""Prefills a conversation's likely next prompt while the engine has nothing else to do.

Some templates drop a tool loop's reasoning at the next user message, which changes the whole loop. That
prompt is known as soon as the loop ends, and the user's pause is long.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import contextmanager

from cachetools import TTLCache

from warmline.scheduler.leases import TURN_SECONDS

_MOST = 64  # that wait

logger = logging.getLogger("vllm.warmline")


class IdleWork:
    """Work for each conversation that gives way to every run, and is taken up again. For the event loop."""

    def __init__(self) -> None:
        self._waiting: TTLCache[Hashable, Callable[[], Awaitable[None]]] = TTLCache(_MOST, TURN_SECONDS)
        self._runs = 0
        self._task: asyncio.Task[None] | None = None
        self._current: Hashable = None  # whose work the task is at

    def add(self, conversation: Hashable, work: Callable[[], Awaitable[None]]) -> None:
        """Call it during a run."""
        self._waiting[conversation] = work

    def drop(self, conversation: Hashable) -> None:
        """Work for it that has begun is cancelled, and the rest is taken up again."""
        self._waiting.pop(conversation, None)
        if self._task and conversation == self._current:
            self._task.cancel()
            self._resume()

    @contextmanager
    def running(self, conversation: Hashable) -> Iterator[None]:
        """A run of a client's. It makes any work for its own conversation needless."""
        self._runs += 1
        self.drop(conversation)
        if self._task:
            self._task.cancel()
        try:
            yield
        finally:
            self._runs -= 1
            self._resume()

    def _resume(self) -> None:
        self._current = None
        if self._waiting and not self._runs:
            self._task = asyncio.get_running_loop().create_task(self._work())

    async def _work(self) -> None:
        for conversation, work in list(self._waiting.items()):
            try:
                if conversation in self._waiting:
                    self._current = conversation
                    await work()
            except Exception:
                if (task := asyncio.current_task()) and task.cancelling():  # vLLM makes an error of that
                    return
                logger.exception("Prefilling ahead failed")
            self._waiting.pop(conversation, None)
