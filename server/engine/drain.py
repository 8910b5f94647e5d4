"""Stopping on a signal. vLLM's own way stops the engine first, which fails a reply of several runs."""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

from vllm.exceptions import GracefulHTTPError

_LAST_WORDS_S = 5  # for the errors to reach their clients

logger = logging.getLogger("vllm.warmline")


class Drain:
    """The wait for open requests between a signal and the server's end."""

    def __init__(self, seconds: float, marker: Path) -> None:
        """The engine's processes ignore signals while the `marker` exists."""
        self._seconds, self._marker = seconds, marker
        self.was_asked = False  # while the engine lived; any other end is a failure

    @asynccontextmanager
    async def lifespan(self, app: Any) -> AsyncIterator[None]:
        """It begins after vLLM has set its handlers, so ours replace them."""
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._begin, app.state)
        self._marker.touch()
        try:
            yield
        finally:
            self._marker.unlink(missing_ok=True)

    def _begin(self, state: Any) -> None:
        """uvicorn closes the port and waits for the open requests. A second signal ends the wait."""
        seconds = 0 if state.server.should_exit else self._seconds
        logger.info("Stopping. Open requests have %g s to finish", seconds)
        self.was_asked |= not state.engine_client.errored
        state.server.should_exit = True
        state.measuring.stop()
        state.server.config.timeout_graceful_shutdown = seconds + _LAST_WORDS_S
        self._deadline = asyncio.create_task(_cut_off(state.engine_client, seconds))


async def _cut_off(client: Any, seconds: float) -> None:
    """The output processor is private. A reply that is between two runs is caught by the next round."""
    words = "the server is stopping; send the request again"
    await asyncio.sleep(seconds)
    while not client.errored:
        client.output_processor.propagate_error(GracefulHTTPError(words, HTTPStatus.SERVICE_UNAVAILABLE))
        await client.abort(list(client.output_processor.request_states), internal=True)
        await asyncio.sleep(0.5)
