"""Writes the requests that were served to the file of `--record`."""

import json
import logging
import os
import time
from collections.abc import AsyncGenerator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from pathlib import Path

from warmline.server.api.common import Exchange
from warmline.server.reply import End, Event
from warmline.server.threads import on
from warmline.server.turn import Json, digest

_KEPT_HEADERS = {  # the others may hold keys
    *("x-session-id", "session-id", "thread-id", "x-claude-code-session-id", "x-claude-code-agent-id"),
    *("anthropic-version", "anthropic-beta"),
}

logger = logging.getLogger("vllm.warmline")


class Recorder:
    """The file of `--record`, which gets a line for each request that is served."""

    def __init__(self, path: Path) -> None:
        """Adds to what the file holds. Only its owner may read a new one. Raises OSError."""
        self._file = os.fdopen(os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600), "a+b", buffering=0)
        self._path, self._writing = path, ThreadPoolExecutor(1)
        if (size := self._file.seek(0, os.SEEK_END)) and os.pread(self._file.fileno(), 1, size - 1) != b"\n":
            self._file.write(b"\n")

    async def watch(
        self,
        events: AsyncGenerator[Event, None],
        exchange: Exchange,
        tenant: str,
        headers: Mapping[str, str],
        arrived: float,
    ) -> AsyncGenerator[Event, None]:
        """The line is written just before the reply ends, when its conversation is known."""
        kept = {name: value for name, value in headers.items() if name in _KEPT_HEADERS}
        line: Json = {"t": round(arrived, 3), "path": exchange.path, "headers": kept}
        line |= {"tenant": digest("recorded", tenant).hex()[:12]} if tenant else {}
        async with aclosing(events):
            async for event in events:
                if isinstance(event, End) and event.report:
                    line |= {
                        "seconds": round(max(time.time() - arrived, 0), 3),
                        "output_tokens": event.usage.output,
                    }
                    line |= {"conversation": event.report.conversation, "body": exchange.replayable()}
                    await on(self._writing, self._write, line)
                yield event

    def _write(self, line: Json) -> None:
        """A whole line or nothing, and a full disk doesn't fail the request."""
        data, size = f"{json.dumps(line)}\n".encode(), self._file.seek(0, os.SEEK_END)
        try:
            if self._file.write(data) != len(data):
                self._file.truncate(size)
                raise OSError("there is no room for it")
        except OSError as error:
            logger.warning("A request was not recorded in %s: %s", self._path, error)
