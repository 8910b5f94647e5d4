"""uvicorn's protocols, with what a router and a drain need of them."""

from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from warmline.server.api.transport import MAX_BODY_BYTES

_ASKING = b"room\n"  # which no HTTP request begins with


class Http(H11Protocol):
    """HTTP, and on the same port HAProxy's agent check, which asks for a weight in per cent.

    httptools would drop the body of a request that offers an upgrade, as Java's client does to HTTP/2.
    """

    def data_received(self, data: bytes) -> None:
        if data != _ASKING or self.cycle is not None:
            return super().data_received(data)
        # Squared, so that most new conversations go where most room is. Under a tenth counts as none.
        self.transport.write(b"%d%%\n" % int(100 * self.config.app.state.room() ** 2))
        self.transport.close()


class Socket(WebSocketsSansIOProtocol):
    """A WebSocket that a stopping server leaves open, until its replies have ended."""

    def shutdown(self) -> None:
        if self.close_sent or not self.handshake_complete:
            return super().shutdown()
        self.config.app.state.stopping.set()  # type: ignore[union-attr]


# A client that is busy with a tool may not answer a ping, and a token is too short to compress.
OPTIONS: dict[str, Any] = {
    "http": Http,
    "ws": Socket,
    "ws_max_size": MAX_BODY_BYTES,
    "ws_ping_timeout": None,
    "ws_per_message_deflate": False,
}
