"""The prompt that stock vLLM would have made for a turn, at far less than the cost of rendering it.

A rewrite changes the beginning of a prompt, and adds notes. So only the beginning is rendered as the client
sent it, through the first message. The rest is taken from the plan, and its notes are counted off.
"""

import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace

from warmline.server.changes import ChangeKind
from warmline.server.planner.ledger import Opening
from warmline.server.planner.plan import Plan
from warmline.server.rendering import roles
from warmline.server.rendering.encoding import Piece, flatten
from warmline.server.rendering.prompt import Prompter
from warmline.server.rendering.script import Script
from warmline.server.turn import INSTRUCTING, Message, digest, hashed

_LINES = re.compile(r"(?<=\n)(?=\S)")
_SOUGHT = 40  # characters of the first message, by which its piece is found


@dataclass(frozen=True)
class StockPrompt:
    """Tokens that part from other turns' where stock's would."""

    tokens: "array[int]"
    ours: "array[int]"  # the plan's, with images told apart in the same way
    opening: Opening | None = None  # that they begin with, if the rest is the plan's
    added: Sequence[Message] = ()  # in that rest, and not in stock's
    newly_added: Sequence[Message] = ()  # those that the turn before didn't have


def stock_prompt(plan: Plan, prompter: Prompter) -> StockPrompt:
    """Raises `RequestError` if the template refuses the plain request."""
    request, view, traits = plan.request, plan.view, prompter.traits
    turn, history = request.turn, request.history
    later = [one for one in history if one.role in INSTRUCTING]
    first = next((at for at, one in enumerate(history) if not one.instructs), None)
    lead = [*turn.head, *history[first or 0 :][:1]]
    hoisted = later if later and len(roles.as_stock([*lead, *later], traits)) <= 2 else []
    is_kept = any(one.kind == ChangeKind.REASONING_KEPT for one in plan.changes)
    is_changed = view.notes or view.messages or view.shown is not request.head or hoisted or is_kept
    ours = _tokens(plan.prompt.pieces) if turn.images else plan.tokens
    if not is_changed or turn.prefix == "off" or first is None:
        return StockPrompt(ours, ours)

    script = Script(turn.head, history, (), request.head.tools, turn.template_options, request.now)
    floats_from = view.floating[False].where if False in view.floating else ""
    is_deep = (
        is_kept or floats_from not in ("", history[first].where) or any(at > first for at in view.messages)
    )
    if not (is_deep or traits.tools == "before the last user message" or history[first].media):
        short = replace(script, history=(*history[:first], history[first], *hoisted[first:]))
        opening = _opening(plan, prompter, short, history[first])
        if opening and (
            joint := _through([one.text for one in plan.prompt.pieces], plan.draft.history[first])
        ):
            notes = [one for one in view.notes if one.position > first]
            known = plan.parent.view.notes if plan.parent else ()
            said = [(Message("system", (one.text + one.closing,)), one not in known) for one in notes]
            tokens = flatten(opening.pieces) + _tokens(plan.prompt.pieces[joint:])
            added = [*hoisted[first:], *(note for note, _ in said)]
            return StockPrompt(tokens, ours, opening, added, [note for note, is_new in said if is_new])
    return StockPrompt(_tokens(prompter.plain(turn, script, counting=True).pieces), ours)


def _opening(plan: Plan, prompter: Prompter, script: Script, first: Message) -> Opening | None:
    """One that keeps changing is encoded line by line, so that only its new lines take time."""
    dates = map(script.now.strftime, prompter.traits.dates)
    key = digest(repr(script.options), *dates, *(one.identity for one in (*script.system, *script.history)))
    before = plan.parent.opening if plan.parent else None
    if before and before.key == key and plan.parent and plan.parent.head is plan.request.head:
        return before
    texts = prompter.encoder.split(prompter.as_stock(script))
    if not (end := _through(texts, first)):
        return None
    is_changing = plan.parent is not None and plan.request.turn.conversation.continues
    parts = [line for text in texts[:end] for line in _LINES.split(text)] if is_changing else texts[:end]
    return Opening(key, tuple(prompter.encoder.pieces(plan.request.turn.tenant, parts)))


def _through(texts: Sequence[str], message: Message) -> int:
    """How many pieces there are up to the end of the first that has the message. 0 if none has."""
    sought = message.parts[-1].strip()[-_SOUGHT:] if message.parts else ""
    return next((at for at, text in enumerate(texts, 1) if sought and sought in text), 0)


def _tokens(pieces: Sequence[Piece]) -> "array[int]":
    """Images of one size have the same tokens, so each gets its hash in place of its first."""
    parts = [
        array("I", [hashed(one.image.key) >> 32]) + one.tokens[1:] if one.image else one.tokens
        for one in pieces
    ]
    return array("I", b"".join(parts))
