"""Learns how soon conversations come back, and so how long their blocks are worth holding."""

from collections import OrderedDict, deque
from typing import NamedTuple

from warmline.scheduler.timing import Line

_SAMPLES = 128
_TRUSTED = 4  # samples before a tool's own figures replace those of all tools
_REMEMBERED = 4096
_MEAN_PLACE = 0.6  # of the tokens that a miss recomputes, as a share of the prompt: its head stays cached
_ANY_CALL = "\0"
NO_CALL = ""

# Until something is learned. In traces of Claude Code, a result takes about 8 s and a person about 67 s.
_PRIORS = {_ANY_CALL: (2.0, 5.0, 8.0, 15.0), NO_CALL: (30.0, 60.0, 90.0, 300.0)}
_SLOW_S = (
    10.0  # a conversation whose recent pauses are longer tends to go on so, as when a person approves calls
)


class _Pause(NamedTuple):
    tenant: str
    tool: str
    since: float
    pace_s: float  # of its conversation's pauses before


class ReturnEstimator:
    """An estimate of how long a conversation's blocks are worth holding while a tool runs."""

    def __init__(self, horizon_s: float) -> None:
        """A turn with no successor within `horizon_s` counts as one that never got any."""
        self._horizon = horizon_s
        self._pauses: OrderedDict[tuple[str, str, bool], deque[float]] = OrderedDict()
        self._paused: OrderedDict[str, _Pause] = OrderedDict()
        self._token_s = Line(64)  # of prefill, by its place in the prompt

    def prefilled(self, tokens: int, seconds: float, position: float = 0) -> None:
        self._token_s.add(position, seconds / tokens)

    def paused(self, lease: str, tenant: str, tool: str, now: float, pace_s: float = 0) -> None:
        self._paused[lease] = _Pause(tenant, tool, now, pace_s)
        while (
            len(self._paused) > _REMEMBERED or now - next(iter(self._paused.values())).since > self._horizon
        ):
            self._learn(self._paused.popitem(last=False)[1], self._horizon)

    def resumed(self, lease: str, now: float) -> float:
        """The conversation's pace: a running mean of its pauses."""
        if not (pause := self._paused.pop(lease, None)):
            return 0
        self._learn(pause, now - pause.since)
        return 0.7 * pause.pace_s + 0.3 * min(now - pause.since, 6 * _SLOW_S)

    def _learn(self, pause: _Pause, seconds: float) -> None:
        for name in {pause.tool, _ANY_CALL if pause.tool else NO_CALL}:
            key = pause.tenant, name, pause.pace_s > _SLOW_S
            samples = self._pauses.pop(key, None) or deque(_PRIORS.get(name, ()), _SAMPLES)
            samples.append(seconds)
            self._pauses[key] = samples
        while len(self._pauses) > _REMEMBERED:
            self._pauses.popitem(last=False)

    def hold_s(self, tenant: str, tool: str, pool_tokens: int, tokens: int = 0, pace_s: float = 0) -> float:
        """How long to keep cold requests out of the blocks of a turn of so many `tokens`.

        A recompute stalls the whole pool, and a hold idles only the turn's own share. Both grow with
        the turn's size, so a hit is worth as many seconds of holding as it takes to fill the pool, at the
        speed of this turn's prefill. Half of that is counted, since others decode while a prefill runs.
        """
        worth = pool_tokens * self._token_s.at(tokens * _MEAN_PLACE) / 2
        kind, is_slow = _ANY_CALL if tool else NO_CALL, pace_s > _SLOW_S
        own = self._pauses.get((tenant, tool, is_slow), ())
        pauses = sorted(
            own if len(own) >= _TRUSTED else self._pauses.get((tenant, kind, is_slow), _PRIORS[kind])
        )
        best, best_gain, waited = 0.0, 0.0, 0.0
        for hits, pause in enumerate(pauses, 1):
            waited += pause
            gain = hits * worth - waited - (len(pauses) - hits) * pause
            if gain > best_gain:
                best, best_gain = pause, gain
        return best and 1.2 * best + 0.5  # the next pause won't be exactly one of these
