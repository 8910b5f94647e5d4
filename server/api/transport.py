"""Bodies in and errors out, for all routes."""

import asyncio
import gzip
import io
import logging
import re
import zlib
from codecs import BOM_UTF8
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import zstandard
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from warmline.server.api.common import openai_error, parsed
from warmline.server.api.responses_store import needs_store
from warmline.server.api.tenants import tenant_of
from warmline.server.database import StoreError
from warmline.server.inspector.failures import CLIENT_LEFT
from warmline.server.serving.service import Service
from warmline.server.threads import TenantThreads
from warmline.server.turn import Json, RequestError

AS_TEXT = {"X-Content-Type-Options": "nosniff"}
MAX_BODY_BYTES = 64 << 20
_LARGE_BYTES = 64 << 10
_JSON = re.compile(r"(?i)\s*application/([\w.-]+\+)?json\s*(;.*)?")
# Each takes the data and the most bytes to give, so that a small body can't fill the memory.
_UNPACKERS: dict[str, Callable[[bytes, int], bytes]] = {
    "identity": lambda data, most: data,
    "gzip": lambda data, most: gzip.GzipFile(fileobj=io.BytesIO(data)).read(most),
    "deflate": lambda data, most: zlib.decompressobj().decompress(data, most),
    "zstd": lambda data, most: zstandard.open(io.BytesIO(data)).read(most),
}
_READING = TenantThreads()

T = TypeVar("T")

logger = logging.getLogger("vllm.warmline")


def service_of(request: Request) -> Service:
    service: Service = request.app.state.warmline
    return service


async def answer(error: Callable[[RequestError], Json], handling: Awaitable[Response]) -> Response:
    try:
        return await handling
    except Exception as problem:
        return refused(error, as_request_error(problem))


def refused(error: Callable[[RequestError], Json], refusal: RequestError) -> Response:
    retry = {"Retry-After": "1"} if refusal.status in (429, 503) else None
    return JSONResponse(error(refusal), refusal.status, retry)


async def read_bytes(request: Request, limit: int, title: str) -> bytes:
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > limit:
            raise RequestError(f"{title} is larger than {limit >> 20} MB", status=413)
    return await asyncio.to_thread(_unpacked, request, bytes(data), limit, title)


def _unpacked(request: Request, data: bytes, limit: int, title: str) -> bytes:
    coding = request.headers.get("content-encoding", "").strip().lower() or "identity"
    if coding not in _UNPACKERS:
        raise RequestError(f"the Content-Encoding must be one of {', '.join(_UNPACKERS)}", status=415)
    try:
        data = _UNPACKERS[coding](data, limit + 1)
    except (OSError, EOFError, zlib.error, zstandard.ZstdError) as error:
        raise RequestError(f"{title} is not valid {coding}: {error}") from None
    if len(data) > limit:
        raise RequestError(f"{title} is larger than {limit >> 20} MB", status=413)
    return data


async def read_json(request: Request) -> Json:
    return await read_as(request, lambda body: body)


async def read_as(request: Request, read: Callable[[Json], T]) -> T:
    # A web page can send other types to a local server without asking.
    if not _JSON.fullmatch(request.headers.get("content-type", "")):
        raise RequestError("the Content-Type must be application/json")
    data, tenant = await request.body(), tenant_of(request)
    if "content-encoding" in request.headers:
        data = await _READING.run(tenant, _unpacked, request, data, MAX_BODY_BYTES, "the body")
    return await read_data(tenant, data, read)


async def read_data(tenant: str, data: bytes, read: Callable[[Json], T]) -> T:
    """What is large, or needs the disk, is read on a thread, so that the event loop serves the others."""
    if len(data) >= _LARGE_BYTES:
        return await _READING.run(tenant, lambda: read(_object(data)))
    return await _READING.run(tenant, read, body) if needs_store(body := _object(data)) else read(body)


def _object(data: bytes) -> Json:
    try:
        body = parsed(data.removeprefix(BOM_UTF8), allow_inf_nan=False)  # refuses nesting past 200
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError("the body must be a JSON object")
    return body


def taking(shape: type[BaseModel]) -> Json:
    """For `/openapi.json`, which can't see the body of a route that reads it itself."""
    schema = shape.model_json_schema()
    named = schema.pop("$defs", {})

    def inlined(part: Any, within: tuple[str, ...] = ()) -> Any:
        if isinstance(part, list):
            return [inlined(item, within) for item in part]
        if not isinstance(part, dict):
            return part
        if name := part.get("$ref", "").rpartition("/")[2]:
            return {"type": "object"} if name in within else inlined(named[name], (*within, name))
        return {key: inlined(value, within) for key, value in part.items()}

    return {"requestBody": {"required": True, "content": {"application/json": {"schema": inlined(schema)}}}}


def as_request_error(problem: Exception) -> RequestError:
    match problem:
        case RequestError():
            return problem
        case StoreError():
            return RequestError(str(problem), status=507)
        case HTTPException():
            return RequestError(problem.detail, status=problem.status_code)
        case RequestValidationError():
            return RequestError("; ".join(f"{one['loc'][-1]}: {one['msg']}" for one in problem.errors()))
        case ClientDisconnect():
            return RequestError("the client left before it had sent the request", status=CLIENT_LEFT)
    logger.error("A request failed", exc_info=problem)
    return RequestError("the server failed to serve the request; its log has the cause", status=500)


class OwnRoute(APIRoute):
    """A route of Warmline's own, whose errors have OpenAI's shape."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            return await answer(openai_error, handle(request))

        return guarded
