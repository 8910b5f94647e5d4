"""Each API key is a tenant."""

import hashlib

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send


class AnthropicKey:
    """Middleware: vLLM checks only `Authorization`, and Anthropic's clients send `x-api-key`."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            headers = MutableHeaders(scope=scope)
            if "x-api-key" in headers:
                headers.setdefault("authorization", f"Bearer {headers['x-api-key']}")
        await self.app(scope, receive, send)


def tenant_of(request: Request) -> str:
    """Also the tenant's cache salt, so it can't be derived without the key. Empty if there are no keys."""
    if not request.app.state.has_keys:
        return ""
    key = request.headers.get("authorization", "").partition(" ")[2]
    return hashlib.sha256(f"warmline tenant {key}".encode()).hexdigest()
