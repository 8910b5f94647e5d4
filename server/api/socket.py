"""Responses over a WebSocket.

Each `response.create` goes through the whole app as a POST with the handshake's headers, so it meets the same
checks of its key, limits, metrics and errors as one that came over HTTP.
"""

import asyncio
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Literal

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from pydantic import Field
from pydantic_core import from_json, to_json
from starlette.types import Message

from warmline.server.api import lanes
from warmline.server.api.common import Shape, openai_error, read
from warmline.server.api.lanes import Lane, Lanes
from warmline.server.api.middleware import HANDSHAKE
from warmline.server.api.tenants import tenant_of
from warmline.server.api.transport import MAX_BODY_BYTES, read_data
from warmline.server.shapes import without
from warmline.server.turn import Json, RequestError

router = APIRouter()

MAX_LANES = 256
MAX_WAITING = 256  # responses of one connection, running or not
_RESTARTING = 1012
_OF_THE_HANDSHAKE = (b"connection", b"upgrade", b"sec-websocket-", b"content-", b"transfer-", b"x-request-id")


class Envelope(Shape):
    """The fields that an event has besides those of a request."""

    type: Literal["response.create"]
    stream_id: str | None = Field(default=None, max_length=256)
    generate: bool | None = True


@router.websocket("/v1/responses")
async def responses(websocket: WebSocket) -> None:
    await websocket.accept()
    await Connection(websocket).serve()


class Connection:
    """One WebSocket. The responses of a lane run in order, and lanes run side by side."""

    def __init__(self, websocket: WebSocket) -> None:
        self._socket, self._state, self._tenant = websocket, websocket.app.state, tenant_of(websocket)
        self._lanes = Lanes(self._state.responses.recent, self._tenant)
        self._turns = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._open = Counter[asyncio.Task[None]]()  # each with its bytes
        self._closed = asyncio.Event()

    async def serve(self) -> None:
        draining = asyncio.create_task(self._drain())
        try:
            while (message := await self._socket.receive())["type"] == "websocket.receive":
                await self._take(message.get("bytes") or (message.get("text") or "").encode())
        finally:
            draining.cancel()
            self._closed.set()
            await asyncio.gather(*self._open, return_exceptions=True)
            for conversation in self._lanes.close():
                await self._state.warmline.conversations.doubt(self._tenant, conversation)

    async def _drain(self) -> None:
        await self._state.stopping.wait()
        await asyncio.gather(*map(asyncio.shield, self._open), return_exceptions=True)
        with suppress(RuntimeError, WebSocketDisconnect):
            await self._socket.close(_RESTARTING, "the server is stopping")

    async def _take(self, data: bytes) -> None:
        named: Json = {}

        def request_of(event: Json) -> bytes:
            named.update({"stream_id": lane} if isinstance(lane := event.get("stream_id"), str) else {})
            body = without(event, *Envelope.model_fields) | {"stream": True}
            options = body.get("prompt_cache_options") or {}
            if read(Envelope, event).generate is False and isinstance(options, dict):
                body |= {
                    "input": body.get("input") or [],
                    "prompt_cache_options": options | {"prewarm": True},
                }
            return to_json(body)

        try:
            body = await read_data(self._tenant, data, request_of)
            self._check_room(named.get("stream_id", ""), len(body))
        except RequestError as refusal:
            return await self._refuse(refusal.status, openai_error(refusal), named)
        task = asyncio.create_task(self._respond(body, named, self._turns[named.get("stream_id", "")]))
        self._open[task] = len(body)
        task.add_done_callback(self._open.pop)

    def _check_room(self, lane: str, size: int) -> None:
        if self._state.stopping.is_set():
            raise RequestError("the server is stopping; send the request again", status=503)
        if lane not in self._turns and len(self._turns) >= MAX_LANES:
            raise RequestError(f"stream_id: a connection may have {MAX_LANES} different ones", "stream_id")
        if len(self._open) >= MAX_WAITING or (self._open and self._open.total() + size > MAX_BODY_BYTES):
            limits = f"{MAX_WAITING} responses, or {MAX_BODY_BYTES >> 20} MB of them"
            raise RequestError(f"a connection may have {limits}, running or waiting", status=429)

    async def _respond(self, body: bytes, named: Json, turn: asyncio.Lock) -> None:
        unread, status, refusal = [{"type": "http.request", "body": body}], 200, bytearray()
        ending = f",{to_json(named, ensure_ascii=True).decode()[1:]}" if named else "}"

        async def receive() -> Message:
            if unread:
                return unread.pop()
            await self._closed.wait()
            return {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            nonlocal status
            if (status := message.get("status", status)) != 200:
                return refusal.extend(message.get("body", b""))
            for line in message.get("body", b"").decode().split("\n"):
                if line.startswith("data: "):
                    await self._send(line[len("data: ") : -1] + ending)

        async with turn:
            if not self._closed.is_set():
                await self._socket.app(self._as_post(len(body), named.get("stream_id", "")), receive, send)
            if refusal:
                await self._refuse(status, from_json(refusal), named)

    def _as_post(self, size: int, lane: str) -> Json:
        given = self._socket.scope[HANDSHAKE]
        headers = [pair for pair in given["headers"] if not pair[0].startswith(_OF_THE_HANDSHAKE)]
        return without(given, "extensions", "subprotocols") | {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},  # in which a stream listens for a disconnect
            "method": "POST",
            "scheme": given["scheme"].replace("ws", "http"),
            "headers": [*headers, (b"content-type", b"application/json"), (b"content-length", b"%d" % size)],
            "state": dict(given.get("state", {})),
            lanes.SCOPE_KEY: Lane(self._lanes, lane),
        }

    async def _refuse(self, status: int, error: Json, named: Json) -> None:
        await self._send(to_json({"type": "error", "status": status} | error | named).decode())

    async def _send(self, text: str) -> None:
        with suppress(RuntimeError, WebSocketDisconnect):  # `serve` hears of that too
            await self._socket.send_text(text)
