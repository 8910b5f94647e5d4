"""Keeps the engine running while the server drains.

systemd and a terminal's Ctrl-C signal every process at once, and vLLM's would each stop by themselves.
So they ignore a signal for as long as the HTTP process keeps a marker file, and that stops them itself.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from warmline.server.engine.summary import hide_expected

_VARIABLE = "WARMLINE_SERVING"


def marker_in(folder: Path) -> Path:
    """Call it before the engine's processes start."""
    os.environ[_VARIABLE] = str(marker := folder / "serving")
    return marker


def guard() -> None:
    """A general plugin. vLLM loads it in each engine and worker, after it has set their handlers."""
    hide_expected()
    is_child = multiprocessing.parent_process() and threading.current_thread() is threading.main_thread()
    if is_child and (marker := os.environ.get(_VARIABLE)):
        for number in (signal.SIGTERM, signal.SIGINT):
            if callable(handler := signal.getsignal(number)):
                signal.signal(number, partial(_unless_serving, Path(marker), handler))


def _unless_serving(marker: Path, handler: Callable[..., Any], *args: Any) -> None:
    if not marker.exists():
        handler(*args)
