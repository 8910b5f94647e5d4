"""Work that must stay off the event loop."""

import asyncio
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

# For which a busy thread may keep the others waiting. Python's own 5 ms add up in a request.
SWITCH_S = 0.0002
THREADS = 8  # for one tenant and one kind of work. One is started only when the others are busy


async def on(thread: ThreadPoolExecutor, function: Callable[..., T], *args: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(thread, function, *args)


class TenantThreads:
    """Each tenant's threads for one kind of work, so that a small request waits behind no large one."""

    def __init__(self, most: int = THREADS) -> None:
        self._most, self._threads = most, dict[str, ThreadPoolExecutor]()
        self._queues: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    def of(self, tenant: str) -> ThreadPoolExecutor:
        return self._threads.get(tenant) or self._threads.setdefault(tenant, ThreadPoolExecutor(self._most))

    async def run(self, tenant: str, function: Callable[..., T], *args: Any, queue: str = "") -> T:
        """Work for the same `queue` is done in order, and takes no thread while it waits."""
        async with self._queues.setdefault((tenant, queue), asyncio.Lock()) if queue else nullcontext():
            return await on(self.of(tenant), function, *args)
