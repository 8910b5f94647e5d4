"""The routes that fork a conversation, steer its reply and forget it."""

import json
from secrets import token_hex
from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from jsonschema import Draft202012Validator, FormatChecker, SchemaError
from pydantic import Field

from warmline.server.api.common import MAX_SCHEMA_BYTES, named_users, openai_error, read
from warmline.server.api.tenants import tenant_of, user_in_query
from warmline.server.api.transport import OwnRoute, read_json, service_of, taking
from warmline.server.backends.backend import Caller
from warmline.server.config import Section
from warmline.server.context.definitions import MAX_FORKS
from warmline.server.reply import overall
from warmline.server.serving.fork_points import ForkPoint
from warmline.server.serving.forks import DEFAULT_TOKENS, Result, Tasks
from warmline.server.turn import Json, RequestError
from warmline.server.users import EndUser

router = APIRouter(prefix="/v1/warmline/conversations", route_class=OwnRoute)

Words = Annotated[str, Field(pattern=r"\S")]


class ForUser(Section):
    """The fields that say whose conversation is meant, as in a request for a reply."""

    user: str | None = None
    safety_identifier: str | None = None
    metadata: Json | None = None

    def end_user(self, request: Request) -> EndUser | None:
        given = [one for one in named_users(vars(self)) if one is not None]
        return EndUser.of(given) if given else user_in_query(request)


class ForkRequest(ForUser):
    """The body of a request to fork a conversation."""

    tasks: list[Words] = Field(min_length=1, max_length=MAX_FORKS)
    context: Literal["shared", "fresh"] = "shared"
    result_schema: Json | None = Field(default=None, alias="schema")
    max_tokens: int | None = Field(default=None, ge=1, strict=True)


class SteerRequest(ForUser):
    """The body of a request to steer a reply."""

    message: Words


@router.post("/{conversation:path}/fork", openapi_extra=taking(ForkRequest))  # a sub-agent's id has a slash
async def fork(conversation: str, request: Request) -> Response:
    asked = read(ForkRequest, await read_json(request))
    _check(asked.result_schema or {})
    is_shared, most = asked.context == "shared", asked.max_tokens or DEFAULT_TOKENS
    tasks = Tasks(asked.tasks, is_shared, asked.result_schema, most)
    conversations = service_of(request).conversations
    point = conversations.fork_point(tenant_of(request), conversation, asked.end_user(request))
    return await request.app.state.while_connected(request, lambda: _fork(point, request, tasks))


async def _fork(point: ForkPoint, request: Request, tasks: Tasks) -> Response:
    results = await service_of(request).forks.run(point, tasks, Caller(f"fork_{token_hex(12)}", request))
    return JSONResponse({"results": list(map(_result, results))})


@router.post("/{conversation:path}/steer", openapi_extra=taking(SteerRequest))
async def steer(conversation: str, request: Request) -> Response:
    asked = read(SteerRequest, await read_json(request))
    inbox = service_of(request).conversations.inbox(tenant_of(request), conversation, asked.end_user(request))
    inbox.post(asked.message)
    return JSONResponse({"reply": inbox.reply_id, "accepted": True})


@router.delete("/{conversation:path}")
async def forget(conversation: str, request: Request) -> Response:
    conversation = conversation or request.query_params.get("id", "")
    tenant, user, store = tenant_of(request), user_in_query(request), request.app.state.responses
    conversations = service_of(request).conversations
    conversations.check_idle(tenant, found := conversations.find(tenant, conversation, user))
    was_stored = conversation and await store.run(tenant, store.forget, tenant, conversation, user)
    if not ((found and await conversations.forget(tenant, found)) or was_stored):
        raise RequestError(f"no conversation {conversation[:80]!r} is known", status=404)
    return JSONResponse({"id": conversation, "deleted": True})


def _check(schema: Json) -> None:
    # It is checked on the event loop, and is in each prompt.
    if len(json.dumps(schema)) > MAX_SCHEMA_BYTES >> 4:
        raise RequestError(f"schema: it is over {MAX_SCHEMA_BYTES >> 4} bytes", "schema")
    try:
        Draft202012Validator.check_schema(schema, FormatChecker(()))
    except SchemaError as error:
        raise RequestError(f"schema{error.json_path[1:]}: {error.message[:200]}", "schema") from None
    except RecursionError:
        raise RequestError("schema: it is nested too deeply", "schema") from None


def _result(result: Result) -> Json:
    usage = overall(result.runs)
    counts = {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.output,
        "total_tokens": usage.prompt + usage.output,
        "prompt_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": usage.written},
    }
    steps = {"iterations": [vars(run) for run in result.runs]} if len(result.runs) > 1 else {}
    error = openai_error(result.error) if result.error else {}
    return {"output": result.output, "usage": counts} | steps | error
