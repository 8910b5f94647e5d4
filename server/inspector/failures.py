"""Requests that got no whole reply."""

from dataclasses import dataclass, field

from warmline.server.reply import Miss
from warmline.server.turn import RequestError, TooLong

CLIENT_LEFT = 499
WITHOUT_TEXT = ("too_long", "too_large", "too_many_requests", "client_left")  # their words quote no request

_CAUSES = {
    401: "wrong_key",
    403: "wrong_key",
    404: "not_found",
    413: "too_large",
    429: "too_many_requests",
    CLIENT_LEFT: "client_left",
    502: "backend_failed",
    503: "unavailable",
    504: "backend_timed_out",
    507: "store_failed",
}


@dataclass(frozen=True)
class Failure:
    """The record of a request that was refused, failed or was given up."""

    at: float
    path: str
    conversation: str
    status: int  # that it had, or would have had if its stream had not begun
    cause: str
    message: str
    seconds: float
    spent: dict[str, float] = field(default_factory=dict)  # those seconds, as `Timeline.spent` parts them
    miss: Miss | None = None  # that it was computing


def cause_of(error: RequestError) -> str:
    if isinstance(error, TooLong):
        return "too_long"
    return _CAUSES.get(error.status, "invalid_request" if error.status < 500 else "server_error")
