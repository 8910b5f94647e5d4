"""Warmline's series on vLLM's /metrics."""

from collections.abc import Callable, Iterator

from prometheus_client import Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from warmline.scheduler.gauges import SERIES
from warmline.server.reply import Report, Usage

PLANNER_FAULTS = Counter("warmline_planner_faults", "Turns served plainly because planning failed")
AHEAD = Counter("warmline_prefilled_ahead_tokens", "Tokens of likely next prompts, prefilled while idle")
MASKS = Counter("warmline_masked_runs", "Runs of the model under a mask, by where it was enforced", ["where"])
_PROMPT = Counter("warmline_prompt_tokens", "Prompt tokens, by where they came from", ["source"])
_MISSED = Counter("warmline_missed_tokens", "Prompt tokens computed because of a miss", ["cause"])
_SHARES = [tenth / 10 for tenth in range(1, 11)]
_USAGE = Histogram("warmline_window_usage", "A prompt's share of its window", buckets=_SHARES)
_STALENESS = Histogram("warmline_window_staleness", "A prompt's share that is not drawn on", buckets=_SHARES)
_PARTS = Counter("warmline_window_tokens", "Tokens of all windows, by what they hold", ["part"])
_WARNINGS = Counter("warmline_window_warnings", "Turns whose head was too large", ["kind"])
REDUCTION_FAULTS = Counter("warmline_reduction_faults", "Reductions that were due and failed", ["kind"])


def count(report: Report, usage: Usage) -> None:
    _PROMPT.labels("cache").inc(usage.cached)
    _PROMPT.labels("computed").inc(usage.prompt - usage.cached)
    if report.miss:
        _MISSED.labels(report.miss.cause).inc(report.miss.tokens)
    if health := report.context:
        _USAGE.observe(health.usage)
        _STALENESS.observe(health.staleness)
        for part, tokens in vars(health.composition).items():
            _PARTS.labels(part).inc(tokens)
        for kind in health.warnings:
            _WARNINGS.labels(kind).inc()


class SchedulerCollector(Collector):
    """A collector of the gauges that the schedulers write."""

    def __init__(self, read: Callable[[], dict[str, float]]) -> None:
        self._read = read

    def collect(self) -> Iterator[Metric]:
        for name, value in self._read().items():
            family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            yield family(f"warmline_{name}", SERIES[name], value)
