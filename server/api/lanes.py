"""What a WebSocket remembers of its responses. A lane is its events with one `stream_id`."""

from dataclasses import dataclass
from secrets import token_hex

from warmline.server.api.recent import Recent, Stored
from warmline.server.api.responses_rows import Addition

SCOPE_KEY = "warmline.lane"


class Lanes:
    """One connection's lanes. The latest response of each can be continued there, even if unstored."""

    def __init__(self, recent: Recent, tenant: str) -> None:
        self.recent, self.tenant, self._secret = recent, tenant, token_hex(8)
        self.latest: dict[str, tuple[str, str]] = {}  # by lane: the response's id, and its conversation's

    def key(self, response_id: str) -> str:
        return f"{self._secret}/{response_id}"

    def close(self) -> set[str]:
        """Returns the conversations that it has carried last."""
        self.recent.drop(self.tenant, *(self.key(response_id) for response_id, _ in self.latest.values()))
        return {conversation for _, conversation in self.latest.values()}


@dataclass(frozen=True)
class Lane:
    """One of them, as a request sees it."""

    lanes: Lanes
    name: str

    def get(self, tenant: str, response_id: str) -> Stored | None:
        return self.lanes.recent.get(tenant, self.lanes.key(response_id))

    def ended(self, new: Addition, is_stored: bool) -> None:
        lanes, response_id = self.lanes, new.response["id"]
        if before := lanes.latest.get(self.name):
            lanes.recent.drop(lanes.tenant, lanes.key(before[0]))
        lanes.latest[self.name] = response_id, new.response["warmline"]["conversation"]
        if not is_stored:
            response, items = map(len, new.texts())
            stored = new.stored(items)
            lanes.recent.put(lanes.tenant, lanes.key(response_id), stored, stored.size + response)
