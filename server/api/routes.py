"""The HTTP routes that replace vLLM's."""

import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal, TypeVar

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import JSONResponse

from warmline.server.api import lanes
from warmline.server.api.chat import Chat
from warmline.server.api.chat_in import ChatRequest
from warmline.server.api.common import MAX_ID, Exchange, new_id
from warmline.server.api.live import LiveStream
from warmline.server.api.messages import Count, Messages
from warmline.server.api.outcomes import timeline_of
from warmline.server.api.responses import Compact, InputTokens, Responses
from warmline.server.api.responses_in import ResponsesRequest
from warmline.server.api.responses_replay import input_items, replayed
from warmline.server.api.tenants import tenant_of
from warmline.server.api.transport import OwnRoute, answer, as_request_error, read_as, service_of, taking
from warmline.server.api.truncation import shortened
from warmline.server.backends.backend import Caller
from warmline.server.reply import Event
from warmline.server.timeline import Timeline
from warmline.server.turn import Conversation, Json, TooLong, Turn

router = APIRouter(route_class=OwnRoute)

E = TypeVar("E")


@router.post("/v1/chat/completions", openapi_extra=taking(ChatRequest))
async def chat(request: Request) -> Response:
    def exchange(body: Json) -> Chat:
        if request.app.state.forces_usage and body.get("stream"):
            body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
        return Chat(body, request.headers, tenant_of(request))

    return await _generate(request, exchange)


@router.post("/v1/responses", openapi_extra=taking(ResponsesRequest))
@router.post("/v1/responses/compact", openapi_extra=taking(ResponsesRequest), operation_id="compact")
async def responses(request: Request) -> Response:
    in_lane = partial(Responses, lane=request.scope.get(lanes.SCOPE_KEY))
    return await _generate(
        request, _stateful(Compact if request.url.path.endswith("/compact") else in_lane, request)
    )


@router.post("/v1/messages", openapi_extra=taking(Messages.shape))
async def messages(request: Request) -> Response:
    return await answer(Messages.error, _generate(request, _stateful(Messages, request)))


@router.post("/v1/messages/count_tokens", openapi_extra=taking(Count.shape))
async def count_tokens(request: Request) -> Response:
    return await answer(Messages.error, _count(request, _stateful(Count, request)))


@router.get("/v1/responses/{response_id}")
async def get_response(
    response_id: str, request: Request, stream: bool = False, starting_after: int = -1
) -> Response:
    response = (await _stored(request, request.app.state.responses.get, response_id)).response
    if stream:
        return Response("".join(replayed(response, starting_after)), media_type="text/event-stream")
    return JSONResponse(response)


@router.get("/v1/responses/{response_id}/input_items")
async def get_input_items(
    response_id: str,
    request: Request,
    after: str = "",
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    stored = await _stored(request, request.app.state.responses.get, response_id)
    return JSONResponse(input_items(stored, after, limit, order))


@router.post("/v1/responses/input_tokens", openapi_extra=taking(ResponsesRequest))
async def input_tokens(request: Request) -> Response:
    return await _count(request, _stateful(InputTokens, request))


@router.delete("/v1/responses/{response_id}")
async def delete_response(response_id: str, request: Request) -> Response:
    conversation, has_later = await _stored(request, request.app.state.responses.delete, response_id)
    conversations = service_of(request).conversations
    await conversations.forget_reply(tenant_of(request), conversation, response_id, has_later)
    return JSONResponse({"id": response_id, "object": "response", "deleted": True})


async def _stored(request: Request, method: Callable[[str, str], E], response_id: str) -> E:
    tenant = tenant_of(request)
    return await request.app.state.responses.run(tenant, method, tenant, response_id)


def _stateful(kind: Callable[..., E], request: Request) -> Callable[[Json], E]:
    """For a protocol whose request may name an earlier reply."""
    return lambda body: kind(body, request.headers, request.app.state.responses, tenant_of(request))


async def _generate(request: Request, read: Callable[[Json], Exchange]) -> Response:
    timeline = timeline_of(request)

    def named(body: Json) -> Exchange:
        """A request that is refused unread is listed under the name that it gives."""
        names = (body.get(key) for key in ("conversation", "session_id", "prompt_cache_key"))
        given = next((one for one in names if isinstance(one, str) and 0 < len(one) <= MAX_ID), "")
        timeline.conversation = timeline.conversation or given
        return read(body)

    try:
        with timeline.step("read"):
            exchange = await read_as(request, named)
        return await request.app.state.while_connected(request, partial(_reply, exchange, request))
    except Exception as problem:
        timeline.error = as_request_error(problem)
        raise timeline.error from None


async def _reply(exchange: Exchange, request: Request) -> Response:
    turn, arrived = _turn(exchange, request), time.time()
    events = await _served(exchange, turn, request)
    if (recorder := request.app.state.recorder) and not isinstance(exchange, Compact):
        events = recorder.watch(events, exchange, turn.tenant, request.headers, arrived)
    if not turn.stream:
        async with aclosing(events):
            return JSONResponse(await exchange.whole(events))
    return LiveStream(_stream(exchange, events, timeline_of(request)), exchange.heartbeat)


async def _count(request: Request, read: Callable[[Json], Count | InputTokens]) -> Response:
    exchange = await read_as(request, read)
    counts = await service_of(request).count(_turn(exchange, request), exchange.options)
    return JSONResponse(exchange.counted(*counts))


def _turn(exchange: Exchange, request: Request) -> Turn:
    fresh = Conversation(new_id("conv", request.headers))
    turn = replace(exchange.turn, tenant=tenant_of(request), conversation=fresh)
    return (
        replace(turn, tools=()) if request.app.state.excludes_tools and turn.choice.mode == "none" else turn
    )


async def _served(exchange: Exchange, turn: Turn, request: Request) -> AsyncGenerator[Event, None]:
    service, caller = service_of(request), Caller(exchange.id, request, timeline_of(request))
    shorter = None
    while True:
        try:
            return await service.serve(turn, exchange.options, caller)
        except TooLong as refusal:
            if not (isinstance(exchange, Responses) and exchange.truncates and service.sizes):
                raise
            shorter = shorter or shortened(turn, refusal, service.sizes)
            if (following := await service.blocking(next, shorter, None, tenant=turn.tenant)) is None:
                raise
            turn = following


async def _stream(
    exchange: Exchange, events: AsyncGenerator[Event, None], timeline: Timeline
) -> AsyncGenerator[str, None]:
    try:
        async with aclosing(events):
            async for text in exchange.stream(events):
                yield text
    except Exception as problem:
        timeline.error = as_request_error(problem)
        yield exchange.stream_error(timeline.error)
