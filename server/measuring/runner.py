"""Runs the measuring on the engine while no client needs it. For the event loop."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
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

    def __init__(self, local: LocalBackend, verdicts: Verdicts, is_cpu: bool) -> None:
        self._local, self.verdicts, self._is_cpu = local, verdicts, is_cpu
        local.rewrites = verdicts.rewrites
        self._requests, self._quiet_from = 0, 0.0
        self._engine = asyncio.Lock()  # held while any case is in the engine
        self._runs: list[asyncio.Task[None]] = []
        self._task: asyncio.Task[None] | None = None

    async def start(self, planner: Planner, path: Path | None, wait_s: float) -> None:
        """It returns after `wait_s` at most, and the rest goes on in the background."""
        self._task = asyncio.create_task(self._measure(Trial(planner, self._answers), path))
        await asyncio.wait([self._task], timeout=wait_s)

    def json(self) -> Json:
        """`running` tells a measuring that is under way from one that is not asked for, or has failed."""
        is_running = bool(self._task and not self._task.done())
        return self.verdicts.model_dump(mode="json", exclude={"model"}) | {"running": is_running}

    def stop(self) -> None:
        if self._task:
            self._task.cancel()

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

    async def _measure(self, trial: Trial, path: Path | None) -> None:
        began = time.monotonic()
        try:
            async for known in trial.verdicts(self.verdicts):
                self.verdicts, self._local.rewrites = known, known.rewrites
                if path:
                    await asyncio.to_thread(save, path, self.verdicts)
        except Exception:
            logger.exception("Measuring the rewrites failed, so those without a verdict stay off")
            return
        on = ", ".join(sorted(self.verdicts.rewrites.on)) or "none"
        logger.info("Measured the rewrites in %.0f s. On: %s", time.monotonic() - began, on)

    async def _answers(self, plans: Sequence[Plan]) -> list[Message]:
        """A case that a request has cut off is run again."""
        replies: dict[int, Message] = {}
        # On a CPU a step's time grows with its prompts, so only one is prefilled at a time.
        places, prefills = (
            asyncio.Semaphore(most if self._is_cpu else len(plans)) for most in (_CPU_BATCH, 1)
        )

        async def run(at: int) -> None:
            async with places:
                replies[at] = await self._local.answer(plans[at], prefills)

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
