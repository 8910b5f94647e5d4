"""Where one request's time goes: for the inspector, and as OpenTelemetry spans.

A span holds names and counts of ours. It never holds text from a request, or an error's words.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from warmline.server.reply import Miss
from warmline.server.turn import RequestError

_TRACER = trace.get_tracer("warmline")  # vLLM's --otlp-traces-endpoint gives it somewhere to go
_W3C = TraceContextTextMapPropagator()


@dataclass(frozen=True)
class Wait:
    """The seconds until a first token, in parts that add up to them."""

    summary: float
    steps: float  # earlier runs of the same request, and the server's tools
    queue: float
    prefill: float
    other: float  # reading, planning and compiling; on another backend, all of its time


class Timeline:
    """One request from its arrival to its end."""

    def __init__(self, route: str = "", headers: Mapping[str, str] | None = None) -> None:
        """Without a `route` it makes no spans."""
        self.began = self._waiting_since = time.monotonic()
        self._seconds = defaultdict[str, float](float)  # by step, since the client last heard from us
        self._span: trace.Span = trace.INVALID_SPAN
        if route:
            self._span = _TRACER.start_span(
                f"POST {route}", _W3C.extract(headers or {}), trace.SpanKind.SERVER
            )
        self.conversation = ""
        self.is_answered = False
        self.miss: Miss | None = None  # of a run that was given up
        self.error: RequestError | None = None

    @contextmanager
    def step(self, name: str) -> Iterator[trace.Span]:
        """Spans are never made current: a generator's steps run in several tasks."""
        began = time.monotonic()
        own: trace.Span = trace.INVALID_SPAN
        if self._span.is_recording():
            own = _TRACER.start_span(f"warmline.{name}", trace.set_span_in_context(self._span))
        try:
            yield own
        finally:
            own.end()
            self._seconds[name] += time.monotonic() - max(began, self._waiting_since)

    def headers(self) -> dict[str, str]:
        """They put the span of vLLM, or of another backend, under this request's."""
        headers: dict[str, str] = {}
        _W3C.inject(headers, trace.set_span_in_context(self._span))
        return headers

    def wait(self, first_token_at: float, queue: float, prefill: float) -> Wait:
        """For the run that is under way."""
        steps = self._seconds["run"] + self._seconds["tools"]
        parts = self._seconds["summary"], steps, queue, prefill
        return Wait(*parts, max(first_token_at - self._waiting_since - sum(parts), 0))

    def spent(self) -> dict[str, float]:
        """The seconds since the client last had a reply, for a request that has failed."""
        own, total = self._seconds, time.monotonic() - self._waiting_since
        parts = {
            "summary": own["summary"],
            "tools": own["tools"],
            "model": own["run"] - own["plan"] - own["mask"],
        }
        return {
            name: max(seconds, 0)
            for name, seconds in (parts | {"preparing": total - sum(parts.values())}).items()
        }

    def heard(self) -> None:
        """The client has had a reply, so the wait for any further run starts now."""
        self._waiting_since = time.monotonic()
        self._seconds.clear()

    def end(self, tenant: str, status: int, cause: str) -> None:
        self._span.set_attributes({"warmline.tenant": tenant, "http.response.status_code": status})
        if cause:
            self._span.set_attribute("error.type", cause)
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()
