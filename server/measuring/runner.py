"""Runs the measuring on the engine while no client needs it. For the event loop."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from warmline.server.backends.local import LocalBackend
from warmline.server.measuring.trial import Trial
from warmline.server.measuring.verdicts import Verdicts, save
from warmline.server.planner.plan import Plan
from warmline.server.planner.planner import Planner
from warmline.server.turn import Json, Message

_QUIET_S = 1.0  # with no request, before the measuring goes on
_CPU_BATCH = 16

logger = logging.getLogger("vllm.warmline")


class Measuring:
    """The server's verdicts, and the work that adds to them."""

    def __init__(self, local: LocalBackend, is_cpu: bool) -> None:
        self._local, self._is_cpu = local, is_cpu
        self.verdicts: dict[str, Verdicts] = {}  # by adapter; "" is the model itself
        self._requests, self._quiet_from = 0, 0.0
        self._engine = asyncio.Lock()  # held while any case is in the engine
        self._turn = asyncio.Lock()  # models are measured one after another
        self._runs: list[asyncio.Task[None]] = []
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def adopt(self, verdicts: Verdicts, adapter: str = "") -> None:
        self.verdicts[adapter], self._local.rewrites[adapter] = verdicts, verdicts.rewrites

    async def start(self, planner: Planner, path: Path | None, wait_s: float, adapter: str = "") -> None:
        """It goes on from the verdicts that were adopted. It returns after `wait_s` at most."""
        trial = Trial(planner, partial(self._answers, adapter))
        self._tasks[adapter] = asyncio.create_task(self._measure(trial, path, adapter))
        await asyncio.wait([self._tasks[adapter]], timeout=wait_s)

    def json(self) -> Json:
        """`running` tells a measuring that is under way from one that is not asked for, or has failed."""
        shown = {
            name: known.model_dump(mode="json", exclude={"model"})
            | {"running": name in self._tasks and not self._tasks[name].done()}
            for name, known in self.verdicts.items()
        }
        return shown.pop("") | ({"adapters": shown} if shown else {})

    def forget(self, adapter: str) -> None:
        if task := self._tasks.pop(adapter, None):
            task.cancel()
        self.verdicts.pop(adapter, None)
        self._local.rewrites.pop(adapter, None)

    def stop(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Around a client's request, which waits only for the engine's current step."""
        self._requests += 1
        try:
            for run in self._runs:
                run.cancel()
            async with self._engine:
                pass
            yield
        finally:
            self._requests -= 1
            self._quiet_from = time.monotonic() + _QUIET_S

    async def _measure(self, trial: Trial, path: Path | None, adapter: str) -> None:
        try:
            async with self._turn:
                began = time.monotonic()
                async for known in trial.verdicts(self.verdicts[adapter]):
                    self.adopt(known, adapter)
                    if path:
                        await asyncio.to_thread(save, path, known)
        except Exception:
            logger.exception("Measuring the rewrites failed, so those without a verdict stay off")
            return
        on = ", ".join(sorted(self.verdicts[adapter].rewrites.on)) or "none"
        whose = f" of {adapter}" if adapter else ""
        logger.info("Measured the rewrites%s in %.0f s. On: %s", whose, time.monotonic() - began, on)

    async def _answers(self, adapter: str, plans: Sequence[Plan]) -> list[Message]:
        """A case that a request has cut off is run again."""
        replies: dict[int, Message] = {}
        # On a CPU a step's time grows with its prompts, so only one is prefilled at a time.
        places, prefills = (
            asyncio.Semaphore(most if self._is_cpu else len(plans)) for most in (_CPU_BATCH, 1)
        )

        async def run(at: int) -> None:
            async with places:
                replies[at] = await self._local.answer(plans[at], prefills, adapter)

        while missing := [at for at in range(len(plans)) if at not in replies]:
            while self._requests or time.monotonic() < self._quiet_from:
                await asyncio.sleep(_QUIET_S / 4)
            async with self._engine, self._local.unrecorded():
                self._runs = [asyncio.create_task(run(at)) for at in missing if not self._requests]
                ends = await asyncio.gather(*self._runs, return_exceptions=True)
            for task, end in zip(self._runs, ends, strict=True):
                if isinstance(end, Exception) and not task.cancelling():  # vLLM makes an error of that
                    raise end
        return [replies[at] for at in range(len(plans))]
