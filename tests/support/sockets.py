"""Responses over a WebSocket, with no SDK in between."""

import json

from websockets.sync.client import connect

ENDS = ("response.completed", "response.incomplete", "response.failed", "error")


def opened(client, key="one", **headers):
    url = client.base_url.copy_with(scheme="ws", path="/v1/responses")
    return connect(str(url), additional_headers={"authorization": f"Bearer {key}"} | headers, proxy=None)


def create(socket, text, tokens=4, **fields):
    socket.send(json.dumps({"type": "response.create", "input": text, "max_output_tokens": tokens} | fields))


def until(socket, *kinds):
    """The next event of one of these kinds. By default, a response's last."""
    while (event := json.loads(socket.recv(120)))["type"] not in (kinds or ENDS):
        pass
    return event


def respond(socket, text, **fields):
    create(socket, text, **fields)
    event = until(socket)
    return event.get("response", event)
