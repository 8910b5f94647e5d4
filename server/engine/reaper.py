"""Ends the server's other processes when it is killed. vLLM's engine would live on, with its GPU memory."""

import select
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import escape
from pathlib import Path

import psutil

_LOOK_S = 1.0


@contextmanager
def reaping(folder: Path, engine_id: str = "") -> Iterator[None]:
    """Starts a small process that waits for ours to end. It then removes `folder` and the RAM tier."""
    command = [sys.executable, "-P", __file__, str(folder), engine_id]
    reaper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0)
    try:
        yield
    finally:
        reaper.kill()  # an orderly end stops the others by itself
        reaper.communicate()
        _free_tier(engine_id)


def _free_tier(engine_id: str) -> None:
    """Its memory has a name only while the engine starts."""
    for path in Path("/dev/shm").glob(f"vllm_offload_{escape(engine_id)}*") if engine_id else ():
        path.unlink(missing_ok=True)


def _watch(folder: str, engine_id: str) -> None:
    """Orphans can't be traced to their parent, so they are listed while it lives."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    own = psutil.Process()
    server, known = psutil.Process(own.ppid()), set[psutil.Process]()
    while not select.select([sys.stdin], [], [], _LOOK_S)[0]:  # the pipe closes with the server
        with suppress(psutil.Error):
            known.update(server.children(recursive=True))
            known = {process for process in known if process.is_running()}
    for process in known - {own}:
        with suppress(psutil.Error):  # psutil tells a process from a later one with its id
            # Python's tracker frees the others' shared memory, and then ends by itself.
            if "resource_tracker" not in "".join(process.cmdline()):
                process.kill()
    shutil.rmtree(folder, ignore_errors=True)
    _free_tier(engine_id)


if __name__ == "__main__":
    _watch(*sys.argv[1:])
