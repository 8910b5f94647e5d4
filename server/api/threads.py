"""Anthropic's `thread`: the server holds a conversation, in the store of `previous_response_id`."""

from typing import Any, Literal

from warmline.server.api.common import Shape, read
from warmline.server.api.responses_rows import Addition
from warmline.server.api.responses_store import NotStored, ResponseStore
from warmline.server.shapes import without
from warmline.server.turn import Json, RequestError, Turn

_HELD = ("system", "tools")  # a request that continues a thread leaves them out


class ThreadNotFound(RequestError):
    """On this error the SDK sends the whole conversation again."""


class ThreadField(Shape):
    """The request's `thread`."""

    type: Literal["create", "continue"]
    previous_message_id: str = ""


class Thread:
    """One request's place in a thread. `body` is the request as it would be with none."""

    def __init__(self, body: Json, store: ResponseStore, tenant: str) -> None:
        field = read(ThreadField, body["thread"], "thread")
        self._store, self._given, self._previous = store, body.get("messages"), None
        self.body, self.cited = without(body, "thread"), tuple[str, ...]()
        if field.type == "create":
            return
        try:
            self._previous = store.get(tenant, _key(field.previous_message_id))
        except NotStored as missing:
            problem = f"the thread of {field.previous_message_id[:80]!r} was not found. {missing.why}"
            raise ThreadNotFound(problem, "thread", 404) from None
        self.cited = (field.previous_message_id,)
        self.body |= {key: self._previous.response[key] for key in _HELD if body.get(key) is None}
        if isinstance(self._given, list):
            self.body["messages"] = [*self._previous.items, *self._given]

    async def keep(self, turn: Turn, message: Json) -> None:
        held = {key: self.body.get(key) for key in _HELD}
        record = held | {"id": _key(message["id"]), "output": [], "warmline": message.get("warmline", {})}
        items = [*map(_unmarked, self._given or ()), {"role": "assistant", "content": message["content"]}]
        await self._store.keep(turn, Addition(record, items, self._previous))


def _key(message_id: str) -> str:
    """No path can spell it, so the routes of Responses never serve a thread."""
    return f"thread/{message_id}"


def _unmarked(block: Any) -> Any:
    """A breakpoint is for its own request, which may have only four."""
    if not isinstance(block, dict):
        return block
    inner = {"content": [*map(_unmarked, block["content"])]} if isinstance(block.get("content"), list) else {}
    return without(block, "cache_control") | inner
