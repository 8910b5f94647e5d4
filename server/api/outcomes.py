"""Follows each request for a reply to its end, and tells the trace, the metrics and the inspector."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from starlette.requests import HTTPConnection

from warmline.server import metrics
from warmline.server.api.common import conversation_id
from warmline.server.api.tenants import tenant_of
from warmline.server.inspector.failures import CLIENT_LEFT, Failure, cause_of
from warmline.server.timeline import Timeline
from warmline.server.turn import RequestError

_ROUTES = ("/v1/chat/completions", "/v1/responses", "/v1/responses/compact", "/v1/messages")
_TIMELINE = "warmline.timeline"


def timeline_of(request: HTTPConnection) -> Timeline:
    timeline: Timeline = request.scope.get(_TIMELINE) or Timeline()
    return timeline


@contextmanager
def followed(request: HTTPConnection, path: str) -> Iterator[Timeline]:
    """A request that ends with neither an answer nor an error has been given up by its client."""
    if request.scope.get("method") != "POST" or path not in _ROUTES:
        yield Timeline()
        return
    timeline = request.scope[_TIMELINE] = Timeline(path, request.headers)
    with suppress(RequestError):
        timeline.conversation = conversation_id(request.headers)
    try:
        yield timeline
    finally:
        if not (timeline.error or timeline.is_answered):
            timeline.error = RequestError(
                "the client closed the connection, or timed out", status=CLIENT_LEFT
            )
        _report(request, path, timeline)


def _report(request: HTTPConnection, path: str, timeline: Timeline) -> None:
    state, tenant, error = request.app.state, tenant_of(request), timeline.error
    name = state.tenants.names.get(tenant, "")
    status, cause = (error.status, cause_of(error)) if error else (200, "")
    timeline.end(name, status, cause)
    metrics.REQUESTS.labels(name, cause or "served").inc()
    if error and name:
        seconds = time.monotonic() - timeline.began
        failure = Failure(
            time.time(),
            path,
            timeline.conversation,
            status,
            cause,
            str(error),
            seconds,
            timeline.spent(),
            timeline.miss,
        )
        state.warmline.records.fail(tenant, failure)
