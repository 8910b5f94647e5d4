"""OpenAI's conversations, in the store of responses.

A conversation is a row with no items, whose parent is its latest response. Items that come with no response
are a row as well, like that of a response which has been deleted.
"""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from secrets import token_hex

from warmline.server.api.recent import Stored
from warmline.server.api.responses_rows import Addition, Rows, prune
from warmline.server.api.responses_store import ResponseStore
from warmline.server.database import StoreError
from warmline.server.turn import Json, RequestError
from warmline.server.users import EndUser

_PREFIXES = {"message": "msg", "function_call": "fc", "function_call_output": "fco", "reasoning": "rs"}
_HEAD = "(SELECT id FROM responses head WHERE head.number = responses.parent)"


@dataclass(frozen=True)
class StoredConversation:
    """One of a tenant's conversations, whether or not it exists. Its methods block."""

    store: ResponseStore
    tenant: str
    id: str

    @property
    def _key(self) -> str:
        """No path can spell it, so the routes of Responses never serve a conversation."""
        return f"conversation/{self.id}"

    def create(self, metadata: Json, items: list[Json]) -> Json:
        about = {
            "id": self.id,
            "object": "conversation",
            "created_at": int(time.time()),
            "metadata": metadata,
        }
        record = {"id": self._key, "output": [], "warmline": {"conversation": self.id}, "about": about}
        with self.store.writing(self.tenant) as rows:
            number = rows.insert(None, Addition(record, []))
            self._lead_to(rows, number, rows.insert(None, _bare(with_ids(items, ()))))
        return about

    def about(self) -> Json:
        return dict(json.loads(self._row()[1])["about"])

    def update(self, metadata: Json) -> Json:
        with self.store.writing(self.tenant) as rows:
            number, text, _ = self._row()
            (record := json.loads(text))["about"]["metadata"] = metadata
            changed = (
                "UPDATE responses SET response = ?1, size = length(?1) + length(items) WHERE number = ?2"
            )
            rows.db.execute(changed, [json.dumps(record), number])
            rows.renew(number)
        return dict(record["about"])

    def delete(self) -> None:
        """Its responses stay, as OpenAI's do."""
        self._row()
        self.store.delete(self.tenant, self._key)

    def latest(self) -> Stored:
        """All its items."""
        if (stored := self.store.line(self.tenant, self._row()[2])) is None:
            raise RequestError("an item has just been deleted; send the request again", "conversation", 409)
        return stored

    def add_items(self, items: list[Json]) -> list[Json]:
        with self.store.writing(self.tenant) as rows:
            latest = self.latest()
            items = with_ids(items, latest.items)
            self._lead_to(rows, self._row()[0], rows.insert(None, _bare(items, latest)))
        return items

    def delete_item(self, item_id: str) -> None:
        """A stored response that had the item in its input keeps it."""
        with self.store.writing(self.tenant) as rows:
            latest = self.latest()
            if len(rest := [one for one in latest.items if one.get("id") != item_id]) == len(latest.items):
                raise no_item(item_id)
            gone = self._lead_to(rows, self._row()[0], rows.insert(None, _bare(rest)))
        self.store.erase(self.tenant, gone)

    def add_response(self, tenant: str, user: EndUser, new: Addition) -> None:
        """If the conversation has changed while the model ran, the response's items go at its new end."""
        with self.store.writing(tenant) as rows:
            try:
                own, latest = self._row()[0], self.latest()
            except RequestError:
                raise StoreError("its conversation has been deleted") from None
            has_moved = not new.previous or latest.response["id"] != new.previous.response["id"]
            if new.is_listed or not has_moved:
                number = rows.insert(user, new)
            if has_moved:
                items = with_ids([*new.given, *new.response["output"]], latest.items)
                number = rows.insert(None, _bare(items, latest))
            self._lead_to(rows, own, number)

    def _row(self) -> tuple[int, str, str]:
        """Its number, its record, and the id of its parent."""
        if not (found := self.store.live(f"number, response, {_HEAD}", "id = ?", self.tenant, self._key)):
            problem = f"Conversation with id {self.id[:80]!r} not found. It may have expired."
            raise RequestError(problem, "conversation", 404)
        number, record, head = found[0]
        return number, record, head

    def _lead_to(self, rows: Rows, own: int, head: int) -> list[str]:
        """Returns the ids of the rows that nothing needs any more."""
        (before,) = rows.db.execute("SELECT parent FROM responses WHERE number = ?", [own]).fetchone()
        rows.db.execute("UPDATE responses SET parent = ? WHERE number = ?", [head, own])
        rows.renew(own)
        return prune(rows.db, before)


def with_ids(items: Sequence[Json], earlier: Sequence[Json]) -> list[Json]:
    """Each with an id that no other item of its conversation has."""
    taken, named = {one.get("id") for one in earlier}, []
    for item in items:
        if not isinstance(name := item.get("id"), str) or not name or name in taken:
            name = f"{_PREFIXES.get(str(item.get('type', 'message')), 'item')}_{token_hex(12)}"
        taken.add(name)
        named.append(item | {"id": name})
    return named


def no_item(item_id: str) -> RequestError:
    return RequestError(f"Item with id {item_id[:80]!r} not found.", "item_id", 404)


def _bare(items: list[Json], previous: Stored | None = None) -> Addition:
    record = {"id": f"items/{token_hex(12)}", "output": []}
    return Addition(record, items, previous, previous and previous.read, is_listed=False)
