"""The HTTP routes that replace vLLM's."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from vllm.entrypoints.serve.utils.api_utils import load_aware_call, with_cancellation
from vllm.entrypoints.serve.utils.sse_keep_alive import with_sse_keep_alive

from warmline.server.api.chat import Chat
from warmline.server.api.common import Exchange, openai_error
from warmline.server.api.messages import Count, Messages
from warmline.server.api.responses import Compact, Responses
from warmline.server.api.tenants import tenant_of
from warmline.server.api.transport import answer, as_refusal, read_json
from warmline.server.backend import Caller
from warmline.server.reply import Event
from warmline.server.service import Service
from warmline.server.turn import Json, Refusal

HEARTBEAT_S = 10.0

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


async def _answer(
    request: Request, error: Callable[[Refusal], Json], handle: Callable[[Json], Awaitable[Response]]
) -> Response:
    async def handling() -> Response:
        return await handle(await read_json(request))

    return await answer(error, handling())


@with_cancellation
@load_aware_call
async def _generate(exchange: Exchange, request: Request) -> Any:
    service: Service = request.app.state.warmline
    turn = replace(exchange.turn, tenant=tenant_of(request))
    events = await service.serve(turn, exchange.options, Caller(exchange.id, request))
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
        yield exchange.stream_error(as_refusal(problem))
