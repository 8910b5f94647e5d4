"""Plans recorded requests with no engine, against a cache that never evicts."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import accumulate
from typing import NamedTuple

from warmline.benchmarks.inputs import Recorded
from warmline.server.api.chat import Chat
from warmline.server.api.common import Exchange
from warmline.server.api.messages import Messages
from warmline.server.api.responses import Responses
from warmline.server.backends.offline import OfflinePlanner
from warmline.server.backends.profile import profile_of
from warmline.server.changes import Change, ChangeKind
from warmline.server.config import Config
from warmline.server.masking.policy import resolve
from warmline.server.planner.difference import Difference, difference
from warmline.server.planner.miss import lost_tokens
from warmline.server.planner.plan import Limits, Plan
from warmline.server.planner.planner import Planner
from warmline.server.planner.rewrites import NONE, Rewrites
from warmline.server.rendering.template import Template
from warmline.server.reply import Miss
from warmline.server.turn import Message, PrefixMode, RequestError, Turn, digest

_CONTEXT = 1 << 22


@dataclass(frozen=True)
class Cost:
    """What one recorded request would cost. Counts are in tokens."""

    prompt: int = 0
    cached: int = 0
    history: int = 0  # tokens in the prompt of the conversation's turn before, up to this one's length
    miss: Miss | None = None
    diff: Difference | None = None
    changes: tuple[Change, ...] = ()
    refused: str = ""
    recomputed: int = 0  # those of `miss`, or those behind floating text, which are no miss
    volatile: str = ""  # a pattern that would have spared it the miss


class Planned(NamedTuple):
    """A recorded request's plan, unless it is refused, and the reply that it seems to have got."""

    cost: Cost
    plan: Plan | None
    reply: Message
    planner: Planner
    lease: str = ""


def block_hashes(tenant: str, tokens: Sequence[int], block: int) -> list[bytes]:
    """Of the whole blocks. Each stands for all the tokens up to its end."""
    blocks = (repr(list(tokens[end - block : end])) for end in range(block, len(tokens) + 1, block))
    return list(accumulate(blocks, digest, initial=digest(tenant)))[1:]


class EndlessCache:
    """A prefix cache that never evicts."""

    def __init__(self, block: int) -> None:
        self._block = block
        self._blocks: set[bytes] = set()

    def serve(self, tenant: str, tokens: Sequence[int]) -> int:
        """How many of the tokens were cached. Afterwards all are."""
        cached = 0
        for count, link in enumerate(block_hashes(tenant, tokens, self._block), 1):
            if link in self._blocks and count * self._block < len(tokens):
                cached = count * self._block
            self._blocks.add(link)
        return cached


def planned(
    requests: Sequence[Recorded],
    template: Template,
    config: Config,
    prefix: PrefixMode | None,
    block: int,
    measured: Rewrites = NONE,
) -> Iterator[Planned]:
    """With `prefix`, all requests are planned in that way, whatever they ask for."""
    now = start = datetime(2026, 1, 1, 12)  # fixed, so that a template's own date is the same in every run
    can_mask = profile_of(template).format is not None
    first = Planner(template, Limits(_CONTEXT, block), config.planner, can_mask=can_mask, clock=lambda: now)
    tenants = defaultdict[str, OfflinePlanner](lambda: OfflinePlanner(first.twin(), measured))
    cache, exchanges = EndlessCache(block), [_read(request) for request in requests]
    turns = [Turn(()) if isinstance(item, RequestError) else item.turn for item in exchanges]
    replies = _replies(turns)
    # A server issues an id once. One that answers several requests is the client's own, and proves nothing.
    asked = (digest(*(message.identity for message in turn.messages)) for turn in turns)
    uses = Counter(
        call.id for reply in dict(zip(asked, replies, strict=True)).values() for call in reply.calls
    )
    for request, exchange, reply in zip(requests, exchanges, replies, strict=True):
        now = now if request.t is None else start + timedelta(seconds=request.t - (requests[0].t or 0))
        planner = (own := tenants[request.tenant]).planner
        try:
            if isinstance(exchange, RequestError):
                raise exchange
            way = prefix or exchange.options.prefix or config.prefix
            texts = tuple(replace(one, media=()) for one in exchange.turn.messages)  # an image takes a server
            turn = replace(exchange.turn, messages=texts, prefix=way, tenant=request.tenant)
            turn = replace(turn, volatile=tuple(exchange.options.volatile))
            plan = own.plan(turn, resolve(turn, exchange.options.tools, config))
        except RequestError as refusal:
            yield Planned(Cost(refused=str(refusal)), None, reply, planner)
            continue
        cached = cache.serve(turn.tenant, plan.tokens)
        miss = planner.miss(plan, cached)
        history = min(plan.previous.tokens, len(plan.tokens)) if plan.previous else 0
        lost = lost_tokens(miss) or (max(history // block * block - cached, 0) if _refloats(plan) else 0)
        diff = difference(plan, miss, planner.encoder.decode)
        cost = Cost(len(plan.tokens), cached, history, miss, diff, plan.changes, "", lost)
        issued = [call.proof for call in reply.calls if uses[call.id] == 1]
        yield Planned(cost, plan, reply, planner, own.record(reply, (), cached, exchange.id, issued))


def _refloats(plan: Plan) -> bool:
    earlier = plan.previous.view.notes if plan.previous else ()
    return any(one.change.kind == ChangeKind.TEXT_FLOATED and one not in plan.view.notes for one in earlier)


def _read(request: Recorded) -> Exchange | RequestError:
    try:
        if request.path == "/v1/responses":
            if request.body.get("previous_response_id"):
                raise RequestError("previous_response_id stands for a reply that a recording doesn't hold")
            return Responses(request.body, request.headers)
        return (Messages if request.path == "/v1/messages" else Chat)(request.body, request.headers)
    except RequestError as refusal:
        return refusal


def _replies(turns: Sequence[Turn]) -> list[Message]:
    """A recording has no replies, but the next request that continues a history shows what it got.

    A client may have changed its own words meanwhile. Then the same replies and results are enough.
    """
    following: dict[bytes, Message] = {}
    replies = []
    for turn in reversed(turns):
        exact, loose = b"", digest(turn.name)
        for message in turn.history:
            if message.role == "assistant":
                following[exact] = following[loose] = message
            if not message.instructs:
                exact = digest(exact, message.identity)
                loose = digest(loose, message.role if message.may_change else message.identity)
        replies.append(following.get(exact) or following.get(loose, Message("assistant")))
    return replies[::-1]
