"""Whose a request is."""

from starlette.requests import HTTPConnection

from warmline.server.tenants import tenant_for

__all__ = ["tenant_for", "tenant_of"]

_OWNER = "warmline.owner"


def tenant_of(request: HTTPConnection) -> str:
    """Empty if the server has no keys. It is settled once, so it stands if the key is withdrawn meanwhile."""
    if _OWNER not in request.scope:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        # Anthropic's clients send theirs as `x-api-key`.
        keys = [bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
        request.scope[_OWNER] = next(filter(None, map(request.app.state.tenants.owner, keys)), "")
    return str(request.scope[_OWNER])
