"""A recording's misses, grouped by their cause and ranked by their cost."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from warmline.benchmarks.planning import Cost, Planned
from warmline.server.commands.suggestion import suggested
from warmline.server.planner.difference import Difference
from warmline.server.planner.miss import ADVICE, lost_tokens

_LISTED = 10  # causes, unless all is asked for
_QUOTED = 60  # characters of each part of a difference


@dataclass
class Group:
    """The misses that one change to the client would mend. Costs are in recomputed tokens."""

    cause: str
    where: str  # this and the difference are of its first request
    diff: Difference | None
    volatile: str
    requests: list[str] = field(default_factory=list)
    stock: int = 0
    warmline: int = 0
    saved_by: tuple[str, ...] = ()


def costs(plans: Iterable[Planned]) -> list[Cost]:
    return [
        replace(cost, volatile=suggested(plan, cost.miss)) if plan and cost.miss and cost.diff else cost
        for cost, plan, *_ in plans
    ]


def causes(places: Sequence[str], stock: Sequence[Cost], ours: Sequence[Cost]) -> list[Group]:
    """What still costs most on Warmline comes first."""
    groups: dict[tuple[str, str], Group] = {}
    for place, plain, own in zip(places, stock, ours, strict=True):
        told = _told(plain, own)
        if told.miss and (plain.recomputed or own.recomputed):
            key = told.miss.cause, told.volatile or re.sub(r"\d+", "", told.miss.where)
            group = groups.setdefault(key, Group(told.miss.cause, told.miss.where, told.diff, told.volatile))
            group.requests.append(place)
            group.stock += plain.recomputed
            group.warmline += own.recomputed
            group.saved_by = group.saved_by or (own.miss.saved_by if own.miss else ())
    return sorted(groups.values(), key=lambda group: (-group.warmline, -group.stock))


def totals(turns: Sequence[Cost]) -> dict[str, int]:
    return {
        "prompt_tokens": sum(turn.prompt for turn in turns),
        "prefill_tokens": sum(turn.prompt - turn.cached for turn in turns),
        "history_tokens": sum(turn.history for turn in turns),
        "recomputed_tokens": sum(turn.recomputed for turn in turns),
        "refused": sum(bool(turn.refused) for turn in turns),
    }


def report(places: Sequence[str], stock: Sequence[Cost], ours: Sequence[Cost], detail: bool) -> Iterator[str]:
    groups = causes(places, stock, ours)
    for rank, group in enumerate(groups if detail else groups[:_LISTED], 1):
        count = len(group.requests)
        more = f" and {count - 1} more" if count > 1 else ""
        yield f"{rank}. {group.cause} at {group.where}, in {group.requests[0]}{more}"
        yield from _diff(group.diff)
        yield _cost(group.stock, group.warmline)
        if group.saved_by:
            yield f"  Rewrites that are off would have saved it: {', '.join(group.saved_by)}"
        setting = f"volatile = [{json.dumps(group.volatile, ensure_ascii=False)}]"
        yield (
            f"  To float it from the first turn: {setting}\n"
            if group.volatile
            else f"  {ADVICE[group.cause]}\n"
        )
    if not detail and len(groups) > _LISTED:
        yield f"And {len(groups) - _LISTED} smaller causes, which --detail lists.\n"
    refused = [(place, own.refused) for place, own in zip(places, ours, strict=True) if own.refused]
    for place, reason in refused if detail else refused[:1]:
        more = f", nor can {len(refused) - 1} more" if len(refused) > 1 and not detail else ""
        yield f"{place}  can't be planned{more}: {reason!r}\n"
    yield f"{len(places)} requests, with a cache that never evicts:"
    for name, turns in (("stock vLLM", stock), ("Warmline", ours)):
        total = totals(turns)
        share = total["recomputed_tokens"] / max(total["history_tokens"], 1)
        yield (
            f"  {name:<10}  prefills {total['prefill_tokens']:,} of {total['prompt_tokens']:,} tokens, "
            f"and recomputes {total['recomputed_tokens']:,} ({share:.1%} of history)"
        )
    for place, plain, own in zip(places, stock, ours, strict=True) if detail else ():
        if (miss := (told := _told(plain, own)).miss) and (plain.recomputed or own.recomputed):
            kinds = ", ".join(dict.fromkeys(change.kind for change in own.changes))
            yield f"\n{place}  {miss.cause} at {miss.where}"
            yield from _diff(told.diff)
            yield _cost(plain.recomputed, own.recomputed) + (f" ({kinds})" if kinds else "")


def _cost(stock: int, ours: int) -> str:
    return f"  Recomputed: {stock:,} tokens on stock vLLM, {ours:,} on Warmline"


def _told(plain: Cost, own: Cost) -> Cost:
    """Where Warmline kept the cache, stock's miss says what the client changed."""
    return own if lost_tokens(own.miss) else plain


def _diff(diff: Difference | None) -> Iterator[str]:
    if diff:
        before, after = (
            diff.before.rpartition("\n")[2][-_QUOTED:],
            diff.after.partition("\n")[0][: _QUOTED // 2],
        )
        is_whole = diff.was.startswith("\n") or not (before or after)  # lines that went, or came
        for sign, text in (("-", diff.was), ("+", diff.now)):
            if text or not is_whole:
                shown = text.strip()[: 2 * _QUOTED] if is_whole else before + text[:_QUOTED] + after
                yield f"  {sign} {shown!r}"
