"""The records as the JSON of the inspector's routes."""

import time
from collections.abc import Mapping
from dataclasses import asdict

import numpy as np

from warmline.server.context.health import HEALTHY
from warmline.server.inspector.records import Account, Conversation, Served, Totals
from warmline.server.inspector.snapshot import Decode, segments
from warmline.server.planner.memory import unchain
from warmline.server.planner.miss import ADVICE, lost_tokens
from warmline.server.turn import Json


def overview(account: Account, gauges: Mapping[str, float], block_tokens: int) -> Json:
    """The pool is the whole server's. All else is the tenant's own."""
    totals, now = account.totals, time.monotonic()
    size, leased, free = (int(gauges[f"{name}_blocks"]) * block_tokens for name in ("pool", "leased", "free"))
    waiting = sorted((run for run in account.runs if not run.has_begun()), key=lambda run: run.began)
    times = np.percentile(account.first_tokens, [50, 95]).tolist() if account.first_tokens else [None, None]
    return _totals(totals) | {
        "first_token_s": dict(zip(("p50", "p95"), times, strict=True)),
        "pool": {"running": size - leased - free, "leased": leased, "free": free},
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


def window(turn: Served, decode: Decode) -> Json | None:
    """None if its text is not kept. It decodes the whole prompt, so it is not for the event loop."""
    if turn.spans is None:
        return None
    return {
        "segments": segments(unchain(turn.spans), unchain(turn.landmarks), decode),
        "difference": turn.difference and asdict(turn.difference),
    }


def _totals(totals: Totals) -> Json:
    return {
        "turns": totals.turns,
        "prompt_tokens": totals.prompt,
        "cached_tokens": totals.cached,
        "recomputed_tokens": totals.missed_tokens.total() - totals.missed_tokens["cold"],
        "hit_rate": totals.cached / totals.prompt if totals.prompt else None,
        "tokens_a_step": totals.output / totals.steps if totals.steps else None,
    }


def _latest(account: Account, turn: str, where: str) -> Json:
    return {"turn": turn if turn in account.turns else None, "where": where}
