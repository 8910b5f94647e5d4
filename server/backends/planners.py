"""A planner for each tenant, so that none reads another's ledger."""

import threading

from warmline.server.planner.planner import Planner


class Planners:
    """The tenants' planners, whose ledgers share one budget of memory."""

    def __init__(self, first: Planner, limit_bytes: int) -> None:
        self._first, self._limit, self._lock = first, limit_bytes, threading.Lock()
        self._planners: dict[str, Planner] = {}

    def planner(self, tenant: str) -> Planner:
        with self._lock:
            if tenant not in self._planners:
                self._planners[tenant] = self._first.twin() if self._planners else self._first
            return self._planners[tenant]

    def balance(self) -> None:
        """Past the budget, it is the largest ledger that forgets."""
        with self._lock:
            used = {tenant: planner.ledger.meter.used for tenant, planner in self._planners.items()}
        if (excess := sum(used.values()) - self._limit) > 0:
            largest = max(used, key=used.__getitem__)
            kept = max(used[largest] - excess, self._limit // len(used))
            self.planner(largest).ledger.trim(kept)
