"""The HTTP routes that replace vLLM's."""

import logging
from codecs import BOM_UTF8
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse, StreamingResponse
from pydantic_core import from_json
from vllm.entrypoints.serve.utils.api_utils import load_aware_call, with_cancellation
from vllm.entrypoints.serve.utils.sse_keep_alive import with_sse_keep_alive

from warmline.server.api.chat import Chat
from warmline.server.api.common import Exchange, openai_error
from warmline.server.api.messages import Count, Messages
from warmline.server.api.responses import Compact, Responses
from warmline.server.api.tenants import tenant_of
from warmline.server.reply import Event
from warmline.server.service import Service
from warmline.server.turn import Json, Refusal

MAX_BODY_BYTES = 64 << 20
HEARTBEAT_S = 10.0

logger = logging.getLogger("vllm.warmline")
router = APIRouter()


@router.post("/v1/chat/completions")
async def chat(request: Request) -> Response:
    return await _answer(request, Chat.error, lambda body: _generate(Chat(body, request.headers), request))


@router.post("/v1/responses")
@router.post("/v1/responses/compact", operation_id="compact")
async def responses(request: Request) -> Response:
    kind = Compact if request.url.path.endswith("/compact") else Responses

    def generate(body: Json) -> Awaitable[Response]:
        return _generate(
            kind(body, request.headers, request.app.state.responses, tenant_of(request)), request
        )

    return await _answer(request, Responses.error, generate)


@router.post("/v1/messages")
async def messages(request: Request) -> Response:
    return await _answer(
        request, Messages.error, lambda body: _generate(Messages(body, request.headers), request)
    )


@router.post("/v1/messages/count_tokens")
async def count_tokens(request: Request) -> Response:
    async def count(body: Json) -> Response:
        exchange = Count(body, request.headers)
        turn = replace(exchange.turn, tenant=tenant_of(request))
        return JSONResponse(exchange.counted(*await request.app.state.warmline.count(turn, exchange.options)))

    return await _answer(request, Count.error, count)


@router.api_route("/v1/responses/{response_id}", methods=["GET", "DELETE"], operation_id="stored_response")
async def stored_response(response_id: str, request: Request) -> Response:
    store, tenant = request.app.state.responses, tenant_of(request)
    try:
        if request.method == "GET":
            return JSONResponse(store.get(tenant, response_id).response)
        store.delete(tenant, response_id)
        return JSONResponse({"id": response_id, "object": "response", "deleted": True})
    except Refusal as refusal:
        return JSONResponse(openai_error(refusal), refusal.status)


@router.get("/v1/warmline/store/{reference}")
async def stored_text(reference: str, request: Request) -> Response:
    try:
        text = await request.app.state.warmline.stored(tenant_of(request), reference)
    except Refusal as refusal:
        return JSONResponse(openai_error(refusal), refusal.status)
    return PlainTextResponse(text, headers={"X-Content-Type-Options": "nosniff"})


async def _answer(
    request: Request, error: Callable[[Refusal], Json], handle: Callable[[Json], Awaitable[Response]]
) -> Response:
    try:
        return await handle(await _body(request))
    except Exception as problem:
        refusal = _as_refusal(problem)
        retry = {"Retry-After": "1"} if refusal.status in (429, 503) else None
        return JSONResponse(error(refusal), refusal.status, retry)


async def _body(request: Request) -> Json:
    # A web page can send other types to a local server without asking.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refusal("the Content-Type must be application/json")
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_BODY_BYTES:
            raise Refusal(f"the request is larger than {MAX_BODY_BYTES >> 20} MB", status=413)
    try:
        body = from_json(data.removeprefix(BOM_UTF8), allow_inf_nan=False)  # refuses nesting past 200
    except ValueError as error:
        raise Refusal(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise Refusal("the body must be a JSON object")
    return body


@with_cancellation
@load_aware_call
async def _generate(exchange: Exchange, request: Request) -> Any:
    service: Service = request.app.state.warmline
    turn = replace(exchange.turn, tenant=tenant_of(request))
    events = await service.serve(turn, exchange.options, exchange.id, request)
    if not turn.stream:
        async with aclosing(events):
            return JSONResponse(await exchange.whole(events))
    stream = with_sse_keep_alive(_stream(exchange, events), HEARTBEAT_S)
    return StreamingResponse(stream, media_type="text/event-stream")


async def _stream(exchange: Exchange, events: AsyncGenerator[Event, None]) -> AsyncIterator[str]:
    try:
        async with aclosing(events):
            async for text in exchange.stream(events):
                yield text
    except Exception as problem:
        yield exchange.stream_error(_as_refusal(problem))


def _as_refusal(problem: Exception) -> Refusal:
    if isinstance(problem, Refusal):
        return problem
    logger.error("A request failed", exc_info=problem)
    return Refusal("the server failed to serve the request; its log has the cause", status=500)
