"""Work that must stay off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

SWITCH_S = (
    0.0002  # for which a busy thread may keep the others waiting. Python's own 5 ms add up in a request
)


async def on(thread: ThreadPoolExecutor, function: Callable[..., T], *args: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(thread, function, *args)


class TenantThreads:
    """A thread for each tenant, for one kind of work. So that is done in order, and behind no other's."""

    def __init__(self) -> None:
        self._threads: dict[str, ThreadPoolExecutor] = {}

    def of(self, tenant: str) -> ThreadPoolExecutor:
        return self._threads.get(tenant) or self._threads.setdefault(tenant, ThreadPoolExecutor(1))

    async def run(self, tenant: str, function: Callable[..., T], *args: Any) -> T:
        return await on(self.of(tenant), function, *args)
