"""Learns how soon conversations come back, and so how long their blocks are worth holding."""

from collections import OrderedDict, deque

_SAMPLES = 64
_TRUSTED = 4  # samples before a tool's own figures replace those of all tools
_REMEMBERED = 4096
_ANY_CALL = "\0"
NO_CALL = ""

# Until something is learned. In traces of Claude Code, a result takes about 8 s and a person about 67 s.
_PRIORS = {_ANY_CALL: (2.0, 5.0, 8.0, 15.0), NO_CALL: (30.0, 60.0, 90.0, 300.0)}


class ReturnEstimator:
    """An estimate of how long a conversation's blocks are worth holding while a tool runs."""

    def __init__(self, horizon_s: float) -> None:
        """A turn with no successor within `horizon_s` counts as one that never got any."""
        self._horizon = horizon_s
        self._pauses: OrderedDict[tuple[str, str], deque[float]] = OrderedDict()
        self._paused: OrderedDict[str, tuple[str, str, float]] = OrderedDict()
        self._seconds_per_token: float | None = None

    def prefilled(self, tokens: int, seconds: float) -> None:
        rate, known = seconds / tokens, self._seconds_per_token
        self._seconds_per_token = rate if known is None else 0.95 * known + 0.05 * rate

    def paused(self, lease: str, tenant: str, tool: str, now: float) -> None:
        self._paused[lease] = (tenant, tool, now)
        while len(self._paused) > _REMEMBERED or now - next(iter(self._paused.values()))[2] > self._horizon:
            tenant, tool, _ = self._paused.popitem(last=False)[1]
            self._learn(tenant, tool, self._horizon)

    def resumed(self, lease: str, now: float) -> None:
        if pause := self._paused.pop(lease, None):
            tenant, tool, since = pause
            self._learn(tenant, tool, now - since)

    def _learn(self, tenant: str, tool: str, seconds: float) -> None:
        for name in {tool, _ANY_CALL if tool else NO_CALL}:
            samples = self._pauses.pop((tenant, name), None) or deque(_PRIORS.get(name, ()), _SAMPLES)
            samples.append(seconds)
            self._pauses[tenant, name] = samples
        while len(self._pauses) > _REMEMBERED:
            self._pauses.popitem(last=False)

    def hold_s(self, tenant: str, tool: str, pool_tokens: int) -> float:
        """How long to keep cold requests out of a turn's blocks.

        A recompute stalls the whole pool, and a hold idles only the turn's own share. Both grow with
        the turn's size, so a hit is worth as many seconds of holding as it takes to fill the pool.
        Half of that is counted, since others decode and pause while a prefill runs.
        """
        worth = pool_tokens * (self._seconds_per_token or 0) / 2
        kind = _ANY_CALL if tool else NO_CALL
        own = self._pauses.get((tenant, tool), ())
        pauses = sorted(own if len(own) >= _TRUSTED else self._pauses.get((tenant, kind), _PRIORS[kind]))
        best, best_gain, waited = 0.0, 0.0, 0.0
        for hits, pause in enumerate(pauses, 1):
            waited += pause
            gain = hits * worth - waited - (len(pauses) - hits) * pause
            if gain > best_gain:
                best, best_gain = pause, gain
        return best and 1.2 * best + 0.5  # the next pause won't be exactly one of these
