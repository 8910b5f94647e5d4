"""Answers the cases plainly and rewritten, and judges each rewrite. The prompts are the planner's own."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from warmline.server.backends.offline import OfflinePlanner
from warmline.server.config import Config, Placement, ToolPolicy
from warmline.server.masking.policy import resolve
from warmline.server.measuring import cases
from warmline.server.measuring.cases import Case, Group, Groups
from warmline.server.measuring.verdicts import Score, Verdict, Verdicts, judged
from warmline.server.planner.plan import Plan
from warmline.server.planner.planner import Planner
from warmline.server.planner.rewrites import NONE, Rewrite, Rewrites
from warmline.server.rendering.effort import with_known_effort
from warmline.server.turn import Message, RequestError, digest

TENANT = "measuring"  # no key's hash has this form
PLACEMENTS: tuple[Placement, ...] = ("in_result", "after_result")  # the cheapest first

_FIRST = 8  # plain cases, of which a model must get half right
_CHATS, _LOOPS = (Rewrite.CHAT_FLOATING, Rewrite.CHAT_NOTE), (Rewrite.LOOP_FLOATING, Rewrite.LOOP_NOTE)
# In the order in which they are measured.
_GROUPS: dict[Rewrite, Groups] = {
    **dict.fromkeys(_CHATS, cases.CHAT),
    **dict.fromkeys(_LOOPS, cases.LOOP),
    Rewrite.TOOL_MASKED: cases.MASKED,
    Rewrite.TOOL_APPENDED: cases.APPENDED,
    Rewrite.HEAD_MOVED: cases.MOVED,
}
_WIDER = {
    Rewrite.RULES: (cases.CHAT_RULES, cases.LOOP_RULES),
    Rewrite.USER_TEXT: (cases.CHAT_USER, cases.LOOP_USER),
}

Answer = Callable[[Sequence[Plan]], Awaitable[list[Message]]]


@dataclass(frozen=True)
class Trial:
    """The measuring of one model. `planner` is its own, and has served no client."""

    planner: Planner
    answer: Answer
    _replies: dict[bytes, Message] = field(default_factory=dict)  # by prompt, so that none is run twice

    async def verdicts(self, known: Verdicts) -> AsyncIterator[Verdicts]:
        """Goes on from what is `known`, and gives all that is known after each new verdict."""
        is_able = 2 * sum(await self._right(cases.knows, NONE, _FIRST)) >= _FIRST
        for rewrite in [*_GROUPS, *_WIDER]:
            if rewrite not in known.verdicts:
                verdict = await self._verdict(rewrite, known.rewrites) if is_able else judged([])
                yield (known := known.model_copy(update={"verdicts": known.verdicts | {rewrite: verdict}}))

    async def _verdict(self, rewrite: Rewrite, allowed: Rewrites) -> Verdict:
        traits = self.planner.traits
        if not traits.takes_notes:
            return judged([], reason="the template takes no notes")
        if rewrite in _WIDER:
            return await self._wider(rewrite, allowed)
        if rewrite not in _CHATS and not (traits.tools != "not shown" and self.planner.can_mask):
            return judged([], reason="the model has no tool calls that Warmline can read and mask")
        chosen = self.planner.settings.notes or allowed.placement
        placements: Sequence[Placement | None] = [chosen] if chosen else PLACEMENTS
        tried = []
        for placement in [None] if rewrite in (*_CHATS, Rewrite.HEAD_MOVED) else placements:
            scores = await self.scores(_GROUPS[rewrite], Rewrites(frozenset([rewrite]), placement))
            tried.append(judged(scores, placement))
            if tried[-1].on:
                break
        return max(tried, key=lambda one: (one.on, one.cases, one.right_with))  # or the nearest

    async def _wider(self, rewrite: Rewrite, allowed: Rewrites) -> Verdict:
        """It must hold with each of the notes and the floating that are on."""
        scores: list[Score] = []
        for bases, groups in zip((_CHATS, _LOOPS), _WIDER[rewrite], strict=True):
            for base in (one for one in bases if one in allowed and all(score.holds for score in scores)):
                scores += await self.scores(groups, replace(allowed, on=frozenset([base, rewrite])))
        return judged(scores, reason="" if scores else "no note and no floating is on")

    async def scores(self, groups: Groups, rewrites: Rewrites) -> list[Score]:
        """As far as the first group that fails."""
        scores = []
        for name, group in groups.items():
            without, right = [sum(await self._right(group, one, cases.SIZE)) for one in (NONE, rewrites)]
            scores.append(Score(group=name, cases=cases.SIZE, right_without=without, right_with=right))
            if not scores[-1].holds:
                break
        return scores

    async def _right(self, group: Group, rewrites: Rewrites, size: int) -> list[bool]:
        own = [*map(group, range(size))]
        plans = await asyncio.to_thread(lambda: [plan_of(self.planner, case, rewrites) for case in own])
        keys = [_key(plan) for plan in plans]
        new = {key: plan for key, plan in zip(keys, plans, strict=True) if plan and key not in self._replies}
        new = dict(sorted(new.items(), key=lambda pair: pair[1].tokens))  # so that neighbours share blocks
        self._replies.update(zip(new, await self.answer([*new.values()]), strict=True))
        return [bool(key) and case.is_right(self._replies[key]) for case, key in zip(own, keys, strict=True)]


def plan_of(planner: Planner, case: Case, rewrites: Rewrites) -> Plan | None:
    """Of its last request. None if the template refuses it, or it is too long."""
    own, traits = OfflinePlanner(planner.twin(), rewrites), planner.traits
    # Thoughts would take most of the time, so a model thinks as little as it can.
    brief = {"enable_thinking": False, "thinking": False, "reasoning_effort": "none"} if traits.thinks else {}
    cited = tuple[str, ...]()  # proof, which outlasts a change to the history
    try:
        for turn in case.turns if rewrites.on else case.turns[-1:]:
            turn = replace(turn, tenant=TENANT, prefix="auto", template_options=brief, cited=cited)
            turn = with_known_effort(turn, traits.efforts)
            plan = own.plan(turn, resolve(turn, ToolPolicy(), Config()))
            reply_id = own.record(Message("assistant"))
            cited = (reply_id,) if turn.name else ()
    except RequestError:
        return None
    return plan


def fingerprint_of(planner: Planner) -> bytes:
    """Of the cases, and of prompts that show the template and every wording."""
    groups = [*_GROUPS.values(), *(one for pair in _WIDER.values() for one in pair)]
    named = {name: group for own in groups for name, group in own.items()}
    parts = [group(number).spelled for group in named.values() for number in range(cases.SIZE)]
    for placement in [planner.settings.notes, *PLACEMENTS]:
        for rewrite, own in _GROUPS.items():
            plan = partial(plan_of, planner, rewrites=Rewrites(frozenset([rewrite]), placement))
            parts += [_key(plan(next(iter(own.values()))(0))).hex(), str(placement)]
    return digest(*parts)


def _key(plan: Plan | None) -> bytes:
    if plan is None:
        return b""
    return digest(plan.tokens.tobytes(), *(tool.name for tool in plan.request.mask.tools))
