"""The parts of vLLM's HTTP layer that our routes use."""

import asyncio
from collections.abc import Awaitable, Callable
from importlib.metadata import version

import vllm
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from vllm.entrypoints.openai.completion.api_router import create_completion
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve.utils.api_utils import load_aware_call, with_cancellation

from warmline.server.api.tenants import tenant_of
from warmline.server.api.transport import OwnRoute, read_json
from warmline.server.engine.fields import confined
from warmline.server.engine.generation import as_request_errors
from warmline.server.inspector.failures import CLIENT_LEFT
from warmline.server.turn import Json

router = APIRouter(route_class=OwnRoute)


async def while_connected(request: Request, work: Callable[[], Awaitable[Response]]) -> Response:
    """Cancels the work if the client leaves, and counts it on `/load`. The body must have been read."""
    tasks = []

    async def in_its_task(*_: object) -> Response:
        tasks.append(asyncio.current_task())
        return await work()

    response = await with_cancellation(load_aware_call(in_its_task))(None, request)
    if not response:  # vLLM doesn't wait for what it cancels, which has yet to say where its time went
        await asyncio.gather(*filter(None, tasks), return_exceptions=True)
    return response or Response(status_code=CLIENT_LEFT)


@router.get("/version")
async def versions() -> Response:
    return JSONResponse({"version": vllm.__version__, "warmline": version("warmline")})


@router.post("/v1/completions")
async def completions(request: Request) -> Response:
    return await complete(await read_json(request), tenant_of(request), request)


async def complete(body: Json, tenant: str, request: Request) -> Response:
    """vLLM's own `/v1/completions`, in the tenant's cache."""
    with as_request_errors():
        state = request.app.state
        weights = state.adapters.weights.get(str(body.get("model")), "")
        asked = CompletionRequest.model_validate(
            confined(body, tenant, tenant in state.tenants.trusted, weights)
        )
        return await create_completion(asked, request) or Response(status_code=CLIENT_LEFT)
