"""The routes of OpenAI's Conversations API."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field, StringConstraints

from warmline.server.api.common import MAX_MESSAGES, OrEmpty, Shape, new_id, read
from warmline.server.api.responses_in import check_items
from warmline.server.api.responses_replay import listed, page_of
from warmline.server.api.stored_conversations import StoredConversation, no_item
from warmline.server.api.tenants import tenant_of
from warmline.server.api.transport import OwnRoute, read_json, service_of, taking
from warmline.server.turn import Json

router = APIRouter(prefix="/v1/conversations", route_class=OwnRoute)

T = TypeVar("T")

Key = Annotated[str, StringConstraints(max_length=64)]
Metadata = Annotated[dict[Key, Annotated[str, StringConstraints(max_length=512)]], Field(max_length=16)]


class About(Shape):
    """The body of a request to change a conversation."""

    metadata: Metadata | None


class Items(Shape):
    """The body of a request to add items."""

    items: list[Json] = Field(max_length=MAX_MESSAGES)


class Creation(Items, About):
    """The body of a request to make a conversation."""

    items: Annotated[list[Json], OrEmpty] = Field(default_factory=list, max_length=MAX_MESSAGES)
    metadata: Metadata | None = None


@router.post("", openapi_extra=taking(Creation))
async def create_conversation(request: Request) -> Response:
    asked = read(Creation, await read_json(request) if await request.body() else {})
    own = _conversation(request, new_id("conv", request.headers))
    return JSONResponse(await _run(own, lambda: own.create(asked.metadata or {}, _usable(own, asked))))


@router.get("/{name}")
async def get_conversation(name: str, request: Request) -> Response:
    return JSONResponse(await _run(own := _conversation(request, name), own.about))


@router.post("/{name}", openapi_extra=taking(About))
async def update_conversation(name: str, request: Request) -> Response:
    asked, own = read(About, await read_json(request)), _conversation(request, name)
    return JSONResponse(await _run(own, own.update, asked.metadata or {}))


@router.delete("/{name}")
async def delete_conversation(name: str, request: Request) -> Response:
    await _run(own := _conversation(request, name), own.delete)
    await service_of(request).conversations.forget_all(own.tenant, name)
    return JSONResponse({"id": name, "object": "conversation.deleted", "deleted": True})


@router.post("/{name}/items", openapi_extra=taking(Items))
async def add_items(name: str, request: Request) -> Response:
    asked, own = read(Items, await read_json(request)), _conversation(request, name)
    added = await _run(own, lambda: own.add_items(_usable(own, asked)))
    return JSONResponse(page_of(added, "", len(added), "asc"))


@router.get("/{name}/items")
async def list_items(
    name: str,
    request: Request,
    after: str = "",
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    own = _conversation(request, name)
    return JSONResponse(await _run(own, lambda: page_of(own.latest().items, after, limit, order)))


@router.get("/{name}/items/{item_id}")
async def get_item(name: str, item_id: str, request: Request) -> Response:
    latest = await _run(own := _conversation(request, name), own.latest)
    if (item := next((one for one in latest.items if one["id"] == item_id), None)) is None:
        raise no_item(item_id)
    return JSONResponse(listed(item))


@router.delete("/{name}/items/{item_id}")
async def delete_item(name: str, item_id: str, request: Request) -> Response:
    await _run(own := _conversation(request, name), own.delete_item, item_id)
    service_of(request).conversations.hide(own.tenant, name)
    return JSONResponse(await _run(own, own.about))


def _conversation(request: Request, name: str) -> StoredConversation:
    return StoredConversation(request.app.state.responses, tenant_of(request), name)


async def _run(own: StoredConversation, method: Callable[..., T], *args: Any) -> T:
    return await own.store.run(own.tenant, method, *args)


def _usable(own: StoredConversation, asked: Items) -> list[Json]:
    """An item that can't be read would have every later response refused."""
    check_items(items := [own.store.resolve(own.tenant, item) for item in asked.items])
    return items
