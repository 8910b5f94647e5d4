"""What the scheduler is told of a run: whose it is, which turn it continues, and its grammar."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from secrets import token_hex

from warmline.scheduler.hints import Hints
from warmline.server.masking.compiler import MaskCompiler, ReplyGrammar
from warmline.server.masking.thoughts import ThoughtReader
from warmline.server.planner.plan import Plan
from warmline.server.turn import Turn


def hints_for(
    turn: Turn,
    plan: Plan | None,
    grammar: ReplyGrammar | None,
    compiler: MaskCompiler | None,
    think_tags: Sequence[str],
) -> Hints:
    conversation = turn.conversation
    hints = Hints(
        tenant=turn.tenant,
        conversation=conversation.id,
        lease=token_hex(8),
        may_return=bool(turn.tools or turn.session) and not turn.aside,
        rival=conversation.rival,
        breakpoints=[(1 << 30, point.ttl_s) for point in turn.breakpoints[-1:]],
    )
    if form := compiler and compiler.format:
        hints = replace(hints, markers=[*form.markers, *think_tags], call_pattern=form.name_pattern)
    if grammar:
        hints = replace(hints, grammar=grammar.grammar, prefill=grammar.prefill, finite=grammar.finite)
        hints = replace(hints, covers_thinking=bool(think_tags))
    if conversation.continues and (parent := conversation.parent):
        hints = replace(hints, history_tokens=parent.tokens)
        if turn.aside:  # it is as warm as a next turn would be, but leaves the parent's lease alone
            return replace(hints, continues=hints.lease, rival="")
        hints = replace(hints, continues=parent.lease, supersedes=parent.rival, may_return=True)
    if plan is None or turn.aside:
        return hints
    return replace(hints, breakpoints=list(plan.breakpoints), checkpoints=list(plan.checkpoints))


def watching_thought(hints: Hints, reader: ThoughtReader, encode: Callable[[str], Sequence[int]]) -> Hints:
    """So that the scheduler can end a thought that loops."""
    closing = list(encode(reader.ends[0]))
    return replace(hints, thought_start=reader.opening, thought_ends=reader.ends, thought_closing=closing)
