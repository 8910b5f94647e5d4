"""What the inspector, the metrics and the trace are told of a run that has ended."""

from dataclasses import astuple

from opentelemetry.trace import Span

from warmline.server import metrics
from warmline.server.context.window import Window
from warmline.server.inspector.run import Run
from warmline.server.reply import End
from warmline.server.timeline import Timeline


def observe(run: Run, end: End, tenant: str, window: Window | None, timeline: Timeline, span: Span) -> None:
    """A run that called only the server's tools is hidden from the client, whose wait goes on."""
    called = [call.name for call in end.endings[0].message.calls] if end.endings else []
    run.hidden = tuple(called) if window and all(map(window.is_ours, called)) else ()
    if run.first_token_at:
        run.wait = timeline.wait(run.first_token_at, run.queue_s, run.prefill_s)
    if not run.hidden:
        timeline.heard()
        if run.wait:
            metrics.waited(tenant, sum(astuple(run.wait)))
    if span.is_recording() and (report := end.report):
        span.set_attributes({f"warmline.tokens.{name}": count for name, count in vars(end.usage).items()})
        span.set_attribute("warmline.changes", sorted({str(change.kind) for change in report.changes}))
        span.set_attribute("warmline.miss", report.miss.cause if report.miss else "")
