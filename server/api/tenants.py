"""Whose a request is."""

from starlette.requests import HTTPConnection

from warmline.server.users import EndUser

_OWNER = "warmline.owner"


def tenant_of(request: HTTPConnection) -> str:
    """Empty if the server has no keys. It is settled once, so it stands if the key is withdrawn meanwhile."""
    if _OWNER not in request.scope:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        # Anthropic's clients send theirs as `x-api-key`.
        keys = [bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
        request.scope[_OWNER] = next(filter(None, map(request.app.state.tenants.owner, keys)), "")
    return str(request.scope[_OWNER])


def user_in_query(request: HTTPConnection) -> EndUser | None:
    """`user` is given once for each id by which the end user's requests name them."""
    given = request.query_params.getlist("user")
    return EndUser.of(given) if given else None
