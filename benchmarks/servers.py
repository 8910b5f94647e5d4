"""Starts Warmline or stock vLLM on a free loopback port, with the same defaults."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx

COMMANDS = {
    "stock": [sys.executable, "-P", "-m", "warmline.server.engine.launch"],
    "warmline": [sys.executable, "-P", "-m", "warmline.server.cli", "serve"],
}
_START_S = 3600  # the first start downloads the weights
_STOP_S = 30


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def running(command: Sequence[str], log_path: Path, cwd: Path | None = None) -> Iterator[str]:
    """It has also measured its rewrites: that takes the CPU, and each verdict changes its speed."""
    with started(command, log_path, cwd) as (url, _):
        wait_for_verdicts(url)
        yield url


@contextmanager
def started(
    command: Sequence[str], log_path: Path, cwd: Path | None = None
) -> Iterator[tuple[str, "subprocess.Popen[bytes]"]]:
    """A healthy server and its URL. Raises RuntimeError with the end of its log if it doesn't start."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with log_path.open("w") as log:
        process = subprocess.Popen(
            [*command, "--port", str(port)], stdout=log, stderr=log, cwd=cwd, start_new_session=True
        )
        try:
            deadline = time.monotonic() + _START_S
            while not _is_healthy(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    tail = log_path.read_text(errors="replace")[-3000:]
                    raise RuntimeError(f"the server did not start. {log_path} ends:\n{tail}")
                time.sleep(0.5)
            yield url, process
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_S)
            with suppress(ProcessLookupError):  # its workers, in the group that we made for it
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def wait_for_verdicts(url: str, key: str = "") -> None:
    while (shown := _overview(url, key)) and shown["rewrites"]["running"]:
        time.sleep(1)


def gained(url: str, key: str | None, since: int | None = 0) -> int | None:
    """The tokens that a server says it has gained over stock vLLM. None if it is not Warmline."""
    return tokens - (since or 0) if (tokens := _overview(url, key).get("gained_tokens")) is not None else None


def _overview(url: str, key: str | None) -> dict[str, Any]:
    address = f"{url.rstrip('/').removesuffix('/v1')}/v1/warmline/overview"
    shown = httpx.get(
        address, headers={"authorization": f"Bearer {key}"} if key else {}, timeout=_STOP_S, trust_env=False
    )
    return dict(shown.json()) if shown.is_success else {}


def _is_healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False
