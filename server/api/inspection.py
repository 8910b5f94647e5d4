"""The inspector's page, and the routes that it reads."""

import asyncio
from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse

from warmline.server.api.tenants import tenant_of
from warmline.server.api.transport import AS_TEXT, OwnRoute, service_of
from warmline.server.inspector import views
from warmline.server.inspector.records import Account, Served
from warmline.server.turn import Json, RequestError

router = APIRouter(route_class=OwnRoute)

_PAGE = {file.name: file.read_bytes() for file in (files("warmline.server.inspector") / "page").iterdir()}
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_POLICY = {"Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"}
_PRIVATE = {"Cache-Control": "no-store"}


@router.get("/inspector", include_in_schema=False)
@router.get("/inspector/{name}", include_in_schema=False)
async def page(request: Request) -> Response:
    if (name := request.path_params.get("name", "index.html")) not in _PAGE:
        raise RequestError(f"the inspector has no file {name[:80]!r}", status=404)
    return Response(_PAGE[name], media_type=_TYPES[PurePath(name).suffix], headers=_POLICY | AS_TEXT)


@router.get("/v1/warmline/overview")
async def overview(request: Request) -> Response:
    state = request.app.state
    return JSONResponse(views.overview(_account(request), state.read_gauges(), state.block_tokens))


@router.get("/v1/warmline/conversations")
async def conversations(request: Request) -> Response:
    limit = request.query_params.get("limit", "1000")
    if not (limit.isdecimal() and len(limit) < 7):
        raise RequestError("limit: it must be a whole number under a million", "limit")
    known = list(reversed(_account(request).conversations.values()))
    listed = list(map(views.listed, known[: int(limit)]))
    return JSONResponse({"conversations": listed, "total": len(known)}, headers=_PRIVATE)


@router.get("/v1/warmline/conversations/{name:path}")
async def conversation(name: str, request: Request) -> Response:
    if (known := _account(request).conversations.get(name)) is None:
        raise RequestError(f"no conversation {name[:80]!r} is known", status=404)
    detailed = views.detailed(known)
    window = None if "brief" in request.query_params else await _window(request, known.turns[-1])
    return JSONResponse(detailed | {"window": window}, headers=_PRIVATE)


@router.get("/v1/warmline/turns/{name}")
async def turn(name: str, request: Request) -> Response:
    served = _turn(request, name)
    return JSONResponse(views.figures(served) | {"window": await _window(request, served)}, headers=_PRIVATE)


@router.get("/v1/warmline/turns/{name}/window")
async def download(name: str, request: Request) -> Response:
    served = _turn(request, name)
    if (window := await _window(request, served)) is None:
        raise RequestError("this turn's text was not kept", status=404)
    saved = {"Content-Disposition": f'attachment; filename="{served.id}.txt"'}
    text = "".join(segment["text"] for segment in window["segments"])
    return PlainTextResponse(text, headers=saved | AS_TEXT | _PRIVATE)


def _account(request: Request) -> Account:
    return service_of(request).records.accounts[tenant_of(request)]


def _turn(request: Request, name: str) -> Served:
    if (served := _account(request).turns.get(name)) is None:
        raise RequestError(
            f"no turn {name[:80]!r} is known. It may have been dropped to make room.", status=404
        )
    return served


async def _window(request: Request, served: Served) -> Json | None:
    return await asyncio.to_thread(views.window, served, request.app.state.decode)
