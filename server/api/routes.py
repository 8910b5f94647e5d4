"""The HTTP routes that replace vLLM's."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from warmline.server.api.chat import Chat, ChatRequest
from warmline.server.api.common import Exchange
from warmline.server.api.messages import Count, Messages
from warmline.server.api.responses import Compact, Responses
from warmline.server.api.responses_in import ResponsesRequest
from warmline.server.api.tenants import tenant_of
from warmline.server.api.transport import OwnRoute, answer, as_request_error, read_json, service_of, taking
from warmline.server.backends.backend import Caller
from warmline.server.reply import Event
from warmline.server.turn import Json

router = APIRouter(route_class=OwnRoute)


@router.post("/v1/chat/completions", openapi_extra=taking(ChatRequest))
async def chat(request: Request) -> Response:
    return await _generate(Chat(await read_json(request), request.headers), request)


@router.post("/v1/responses", openapi_extra=taking(ResponsesRequest))
@router.post("/v1/responses/compact", openapi_extra=taking(ResponsesRequest), operation_id="compact")
async def responses(request: Request) -> Response:
    kind = Compact if request.url.path.endswith("/compact") else Responses
    body, store = await read_json(request), request.app.state.responses
    return await _generate(kind(body, request.headers, store, tenant_of(request)), request)


@router.post("/v1/messages", openapi_extra=taking(Messages.shape))
async def messages(request: Request) -> Response:
    return await _as_anthropic(request, lambda body: _generate(Messages(body, request.headers), request))


@router.post("/v1/messages/count_tokens", openapi_extra=taking(Count.shape))
async def count_tokens(request: Request) -> Response:
    async def count(body: Json) -> Response:
        exchange = Count(body, request.headers)
        turn = replace(exchange.turn, tenant=tenant_of(request))
        return JSONResponse(exchange.counted(*await service_of(request).count(turn, exchange.options)))

    return await _as_anthropic(request, count)


@router.get("/v1/responses/{response_id}")
async def get_response(response_id: str, request: Request) -> Response:
    return JSONResponse(request.app.state.responses.get(tenant_of(request), response_id).response)


@router.delete("/v1/responses/{response_id}")
async def delete_response(response_id: str, request: Request) -> Response:
    request.app.state.responses.delete(tenant_of(request), response_id)
    return JSONResponse({"id": response_id, "object": "response", "deleted": True})


async def _as_anthropic(request: Request, handle: Callable[[Json], Awaitable[Response]]) -> Response:
    async def handling() -> Response:
        return await handle(await read_json(request))

    return await answer(Messages.error, handling())


async def _generate(exchange: Exchange, request: Request) -> Response:
    return await request.app.state.while_connected(request, partial(_reply, exchange, request))


async def _reply(exchange: Exchange, request: Request) -> Response:
    service = service_of(request)
    turn, arrived = replace(exchange.turn, tenant=tenant_of(request)), time.time()
    events = await service.serve(turn, exchange.options, Caller(exchange.id, request))
    if (recorder := request.app.state.recorder) and not isinstance(exchange, Compact):
        events = recorder.watch(events, exchange, turn.tenant, request.headers, arrived)
    if not turn.stream:
        async with aclosing(events):
            return JSONResponse(await exchange.whole(events))
    stream = request.app.state.with_heartbeat(_stream(exchange, events))
    return StreamingResponse(stream, media_type="text/event-stream")


async def _stream(exchange: Exchange, events: AsyncGenerator[Event, None]) -> AsyncIterator[str]:
    try:
        async with aclosing(events):
            async for text in exchange.stream(events):
                yield text
    except Exception as problem:
        yield exchange.stream_error(as_request_error(problem))
