"""Warmline's series on vLLM's /metrics."""

from collections.abc import Iterator
from pathlib import Path

from prometheus_client import Counter
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from warmline.scheduler.gauges import SERIES, read_gauges
from warmline.server.reply import Report, Usage

PLANNER_FAULTS = Counter("warmline_planner_faults", "Turns served plainly because planning failed")
_PROMPT = Counter("warmline_prompt_tokens", "Prompt tokens, by where they came from", ["source"])
_MISSED = Counter("warmline_missed_tokens", "Prompt tokens computed because of a miss", ["cause"])


def count(report: Report, usage: Usage) -> None:
    _PROMPT.labels("cache").inc(usage.cached)
    _PROMPT.labels("computed").inc(usage.prompt - usage.cached)
    if report.miss:
        _MISSED.labels(report.miss.cause).inc(report.miss.tokens)


class SchedulerCollector(Collector):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def collect(self) -> Iterator[Metric]:
        for name, value in read_gauges(self._folder).items():
            family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            yield family(f"warmline_{name}", SERIES[name], value)
