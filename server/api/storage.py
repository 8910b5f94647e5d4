"""The routes of the workspaces and of the store."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Path, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse

from warmline.server.api.common import read
from warmline.server.api.tenants import tenant_of, user_in_query
from warmline.server.api.transport import AS_TEXT, OwnRoute, read_bytes, service_of
from warmline.server.context.definitions import Search
from warmline.server.context.workspace.files import Workspace
from warmline.server.names import MAX_FILE_BYTES, checked_path
from warmline.server.turn import RequestError

router = APIRouter(prefix="/v1/warmline", route_class=OwnRoute)

T = TypeVar("T")

_FILE = "/workspaces/{name}/files/{path:path}"


@router.get("/store/{reference}")
async def stored_text(reference: str, request: Request) -> Response:
    service = service_of(request)
    if (text := await _stored(request, service.store.get, tenant_of(request), reference)) is None:
        raise RequestError(f"nothing is stored as {reference[:80]!r}. It may have expired.", status=404)
    return PlainTextResponse(text, headers=AS_TEXT)


@router.get("/workspaces")
async def list_workspaces(request: Request) -> Response:
    service = service_of(request)
    names = await _stored(request, service.workspaces.names, tenant_of(request))
    return JSONResponse({"workspaces": [{"name": name} for name in names]})


@router.delete("/workspaces/{name}")
async def delete_workspace(name: str, request: Request) -> Response:
    workspace = _existing(request, name)
    await _stored(request, workspace.destroy)
    return JSONResponse({"name": workspace.name, "deleted": True})


@router.get("/workspaces/{name}/files")
async def list_files(name: str, request: Request) -> Response:
    files = await _stored(request, _existing(request, name).files)
    return JSONResponse({"files": [vars(file) for file in files]})


@router.get("/workspaces/{name}/search")
async def search(name: str, request: Request) -> Response:
    asked = read(Search, dict(request.query_params))
    hits = await _stored(request, _existing(request, name).search, asked.query, asked.hits)
    return JSONResponse({"hits": list(map(asdict, hits))})


@router.get("/workspaces/{name}/earlier")
async def list_earlier(name: str, request: Request) -> Response:
    texts = await _stored(request, _existing(request, name).earlier)
    return JSONResponse({"earlier": [vars(text) for text in texts]})


@router.get("/workspaces/{name}/earlier/{number}")
async def get_earlier(
    name: str, number: Annotated[int, Path(ge=0, lt=1 << 63)], request: Request
) -> Response:
    if (body := await _stored(request, _existing(request, name).earlier_text, number)) is None:
        raise RequestError(f"the workspace {name!r} has no earlier text {number}", status=404)
    return PlainTextResponse(body, headers=AS_TEXT)


@router.put(_FILE)
async def put_file(name: str, path: str, request: Request) -> Response:
    workspace, body = _workspace(request, name), await read_bytes(request, MAX_FILE_BYTES, checked_path(path))
    return JSONResponse(asdict(await _stored(request, workspace.put, path, body)))


@router.get(_FILE)
async def get_file(name: str, path: str, request: Request) -> Response:
    if (body := await _stored(request, _workspace(request, name).get, path)) is None:
        raise _no_file(name, path)
    return PlainTextResponse(body, headers=AS_TEXT)


@router.delete(_FILE)
async def delete_file(name: str, path: str, request: Request) -> Response:
    if not await _stored(request, _workspace(request, name).delete, path):
        raise _no_file(name, path)
    return JSONResponse({"path": path, "deleted": True})


async def _stored(request: Request, function: Callable[..., T], *args: Any) -> T:
    return await service_of(request).blocking(function, *args, tenant=tenant_of(request), queue="files")


def _workspace(request: Request, name: str) -> Workspace:
    return service_of(request).workspaces.get(tenant_of(request), name, user_in_query(request))


def _existing(request: Request, name: str) -> Workspace:
    """An end user with no files yet has an empty one."""
    if not service_of(request).workspaces.get(tenant_of(request), name).exists:
        raise RequestError(f"there is no workspace {name!r}", status=404)
    return _workspace(request, name)


def _no_file(name: str, path: str) -> RequestError:
    return RequestError(f"the workspace {name!r} has no file {path!r}", status=404)
