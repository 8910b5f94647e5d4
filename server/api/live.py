"""A streamed reply that shows life while it has nothing to say."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress

from fastapi.responses import StreamingResponse
from starlette.types import Send

HEARTBEAT_S = 2.0


class LiveStream(StreamingResponse):
    """Server-sent events, with a heartbeat in each silence. It takes no new task for each event."""

    def __init__(self, events: AsyncGenerator[str, None], heartbeat: Callable[[], str]) -> None:
        super().__init__(events, media_type="text/event-stream")
        self._events, self._heartbeat = events, heartbeat
        self._silent_since: float | None = time.monotonic()  # None while a slow client holds up a send

    async def stream_response(self, send: Send) -> None:
        sending = asyncio.create_task(self._send_all(send))
        try:
            while not (await asyncio.wait([sending], timeout=HEARTBEAT_S / 4))[0]:
                if self._silent_since and time.monotonic() - self._silent_since > 0.75 * HEARTBEAT_S:
                    await self._send(send, f": keep-alive\n\n{self._heartbeat()}")
            sending.result()
        finally:
            if sending.cancel():
                with suppress(BaseException):
                    await asyncio.shield(sending)

    async def _send_all(self, send: Send) -> None:
        async with aclosing(self._events):
            await send(
                {"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers}
            )
            async for text in self._events:
                await self._send(send, text)
        await send({"type": "http.response.body", "body": b"", "more_body": False})

    async def _send(self, send: Send, text: str) -> None:
        self._silent_since = None
        await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
        self._silent_since = time.monotonic()
