"""The inspector's page, and the routes that it reads."""

import asyncio
from dataclasses import asdict
from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse, RedirectResponse

from warmline.server.api.tenants import tenant_of
from warmline.server.api.transport import AS_TEXT, OwnRoute, service_of
from warmline.server.inspector import views
from warmline.server.inspector.records import Account, Served
from warmline.server.tenants import OPERATOR
from warmline.server.turn import Json, RequestError

router = APIRouter(route_class=OwnRoute)

_PAGE = {file.name: file.read_bytes() for file in (files("warmline.server.inspector") / "page").iterdir()}
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_POLICY = {"Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"}
_PRIVATE = {"Cache-Control": "no-store"}


@router.get("/inspector", include_in_schema=False)
@router.get("/inspector/", include_in_schema=False)
@router.get("/inspector/{name}", include_in_schema=False)
async def page(request: Request) -> Response:
    if (name := request.path_params.get("name", "index.html")) not in _PAGE:
        raise RequestError(f"the inspector has no file {name[:80]!r}", status=404)
    if name == "index.html" and not request.url.path.endswith("/inspector"):  # its links are relative
        return RedirectResponse("../inspector")
    return Response(_PAGE[name], media_type=_TYPES[PurePath(name).suffix], headers=_POLICY | AS_TEXT)


@router.get("/v1/warmline/overview")
async def overview(request: Request) -> Response:
    state, accounts = request.app.state, service_of(request).records.accounts
    shown = views.overview(_account(request), state.read_gauges(), state.block_tokens)
    shown |= {"tenant": state.tenants.names[_tenant(request)], "has_keys": state.tenants.has_keys}
    service = service_of(request)
    shown["gain"] = views.gain(_account(request).totals, service.records.token_s(), service.estimated)
    shown["rewrites"] = state.measuring.json()
    if _is_operator(request):
        shown["tenants"] = [views.summary(accounts[one], name) for one, name in state.tenants.names.items()]
    return _answer(request, shown)


@router.get("/v1/warmline/conversations")
async def conversations(request: Request) -> Response:
    if (order := request.query_params.get("sort", "latest")) not in views.ORDERS:
        raise RequestError(f"sort: it must be one of {', '.join(views.ORDERS)}", "sort")
    words = request.query_params.get("q", "")
    found = views.found(_account(request), words, order, reads_titles=not _is_operator(request))
    failed = views.failed(_account(request))
    listed = [views.listed(one) | {"failed": failed[one.id]} for one in found[_page(request)]]
    return _answer(request, {"conversations": listed, "total": len(found)})


@router.get("/v1/warmline/failures")
async def failures(request: Request) -> Response:
    name, words = request.query_params.get("conversation"), request.query_params.get("q", "")
    found = views.failures(_account(request), name, words, reads_messages=not _is_operator(request))
    return _answer(request, {"failures": list(map(asdict, found[_page(request)])), "total": len(found)})


@router.get("/v1/warmline/conversations/{name:path}")
async def conversation(name: str, request: Request) -> Response:
    name = name or request.query_params.get("id", "")  # a client would resolve ".." in a path
    if (known := _account(request).conversations.get(name)) is None:
        raise RequestError(f"no conversation {name[:80]!r} is known", status=404)
    detailed = views.detailed(known)
    window = None if "brief" in request.query_params else await _window(request, known.turns[-1])
    return _answer(request, detailed | {"window": window})


@router.get("/v1/warmline/turns/{name}")
async def turn(name: str, request: Request) -> Response:
    served = _turn(request, name)
    shown = views.figures(served) | views.neighbours(_account(request), served)
    return _answer(request, shown | {"window": await _window(request, served)})


@router.get("/v1/warmline/turns/{name}/window")
async def download(name: str, request: Request) -> Response:
    served = _turn(request, name)
    if (window := await _window(request, served)) is None:
        raise RequestError("this turn's text was not kept", status=404)
    saved = {"Content-Disposition": f'attachment; filename="{served.id}.txt"'}
    text = "".join(segment["text"] for segment in window["segments"])
    return PlainTextResponse(text, headers=saved | AS_TEXT | _PRIVATE)


def _answer(request: Request, shown: Json) -> Response:
    return JSONResponse(views.without_prompts(shown) if _is_operator(request) else shown, headers=_PRIVATE)


def _is_operator(request: Request) -> bool:
    return tenant_of(request) == OPERATOR


def _tenant(request: Request) -> str:
    """Whose traffic is shown. Only an operator has a choice, and by default sees the first tenant's."""
    own, asked = tenant_of(request), request.query_params.get("tenant")
    for tenant, name in request.app.state.tenants.names.items():
        if own in (tenant, OPERATOR) and asked in (None, name):
            return str(tenant)
    raise RequestError(f"this key sees no tenant {(asked or '')[:80]!r}", "tenant", 404)


def _account(request: Request) -> Account:
    return service_of(request).records.accounts[_tenant(request)]


def _page(request: Request) -> slice:
    def number(name: str, default: str) -> int:
        if not ((text := request.query_params.get(name, default)).isdecimal() and len(text) < 7):
            raise RequestError(f"{name}: it must be a whole number under a million", name)
        return int(text)

    return slice(offset := number("offset", "0"), offset + number("limit", "1000"))


def _turn(request: Request, name: str) -> Served:
    if (served := _account(request).turns.get(name)) is None:
        raise RequestError(
            f"no turn {name[:80]!r} is known. It may have been dropped to make room.", status=404
        )
    return served


async def _window(request: Request, served: Served) -> Json | None:
    if _is_operator(request):
        return None
    return await asyncio.to_thread(views.window, served, request.app.state.decode)
