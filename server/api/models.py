"""The models that can be asked for, in each vendor's shape: vLLM's own, and the aliases of `[routes]`."""

from datetime import UTC, datetime

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from starlette.requests import HTTPConnection

from warmline.server.api.messages import Messages
from warmline.server.api.transport import OwnRoute, refused
from warmline.server.turn import Json, RequestError

router = APIRouter(prefix="/v1/models", route_class=OwnRoute)


def is_anthropic(request: HTTPConnection) -> bool:
    return "anthropic-version" in request.headers


@router.get("")
async def list_models(request: Request) -> Response:
    cards = await _cards(request)
    page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
    return JSONResponse({"object": "list", "data": cards} | (page if is_anthropic(request) else {}))


@router.get("/{name:path}")
async def get_model(name: str, request: Request) -> Response:
    if card := next((one for one in await _cards(request) if one["id"] == name), None):
        return JSONResponse(card)
    missing = RequestError(f"there is no model {name[:80]!r}", "model", 404)
    if is_anthropic(request):
        return refused(Messages.error, missing)
    raise missing


async def _cards(request: Request) -> list[Json]:
    state = request.app.state
    own = (await state.openai_serving_models.show_available_models()).model_dump()["data"]
    config, context = state.args.warmline, own[0]["max_model_len"]
    # A LoRA's card has no length.
    cards = {one["id"]: one | {"max_model_len": one["max_model_len"] or context} for one in own}
    for alias, name in config.routes.models.items():
        backend = config.backends[name]
        cards[alias] = own[0] | {
            "id": alias,
            "root": backend.model,
            "max_model_len": backend.context or context,
        }
    return [one | _anthropics(one) if is_anthropic(request) else one for one in cards.values()]


def _anthropics(card: Json) -> Json:
    """They stand beside vLLM's fields, which such a client has always got."""
    created = datetime.fromtimestamp(card["created"], UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    sizes = dict.fromkeys(("max_input_tokens", "max_tokens"), card["max_model_len"])
    return {"type": "model", "display_name": card["id"], "created_at": created, "lifecycle": "active"} | sizes
