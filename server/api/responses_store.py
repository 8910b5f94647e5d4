"""Recent responses, for `previous_response_id` and item references. In memory, oldest out first."""

import json
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from warmline.server.memory import Chain, Charge, Meter, extend
from warmline.server.turn import Json, RequestError

_PARSED = 3  # memory of parsed JSON for each character of its text

T = TypeVar("T")


@dataclass(frozen=True)
class Stored:
    """A response, with the items that led to it."""

    response: Json
    items: Chain[Json]  # the whole conversation, shared with the response before
    charge: Charge


class ResponseStore:
    """The recent responses of all tenants, within a budget of memory. Any thread may read them."""

    blocks = False  # whether its methods wait for a disk

    def __init__(self, limit_bytes: int) -> None:
        self._limit, self._meter = limit_bytes, Meter()
        self._responses: OrderedDict[tuple[str, str], Stored] = OrderedDict()
        self._items: dict[tuple[str, str], Json] = {}

    async def run(self, tenant: str, method: Callable[..., T], *args: Any) -> T:
        """How the event loop calls the other methods."""
        return method(*args)

    def add(self, tenant: str, response: Json, given: list[Json], previous: Stored | None) -> None:
        items = [*given, *response["output"]]
        before, size = previous.items if previous else None, _PARSED * len(json.dumps(items))
        charge = Charge(self._meter, _PARSED * len(json.dumps(response)))
        chain = extend(before, items, self._meter, size)
        if previous and (key := (tenant, previous.response["id"])) in self._responses:
            self._responses.move_to_end(key)
        self._responses[tenant, response["id"]] = Stored(response, chain, charge)
        self._items |= {(tenant, item["id"]): item for item in response["output"]}
        while self._meter.used > self._limit and self._responses:
            self.delete(*next(iter(self._responses)))

    def get(self, tenant: str, response_id: str, param: str = "response_id") -> Stored:
        if (stored := self._response(tenant, response_id)) is None:
            raise RequestError(
                f"Response with id {response_id!r} not found. It may have expired.", param, 404
            )
        return stored

    def delete(self, tenant: str, response_id: str) -> None:
        for item in self.get(tenant, response_id).response["output"]:
            self._items.pop((tenant, item["id"]), None)
        del self._responses[tenant, response_id]

    def forget(self, tenant: str, conversation: str) -> bool:
        """Deletes a conversation's responses. False if it had none."""
        own = [
            key
            for key, stored in self._responses.items()
            if key[0] == tenant and stored.response.get("warmline", {}).get("conversation") == conversation
        ]
        for key in own:
            self.delete(*key)
        return bool(own)

    def resolve(self, tenant: str, item: Json) -> Json:
        """The item that a reference stands for; any other item as it is."""
        if item.get("type") != "item_reference" and item.keys() != {"id"}:
            return item
        if (found := self._item(tenant, str(item.get("id")))) is None:
            raise RequestError(
                f"Item with id {item.get('id')!r} not found. It may have expired.", "input", 404
            )
        return found

    def _response(self, tenant: str, response_id: str) -> Stored | None:
        return self._responses.get((tenant, response_id))

    def _item(self, tenant: str, item_id: str) -> Json | None:
        return self._items.get((tenant, item_id))
