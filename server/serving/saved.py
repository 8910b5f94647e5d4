"""Each conversation's last turn, on disk beside the disk tier, so that after a restart its next prompt is
planned as it would have been, and finds its blocks.

It is a cache: what another model, template or release wrote is removed unread.
"""

import io
import logging
import pickle
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, is_dataclass
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from warmline.scheduler.files import Files, owner_of
from warmline.server.history import Filed
from warmline.server.memory import Chain, Charge, links_of
from warmline.server.planner.agents import Agent
from warmline.server.planner.ledger import Entry, Ledger
from warmline.server.planner.view import Head
from warmline.server.rendering.encoding import TokenSpan
from warmline.server.users import EndUser

_DELAY_S = 2.0  # so that a fast loop's turns are not all written
_PLAIN = {
    ("array", "array"),
    ("array", "_array_reconstructor"),
    ("datetime", "datetime"),
    ("builtins", "range"),
    (TokenSpan.__module__, TokenSpan.__name__),
}
_MODULES = {
    f"warmline.server.{name}"
    for name in """changes history turn users serving.saved rendering.encoding rendering.script planner.agents
    planner.floating planner.ledger planner.places planner.view""".split()
}

logger = logging.getLogger("vllm.warmline")


@dataclass(frozen=True)
class SavedTurn:
    """What the index, the ledger and the agents know of a turn."""

    filed: Filed
    entry: Entry
    agent: Agent
    end_user: EndUser


class SavedTurns:
    """The files, and the thread that writes them."""

    def __init__(self, folder: Path, limit_bytes: int, stamp: str) -> None:
        """`stamp` stands for all that makes a prompt's tokens. Raises OSError."""
        self._files, self._stamp = Files(folder, limit_bytes), stamp
        self._due: dict[tuple[str, str, bool], Callable[[], SavedTurn]] = {}
        self._writing, self._closed = threading.Lock(), threading.Event()
        threading.Thread(target=self._work, daemon=True).start()

    def add(self, tenant: str, conversation: str, is_side: bool, made: Callable[[], SavedTurn]) -> None:
        """A side request, such as one for a title, doesn't take the place of the agent's own turn."""
        self._due[tenant, conversation, is_side] = made

    def forget(self, tenant: str, conversation: str) -> None:
        with self._writing:
            for is_side in (False, True):
                self._due.pop((tenant, conversation, is_side), None)
            self._files.forget(owner_of(tenant, conversation))

    def read(self, ledger_of: Callable[[str], Ledger]) -> Iterator[tuple[str, SavedTurn]]:
        """Each with its tenant, oldest first."""
        for name in self._files.names():
            try:
                if name.startswith(self._stamp) and (data := self._files.read(name)):
                    tenant, _, rest = bytes(data).partition(b"\0")
                    yield tenant.decode(), _Reader(rest, ledger_of(tenant.decode())).load()
                    continue
            except Exception as error:  # unpickling may raise anything
                logger.warning("A saved turn can't be read, so its next one may miss the cache: %r", error)
            self._files.drop([name])

    def close(self) -> None:
        self._closed.set()
        self.write()
        self._files.close()

    def write(self) -> None:
        for key in list(self._due):
            with self._writing:
                try:
                    if made := self._due.pop(key, None):
                        (tenant, conversation, is_side), data = key, io.BytesIO()
                        data.write(f"{tenant}\0".encode())
                        _Writer(data, pickle.HIGHEST_PROTOCOL).dump(made())
                        owner = owner_of(tenant, conversation)
                        self._files.write(owner, f"{self._stamp}{owner}{is_side:d}", data.getvalue())
                except Exception:  # a fault of ours costs speed
                    logger.exception("A turn was not saved")

    def _work(self) -> None:
        while not self._closed.wait(_DELAY_S):
            self.write()


def _head(*parts: Any) -> None:
    """Stands in the file for `Ledger.head`."""


def _charge(size: int) -> None:
    """Stands in the file for a `Charge` on the ledger's meter."""


def _chain(links: list[tuple[tuple[Any, ...], Charge]]) -> Chain[Any] | None:
    chain = None
    for items, charge in links:
        chain = Chain(chain, items, charge)
    return chain


class _Writer(pickle.Pickler):
    """A long conversation's chains are too deep for pickle, so they are written flat."""

    dispatch_table: ClassVar[Any] = {  # type: ignore[misc]
        Head: lambda head: (_head, (head.system, head.tools)),
        Charge: lambda charge: (_charge, (charge.size,)),
        Chain: lambda chain: (_chain, ([(link.items, link.charge) for link in links_of(chain)],)),
    }


class _Reader(pickle.Unpickler):
    """It makes our frozen values and nothing else, so a file can't run code."""

    def __init__(self, data: bytes, ledger: Ledger) -> None:
        super().__init__(io.BytesIO(data))
        self._own = {"_head": ledger.head, "_charge": partial(Charge, ledger.meter), "_chain": _chain}

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name in self._own:
            return self._own[name]
        if (module, name) in _PLAIN:
            return super().find_class(module, name)
        kind = super().find_class(module, name) if module in _MODULES and "." not in name else None
        if (
            isinstance(kind, type)
            and kind.__module__ == module
            and (is_dataclass(kind) or issubclass(kind, Enum))
        ):
            return kind
        raise pickle.UnpicklingError(f"{module}.{name} has no place in a saved turn")
