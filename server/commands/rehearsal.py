"""Plans recorded requests with no engine, against a cache that never evicts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from warmline.benchmarks.inputs import Recorded
from warmline.server.api.chat import Chat
from warmline.server.api.common import Exchange
from warmline.server.api.messages import Messages
from warmline.server.api.responses import Responses
from warmline.server.api.responses_store import ResponseStore
from warmline.server.backends.profile import profile_of
from warmline.server.changes import Change
from warmline.server.config import Config
from warmline.server.masking.policy import resolve
from warmline.server.planner.miss import Difference
from warmline.server.planner.planner import Limits, Outcome, Planner
from warmline.server.planner.template import Template
from warmline.server.reply import Miss
from warmline.server.turn import Message, PrefixMode, RequestError, Turn, digest

_CONTEXT = 1 << 22


@dataclass(frozen=True)
class Rehearsed:
    """What one recorded request would cost. Counts are in tokens."""

    prompt: int = 0
    cached: int = 0
    history: int = 0  # tokens in the prompt of the conversation's turn before, up to this one's length
    miss: Miss | None = None
    diff: Difference | None = None
    changes: tuple[Change, ...] = ()
    refused: str = ""


class EndlessCache:
    """A prefix cache that never evicts."""

    def __init__(self, block: int) -> None:
        self._block = block
        self._blocks: set[bytes] = set()

    def serve(self, tenant: str, tokens: Sequence[int]) -> int:
        """How many of the tokens were cached. Afterwards all are."""
        link, cached = digest(tenant), 0
        for end in range(self._block, len(tokens) + 1, self._block):
            link = digest(link, repr(list(tokens[end - self._block : end])))
            cached = end if link in self._blocks and end < len(tokens) else cached
            self._blocks.add(link)
        return cached


def rehearse(
    requests: Sequence[Recorded], template: Template, config: Config, prefix: PrefixMode | None, block: int
) -> Iterator[Rehearsed]:
    """With `prefix`, all requests are planned in that way, whatever they ask for."""
    now = start = datetime(2026, 1, 1, 12)  # fixed, so that a template's own date is the same in every run
    can_mask = profile_of(template).format is not None
    planner = Planner(template, Limits(_CONTEXT, block), config.planner, can_mask=can_mask, clock=lambda: now)
    cache, exchanges = EndlessCache(block), [_read(request) for request in requests]
    replies = _replies([Turn(()) if isinstance(item, RequestError) else item.turn for item in exchanges])
    for request, exchange, reply in zip(requests, exchanges, replies, strict=True):
        now = now if request.t is None else start + timedelta(seconds=request.t - (requests[0].t or 0))
        try:
            if isinstance(exchange, RequestError):
                raise exchange
            way = prefix or exchange.options.prefix or config.prefix
            texts = tuple(replace(one, media=()) for one in exchange.turn.messages)  # an image takes a server
            turn = replace(exchange.turn, messages=texts, prefix=way, tenant=request.tenant)
            plan = planner.plan(turn, resolve(turn, exchange.options.tools, config))
        except RequestError as refusal:
            yield Rehearsed(refused=str(refusal))
            continue
        cached = cache.serve(turn.tenant, plan.tokens)
        miss = planner.miss(plan, cached)
        history = min(plan.previous.tokens, len(plan.tokens)) if plan.previous else 0
        yield Rehearsed(len(plan.tokens), cached, history, miss, planner.difference(plan, miss), plan.changes)
        planner.record(plan, Outcome(exchange.id, reply, (), False, cached))


def _read(request: Recorded) -> Exchange | RequestError:
    try:
        if request.path == "/v1/responses":
            if request.body.get("previous_response_id"):
                raise RequestError("previous_response_id stands for a reply that a recording doesn't hold")
            return Responses(request.body, request.headers, ResponseStore(0))
        return (Messages if request.path == "/v1/messages" else Chat)(request.body, request.headers)
    except RequestError as refusal:
        return refusal


def _replies(turns: Sequence[Turn]) -> list[Message]:
    """A recording has no replies, but the next request that continues a history shows what it got."""
    following: dict[bytes, Message] = {}
    replies = []
    for turn in reversed(turns):
        link = b""
        for message in turn.messages:
            if message.role == "assistant":
                following[link] = message
            link = link if message.instructs else digest(link, message.identity)
        replies.append(following.get(link, Message("assistant")))
    return replies[::-1]
