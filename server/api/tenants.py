"""Each API key is a tenant."""

import hashlib

from starlette.requests import HTTPConnection


def tenant_for(key: str) -> str:
    """It goes into the tenant's cache salt, so it can't be derived without the key."""
    return hashlib.sha256(f"warmline tenant {key}".encode()).hexdigest()


def tenant_of(request: HTTPConnection) -> str:
    """Empty if the server has no keys. Anthropic's clients send theirs as `x-api-key`."""
    if not request.app.state.tenants:
        return ""
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    keys = [bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
    return next((tenant for tenant in map(tenant_for, keys) if tenant in request.app.state.tenants), "")
