"""A stored response, read again: its input items page by page, and its output as a stream."""

from collections.abc import Iterator
from itertools import count

from warmline.server.api.common import sse
from warmline.server.api.recent import Stored
from warmline.server.api.responses import STREAMED
from warmline.server.turn import Json, RequestError, digest


def input_items(stored: Stored, after: str, limit: int, order: str) -> Json:
    given = stored.items[: len(stored.items) - len(stored.response["output"])]
    names = (f"item_{digest(stored.response['id'], str(at)).hex()}" for at in range(len(given)))
    items = [item | {"id": item.get("id") or name} for item, name in zip(given, names, strict=True)]
    return page_of(items, after, limit, order)


def page_of(items: list[Json], after: str, limit: int, order: str) -> Json:
    items = items if order == "asc" else items[::-1]
    ids = [item["id"] for item in items]
    if after and after not in ids:
        raise RequestError(f"after: there is no item {after[:80]!r}", "after", 404)
    start = ids.index(after) + 1 if after else 0
    page = ids[start : start + limit] or [""]
    ends = {"first_id": page[0], "last_id": page[-1], "has_more": start + limit < len(items)}
    return {"object": "list", "data": [*map(listed, items[start : start + limit])]} | ends


def listed(item: Json) -> Json:
    """With the fields that an input may leave out."""
    item = {"type": "message", "status": "completed"} | item
    if item["type"] == "message" and isinstance(text := item.get("content"), str):
        own = (
            {"type": "output_text", "annotations": []}
            if item.get("role") == "assistant"
            else {"type": "input_text"}
        )
        item["content"] = [own | {"text": text}]
    return item


def replayed(response: Json, starting_after: int) -> Iterator[str]:
    """Each text comes as one delta, so the numbers are not those of the first stream."""
    for number, (name, fields) in zip(count(), _events(response)):
        if number > starting_after:
            yield sse({"type": f"response.{name}", "sequence_number": number, **fields})


def _events(response: Json) -> Iterator[tuple[str, Json]]:
    begun: Json = response | {
        "status": "in_progress",
        "output": [],
        "usage": None,
        "incomplete_details": None,
    }
    yield from ((name, {"response": begun}) for name in ("created", "in_progress"))
    for index, item in enumerate(response["output"]):
        own, (field, name) = (
            {"output_index": index, "item_id": item["id"]},
            STREAMED.get(item["type"], ("", "")),
        )
        empty: Json = {field: ""} if field else {"content": []} if "content" in item else {}
        yield "output_item.added", {"output_index": index, "item": item | empty}
        if field:
            yield f"{name}.delta", own | {"delta": item[field]}
            yield f"{name}.done", own | {"name": item["name"], field: item[field]}
        for at, part in enumerate(item.get("content", ())):
            place = own | {"content_index": at}
            yield "content_part.added", place | {"part": part | {"text": ""}}
            yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
            yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
            yield "content_part.done", place | {"part": part}
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}
