"""What every request passes first: its key or host, its route, its size and its place in the queue."""

import re
from collections import Counter
from contextlib import nullcontext

from fastapi import HTTPException
from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warmline.server import metrics
from warmline.server.api.common import openai_error
from warmline.server.api.messages import Messages
from warmline.server.api.models import is_anthropic
from warmline.server.api.outcomes import followed
from warmline.server.api.tenants import tenant_of
from warmline.server.api.transport import MAX_BODY_BYTES, refused
from warmline.server.tenants import OPERATOR
from warmline.server.turn import RequestError

# These hold no tenant's text and change nothing.
_PROBES = re.compile(r"/(health|ping|metrics/?|load|version)")
_OPEN = re.compile(rf"{_PROBES.pattern}|/(openapi\.json|docs|inspector(/[\w.]*)?)")
# These keep tenants apart. vLLM's others share one cache or control the engine, so keys close them.
_SEPARATED = re.compile(
    r"/(v1/(models(/.+)?|(chat/)?completions|messages(/count_tokens)?|responses(/[^/]+(/input_items)?)?"
    r"|conversations(/[^/]+(/items(/[^/]+)?)?)?|warmline/.*)|tokenize|detokenize|tokenizer_info)/?"
)
_FIGURES = re.compile(r"/v1/warmline/(overview|failures|conversations(/.*)?|turns/[^/]+)", re.DOTALL)
_ADAPTERS = re.compile(r"/v1/(un)?load_lora_adapter")
HANDSHAKE = "warmline.handshake"  # in a WebSocket's scope: that scope as it came, with the client's own key
_TOO_LARGE = f"the request is larger than {MAX_BODY_BYTES >> 20} MB"


class AuthMiddleware:
    """The outermost middleware, which checks keys and limits before vLLM's own check of the key."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._inside: Counter[str] = Counter()  # by tenant

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope.get("method") == "OPTIONS":
            return await self._app(scope, receive, send)
        scope = _tidied({**scope, HANDSHAKE: scope} if scope["type"] == "websocket" else scope)
        request, path = HTTPConnection(scope), scope["path"].removeprefix(scope.get("root_path", ""))
        tenant = tenant_of(request)
        metrics.BY_TENANT.set(tenant == OPERATOR or not request.app.state.tenants.has_keys)
        queues = scope.get("method") == "POST" and not path.endswith(("/steer", "/ping"))
        with followed(request, path) as timeline:
            if refusal := self._refusal(request, path, tenant, queues):
                timeline.error = refusal
                error = Messages.error if _speaks_anthropic(request, path) else openai_error
                return await refused(error, refusal)(scope, receive, send)
            if tenant and (key := request.app.state.vllm_key):  # vLLM knows no named tenant's
                MutableHeaders(scope=scope)["authorization"] = f"Bearer {key}"
            self._inside[tenant] += queues
            try:
                async with request.app.state.measuring.paused() if queues else nullcontext():
                    await self._app(scope, _bounded(receive), send)
            finally:
                self._inside[tenant] -= queues

    def _refusal(self, request: HTTPConnection, path: str, tenant: str, queues: bool) -> RequestError | None:
        state = request.app.state
        host = request.headers.get("host", "")
        if not (state.tenants.has_keys or _PROBES.fullmatch(path) or state.hosts.allow(host)):
            problem = f"a server with no keys doesn't answer to the name {host[:80]!r}"
            return RequestError(
                f"{problem}. Start it with --allowed-hosts NAME, or with --api-key.", status=403
            )
        if request.scope["type"] == "websocket" and not _may_connect(request, host):
            problem = f"a web page at {request.headers['origin'][:80]!r} may not connect"
            return RequestError(f"{problem}. Start the server with --allowed-origins.", status=403)
        if state.tenants.has_keys and not _OPEN.fullmatch(path):
            if not tenant:
                return RequestError("the API key is missing or wrong", status=401)
            if _ADAPTERS.fullmatch(path):
                if tenant != OPERATOR:
                    return RequestError("only an operator's key can load or unload an adapter", status=403)
            elif tenant == OPERATOR and not (
                request.scope.get("method") == "GET" and _FIGURES.fullmatch(path)
            ):
                problem = "an operator's key only reads the inspector's figures, and loads adapters"
                return RequestError(problem, status=403)
            elif not _SEPARATED.fullmatch(path):
                return RequestError(f"a server with API keys has no route {path[:80]!r}", status=404)
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return RequestError(_TOO_LARGE, status=413)
        if queues and self._inside[tenant] >= (limit := state.args.warmline.server.max_requests):
            return RequestError(
                f"{limit} requests of yours are running or waiting, which is the limit", status=429
            )
        return None


def _may_connect(request: HTTPConnection, host: str) -> bool:
    """A browser lets any page open a WebSocket, and leaves the check to the server."""
    origin, allowed = request.headers.get("origin"), request.app.state.args.allowed_origins
    return origin is None or origin.partition("://")[2] == host or origin in allowed or "*" in allowed


def _tidied(scope: Scope) -> Scope:
    """Takes what HTTP allows, and the stray slashes that come of joining a base URL to a path.

    The server's own scope stays as it was, so it still sends no body for a HEAD.
    """
    path = re.sub(r"(?i)^https?://[^/]*", "", scope["path"])  # as a client writes it to a proxy
    path = re.sub(r"^/+(v1/)/*", r"/\1", path)
    if path.startswith("/v1/") and not path.startswith("/v1/warmline/"):
        path = path.rstrip("/")
    return {**scope, "path": path, **({"method": "GET"} if scope.get("method") == "HEAD" else {})}


def _speaks_anthropic(request: HTTPConnection, path: str) -> bool:
    return path.startswith("/v1/messages") or (path.startswith("/v1/models") and is_anthropic(request))


def _bounded(receive: Receive) -> Receive:
    """For a body that doesn't announce its length."""
    size = 0

    async def counted() -> Message:
        nonlocal size
        message = await receive()
        if (size := size + len(message.get("body", b""))) > MAX_BODY_BYTES:
            raise HTTPException(413, _TOO_LARGE)  # the one kind that FastAPI lets through
        return message

    return counted
