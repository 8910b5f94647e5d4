"""A view and a history as tokens, reusing those of the turn before."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from warmline.server.changes import Change, ChangeKind
from warmline.server.planner import roles
from warmline.server.planner.encoding import Encoder, Piece
from warmline.server.planner.ledger import Entry, Lineage
from warmline.server.planner.memory import unchain
from warmline.server.planner.probe import Traits
from warmline.server.planner.template import Template
from warmline.server.planner.view import View, interleave
from warmline.server.turn import Message, TooLong


@dataclass(frozen=True)
class Prompt:
    """A prompt's pieces, and the changes that making it took."""

    pieces: list[Piece]
    changes: list[Change]

    def offset_after(self, text: str, occurrence: int) -> int:
        """Tokens through the first (0) or last (-1) piece that holds `text`; all, if none does."""
        text = text.strip()
        holders = [index for index, piece in enumerate(self.pieces) if text and text in piece.text]
        return sum(len(piece.tokens) for piece in self.pieces[: holders[occurrence] + 1 if holders else None])


@dataclass(frozen=True)
class Prompter:
    """The maker of prompts from views and histories."""

    template: Template
    traits: Traits
    encoder: Encoder
    max_tokens: int
    think_end: str

    def plain(self, lineage: Lineage, view: View) -> Prompt:
        """What stock vLLM would make of the request."""
        turn = lineage.turn
        messages = roles.as_stock(turn.messages, self.traits)
        text = self._checked(self.template.render(messages, lineage.head.tools, _options(lineage), view.born))
        return Prompt(self.encoder.encode(turn.tenant, text), [])

    def stable(self, lineage: Lineage, view: View, parent: Entry | None) -> Prompt:
        turn, changes = lineage.turn, []
        # The first spelling of a message stands: later ones with the same meaning would only break the cache.
        known = unchain(parent.history) if parent else []
        for old, new in zip(known, lineage.history, strict=False):
            if old.role == "assistant" and _spelling(old) != _spelling(new):
                changes = [Change(ChangeKind.FIRST_SPELLING_KEPT, new.where)]
        history = interleave([*known, *lineage.history[len(known) :]], view.notes)

        messages = [*view.shown.system, *history]
        safe = [self.encoder.as_text(message) for message in messages]
        tools = [self.encoder.tool_as_text(tool) for tool in view.shown.tools]
        defused = [new.where or "note" for old, new in zip(messages, safe, strict=True) if new is not old]
        if any(new is not old for old, new in zip(view.shown.tools, tools, strict=True)):
            defused.append("tools")
        changes += [Change(ChangeKind.CONTROL_TOKEN_AS_TEXT, where) for where in defused[-1:]]

        options = _options(lineage)
        if turn.prefix == "stable" and any(message.reasoning for message in history):
            switch = {key: value for key, value in self.traits.reasoning_switch.items() if key not in options}
            options |= switch
            changes += [Change(ChangeKind.REASONING_KEPT, key) for key in switch]
        size = len(view.shown.system)
        fitted = [*safe[:size], *roles.in_place(safe[size:], self.traits)]
        text = self._checked(self.template.render(fitted, tools, options, view.born))

        earlier = unchain(parent.pieces) if parent else []
        pieces, position = self.encoder.reuse(text, earlier)
        if parent and len(pieces) >= len(earlier) - 1:
            start = position - (len(earlier[-1].text) if len(pieces) == len(earlier) else 0)
            if reply := self._generated(text, start, earlier[-1], parent, lineage.following(parent)):
                pieces, position = [*earlier[:-1], reply], start + len(reply.text)
        pieces += self.encoder.encode(turn.tenant, text[position:])
        kept = [piece.generated for piece in pieces if piece.generated]
        changes += [Change(ChangeKind.GENERATED_TOKENS_KEPT, where) for where in kept[-1:]]
        return Prompt(pieces, changes)

    def _generated(
        self, text: str, start: int, cue: Piece, parent: Entry, message: Message | None
    ) -> Piece | None:
        """The parent's reply in its own tokens, if it came back with the same meaning.

        ... | cue: the generation prompt | the reply, as the template spells it | end token ...
            ^ start
        """
        if not (parent.finished and message and message.meaning == parent.reply.meaning):
            return None
        end = self.encoder.reply_end(text, start + len(cue.text))
        if end is None or not text.startswith(cue.text, start):
            return None
        spelled, generated = text[start:end], parent.generated[:-1]
        # Reasoning that the template leaves out is left out: the model was trained without it.
        if self.think_end in self.encoder.decode(generated) and self.think_end not in spelled:
            return None
        if message.reasoning.strip() not in spelled:
            return None
        tokens = cue.tokens + generated
        return self.encoder.piece(
            spelled, tokens, "" if self.encoder.tokens(spelled) == list(tokens) else message.where
        )

    def _checked(self, text: str) -> str:
        """Refuses, without encoding it, a text that can't fit at any rate of compression seen in practice."""
        if len(text) > 32 * self.max_tokens:
            raise TooLong(len(text) // 4, self.max_tokens)
        return text


def _options(lineage: Lineage) -> dict[str, Any]:
    prefill = {"add_generation_prompt": False, "continue_final_message": True}
    return {**lineage.turn.template_options, **(prefill if lineage.turn.prefill else {})}


def _spelling(message: Message) -> Sequence[object]:
    return message.text, message.reasoning, [repr(call.arguments) for call in message.calls]
