"""What the scheduler is told of a run: whose it is, which turn it continues, and its grammar."""

from collections.abc import Sequence
from dataclasses import replace
from secrets import token_hex

from warmline.scheduler.hints import Hints
from warmline.server.masking.compiler import MaskCompiler, ReplyGrammar
from warmline.server.planner.planner import Plan
from warmline.server.turn import Turn


def hints_for(
    turn: Turn,
    plan: Plan | None,
    grammar: ReplyGrammar | None,
    compiler: MaskCompiler | None,
    think_tags: Sequence[str],
) -> Hints:
    hints = Hints(
        tenant=turn.tenant,
        conversation=turn.conversation or f"conv_{token_hex(12)}",
        lease=token_hex(8),
        may_return=bool(turn.tools),
        breakpoints=[(1 << 30, point.ttl_s) for point in turn.breakpoints[-1:]],
    )
    if compiler:
        hints = replace(
            hints, markers=[*compiler.format.markers, *think_tags], call_pattern=compiler.format.name_pattern
        )
    if grammar:
        hints = replace(
            hints,
            grammar=grammar.grammar,
            prefill=grammar.prefill,
            finite=grammar.finite,
            covers_thinking=bool(think_tags),
        )
    parent = plan.continues if plan else None
    if plan is None or turn.aside:
        hints = replace(hints, may_return=hints.may_return and not turn.aside)
        if plan is None or parent is None:
            return hints
        # It is as warm as a next turn would be, but leaves the parent's lease alone.
        return replace(
            hints, conversation=plan.conversation, continues=hints.lease, history_tokens=parent.tokens
        )
    return replace(
        hints,
        conversation=plan.conversation,
        lease=plan.lease,
        continues=parent.lease if parent else "",
        history_tokens=parent.tokens if parent else 0,
        rival=plan.rival,
        supersedes=parent.rival if parent else "",
        may_return=hints.may_return or parent is not None,
        breakpoints=list(plan.breakpoints),
    )
