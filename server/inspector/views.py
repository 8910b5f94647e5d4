"""The records as the JSON of the inspector's routes."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from warmline.server.context.health import HEALTHY
from warmline.server.inspector.failures import Failure
from warmline.server.inspector.records import Account, Conversation, Served, Totals
from warmline.server.inspector.snapshot import Decode, segments
from warmline.server.memory import unchain
from warmline.server.planner.miss import ADVICE, lost_tokens
from warmline.server.turn import Json

ORDERS: dict[str, Callable[[Totals], float]] = {
    "latest": lambda totals: 0,
    "recomputed": lambda totals: totals.recomputed,
    "turns": lambda totals: totals.turns,
    "slowest": lambda totals: totals.slowest_s,
}
# The fields whose text is the server's own, or an id.
_NO_PROMPT = frozenset(
    "id conversation turn previous next tenant path cause kind advice mode hidden rewrites estimated".split()
)


def gain(totals: Totals, token_s: float, estimated: Sequence[str]) -> Json:
    """Beside the gain stands what was missed, and what would have saved it."""
    rewrites = [{"rewrites": list(off), "tokens": tokens} for off, tokens in totals.saved_by.most_common()]
    more = {"by_rewrites": rewrites, "by_a_larger_tier": totals.missed_tokens["evicted"]}
    seconds = totals.gain.tokens * token_s if token_s else None
    return vars(totals.gain) | {"seconds": seconds, "estimated": list(estimated), "more": more}


def overview(account: Account, gauges: Mapping[str, float], block_tokens: float) -> Json:
    """The pool is the whole server's. All else is the tenant's own."""
    totals, now = account.totals, time.monotonic()
    size, leased, free = (
        round(gauges[f"{name}_blocks"] * block_tokens) for name in ("pool", "leased", "free")
    )
    waiting = sorted((run for run in account.runs if not run.has_begun()), key=lambda run: run.began)
    times = np.percentile(account.first_tokens, [50, 95]).tolist() if account.first_tokens else [None, None]
    return _totals(totals) | {
        "first_token_s": dict(zip(("p50", "p95"), times, strict=True)),
        "pool": {"running": size - leased - free, "leased": leased, "free": free},
        "failed": account.failed,
        "generating": len(account.runs) - len(waiting),
        "waiting": [
            {
                "conversation": run.conversation,
                "seconds": now - run.began,
                "tokens": run.tokens,
                "continues": run.continues,
            }
            for run in waiting
        ],
        "misses": [
            {"cause": cause, "tokens": tokens, "turns": totals.missed_turns[cause], "advice": ADVICE[cause]}
            | _latest(account, *totals.latest_miss[cause])
            for cause, tokens in totals.missed_tokens.most_common()
        ],
    }


def summary(account: Account, tenant: str) -> Json:
    return _totals(account.totals) | {"tenant": tenant, "failed": account.failed}


def found(account: Account, words: str, order: str, reads_titles: bool) -> list[Conversation]:
    """Those that have each of the words in their id or title. The latest come first in a tie."""
    wanted = words.casefold().split()

    def has_all(one: Conversation) -> bool:
        text = f"{one.id} {one.title if reads_titles else ''}".casefold()
        return all(word in text for word in wanted)

    latest = filter(has_all, reversed(account.conversations.values()))
    return sorted(latest, key=lambda one: -ORDERS[order](one.totals))


def failed(account: Account) -> Counter[str]:
    """By conversation, of the failures that are kept."""
    return Counter(one.conversation for one in account.failures)


def failures(account: Account, conversation: str | None, words: str, reads_messages: bool) -> list[Failure]:
    """Those that have each of the words, the latest first."""
    wanted = words.casefold().split()

    def has_all(one: Failure) -> bool:
        text = (
            f"{one.conversation} {one.cause} {one.status} {one.message if reads_messages else ''}".casefold()
        )
        return all(word in text for word in wanted)

    return [
        one for one in reversed(account.failures) if conversation in (None, one.conversation) and has_all(one)
    ]


def listed(conversation: Conversation) -> Json:
    last = conversation.turns[-1]
    return {
        "id": conversation.id,
        "title": conversation.title,
        "updated": last.at,
        "metrics": _totals(conversation.totals),
        "context": last.report.context and asdict(last.report.context),
    }


def detailed(conversation: Conversation) -> Json:
    return listed(conversation) | {"turns": list(map(figures, conversation.turns)), "healthy": HEALTHY}


def figures(turn: Served) -> Json:
    usage, miss = turn.usage, turn.report.miss
    recomputed = min(lost_tokens(miss), usage.prompt - usage.cached)
    return turn.report.json() | {
        "id": turn.id,
        "number": turn.number,
        "at": turn.at,
        "first_token_s": turn.first_token_s,
        "wait": turn.wait and asdict(turn.wait),
        "hidden": list(turn.hidden),
        "cut": turn.is_cut,
        "gained_tokens": turn.gain.tokens,
        "tokens": {
            "cached": usage.cached,
            "new": usage.prompt - usage.cached - recomputed,
            "recomputed": recomputed,
            "output": usage.output,
        },
        "tokens_a_step": usage.output / turn.steps if turn.steps else None,
        "advice": miss and ADVICE[miss.cause],
        "mask": turn.mask,
    }


def neighbours(account: Account, turn: Served) -> Json:
    turns = account.conversations[turn.report.conversation].turns
    at = turn.number - turns[0].number
    return {
        "previous": turns[at - 1].id if at else None,
        "next": turns[at + 1].id if turn is not turns[-1] else None,
    }


def without_prompts(value: Any, field: str = "") -> Any:
    """For an operator. Every text is blanked but for those known to be ours, so a new field leaks nothing."""
    if isinstance(value, dict):
        return {} if field == "states" else {key: without_prompts(one, key) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [without_prompts(one, field) for one in value]
    return "" if isinstance(value, str) and field not in _NO_PROMPT else value


def window(turn: Served, decode: Decode) -> Json | None:
    """None if its text is not kept. It decodes the whole prompt, so it is not for the event loop."""
    if turn.spans is None:
        return None
    return {
        "segments": segments(unchain(turn.spans), unchain(turn.marks), decode),
        "difference": turn.difference and asdict(turn.difference),
    }


def _totals(totals: Totals) -> Json:
    return {
        "turns": totals.turns,
        "prompt_tokens": totals.prompt,
        "cached_tokens": totals.cached,
        "gained_tokens": totals.gain.tokens,
        "recomputed_tokens": totals.recomputed,
        "slowest_first_token_s": totals.slowest_s or None,
        "hit_rate": totals.cached / totals.prompt if totals.prompt else None,
        "tokens_a_step": totals.output / totals.steps if totals.steps else None,
    }


def _latest(account: Account, turn: str, where: str) -> Json:
    return {"turn": turn if turn in account.turns else None, "where": where}
