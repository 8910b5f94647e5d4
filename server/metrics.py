"""Warmline's series on vLLM's /metrics."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from warmline.scheduler.gauges import SERIES
from warmline.server.reply import Gain, Report, Usage

PLANNER_FAULTS = Counter("warmline_planner_faults", "Turns served plainly because planning failed")
ROOM = Gauge("warmline_room", "The share of the cache that is free for new conversations")
AHEAD = Counter("warmline_prefilled_ahead_tokens", "Tokens of likely next prompts, prefilled while idle")
MASKS = Counter("warmline_masked_runs", "Runs of the model under a mask, by where it was enforced", ["where"])

_TENANTS = CollectorRegistry()  # the series whose first label is a tenant
_Counter, _Histogram = partial(Counter, registry=_TENANTS), partial(Histogram, registry=_TENANTS)
REQUESTS = _Counter("warmline_requests", "Requests for a reply, by how they ended", ["tenant", "outcome"])
_PROMPT = _Counter("warmline_prompt_tokens", "Prompt tokens, by where they came from", ["tenant", "source"])
_LOADED = _Counter("warmline_loaded_tokens", "Cached prompt tokens that came from a tier", ["tenant", "tier"])
_OUTPUT = _Counter("warmline_output_tokens", "Tokens that the model wrote", ["tenant"])
_MISSED = _Counter("warmline_missed_tokens", "Prompt tokens computed because of a miss", ["tenant", "cause"])
_GAINED = Gauge(
    "warmline_gained_tokens", "Prompt tokens gained over stock vLLM", ["tenant", "cause"], registry=_TENANTS
)
TOKEN_S = Gauge(
    "warmline_prefill_token_seconds", "What a gained token is worth: the mean time to prefill one"
)
_SECONDS = [0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300]
_WAITS = _Histogram("warmline_first_token_seconds", "What clients waited", ["tenant"], buckets=_SECONDS)
_SHARES = [tenth / 10 for tenth in range(1, 11)]
_USAGE = _Histogram("warmline_window_usage", "A prompt's share of its window", ["tenant"], buckets=_SHARES)
_STALENESS = _Histogram(
    "warmline_window_staleness", "A prompt's share that is not drawn on", ["tenant"], buckets=_SHARES
)
_PARTS = _Counter("warmline_window_tokens", "Tokens of all windows, by what they hold", ["tenant", "part"])
_WARNINGS = _Counter("warmline_window_warnings", "Turns whose head was too large", ["tenant", "kind"])
REDUCTION_FAULTS = Counter("warmline_reduction_faults", "Reductions that were due and failed", ["kind"])

TENANT_NAMES = {"": "default"}  # by id, which says too much of a key to be a label
BY_TENANT = ContextVar("by_tenant", default=False)  # whether this request may see each tenant's rows


def count(report: Report, usage: Usage, gain: Gain, tenant: str = "") -> None:
    gained(gain, tenant)
    name = TENANT_NAMES.get(tenant, "")
    _PROMPT.labels(name, "cache").inc(usage.cached)
    _PROMPT.labels(name, "computed").inc(usage.prompt - usage.cached)
    _OUTPUT.labels(name).inc(usage.output)
    if report.cached_in:
        _LOADED.labels(name, "ram").inc(report.cached_in.ram)
        _LOADED.labels(name, "disk").inc(report.cached_in.disk)
    if report.miss:
        _MISSED.labels(name, report.miss.cause).inc(report.miss.tokens)
    if health := report.context:
        _USAGE.labels(name).observe(health.usage)
        _STALENESS.labels(name).observe(health.staleness)
        for part, tokens in vars(health.composition).items():
            _PARTS.labels(name, part).inc(tokens)
        for kind in health.warnings:
            _WARNINGS.labels(name, kind).inc()


def gained(gain: Gain, tenant: str) -> None:
    for cause, tokens in vars(gain).items():
        _GAINED.labels(TENANT_NAMES.get(tenant, ""), cause).inc(tokens)


def waited(tenant: str, seconds: float) -> None:
    _WAITS.labels(TENANT_NAMES.get(tenant, "")).observe(seconds)


class TenantCollector(Collector):
    """A collector of the tenants' series: a row for each, or else only their totals."""

    def collect(self) -> Iterator[Metric]:
        for family in _TENANTS.collect():
            yield family if BY_TENANT.get() else _summed(family)


def _summed(family: Metric) -> Metric:
    totals: dict[tuple[str, tuple[tuple[str, str], ...]], float] = {}
    for sample in family.samples:
        if not sample.name.endswith("_created"):
            key = sample.name, tuple(label for label in sample.labels.items() if label[0] != "tenant")
            totals[key] = totals.get(key, 0) + sample.value
    summed = Metric(family.name, family.documentation, family.type)
    for (name, labels), value in totals.items():
        summed.add_sample(name, dict(labels), value)
    return summed


class SchedulerCollector(Collector):
    """A collector of the gauges that the schedulers write."""

    def __init__(self, read: Callable[[], dict[str, float]]) -> None:
        self._read = read

    def collect(self) -> Iterator[Metric]:
        for name, value in self._read().items():
            family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            yield family(f"warmline_{name}", SERIES[name], value)
