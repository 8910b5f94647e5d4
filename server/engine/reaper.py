"""Ends the server's other processes when it is killed. vLLM's engine would live on, with its GPU memory."""

import select
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_LOOK_S = 1.0


@contextmanager
def reaping(folder: Path) -> Iterator[None]:
    """Starts a small process that waits for ours to end. It then also removes `folder`."""
    command = [sys.executable, "-P", __file__, str(folder)]
    reaper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    try:
        yield
    finally:
        reaper.kill()  # an orderly end stops the others by itself
        reaper.communicate()


def _watch(folder: str) -> None:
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


if __name__ == "__main__":
    _watch(sys.argv[1])
