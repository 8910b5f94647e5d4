"""A script as tokens, reusing those of the turn before."""

import operator
import re
from array import array
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from warmline.kernels.lazy import cached_property
from warmline.server.changes import Change, ChangeKind
from warmline.server.rendering import roles
from warmline.server.rendering.codec import any_of
from warmline.server.rendering.encoding import Encoder, Piece, flatten
from warmline.server.rendering.probe import Traits
from warmline.server.rendering.renderer import Renderer
from warmline.server.rendering.script import Script, interleave
from warmline.server.rendering.spans import Span, spans_of
from warmline.server.turn import RequestError, TooLong, Turn

_SAMPLED = 200_000  # characters
_NO_CUE = {"add_generation_prompt": False, "continue_final_message": False}


@dataclass(frozen=True)
class Prompt:
    """A prompt's pieces, and the changes that making it took."""

    pieces: list[Piece]
    changes: list[Change]
    find_spans: Callable[[], dict[Hashable, Span]] = field(default=dict, compare=False)

    @cached_property
    def spans(self) -> dict[Hashable, Span]:
        """As `spans_of` gives them. They take a rendering, so they are found only when asked for."""
        try:
            return self.find_spans()
        except RequestError:
            return {}


class Generated(NamedTuple):
    """A reply of the history, in the tokens that the model wrote."""

    at: int  # its index in the history
    tokens: "array[int]"  # without the stop token


class _Rendering(NamedTuple):
    given: Script
    script: Script  # defused
    defused: list[str]
    text: str
    pieces: Sequence[Piece]  # kept alive: only just after rendering is text sure to give the same tokens


@dataclass(frozen=True)
class Prompter:
    """The maker of prompts from scripts. While `counting` tokens, it accepts any length."""

    template: Renderer
    traits: Traits
    encoder: Encoder
    max_tokens: int
    think_end: str
    # A window is counted and then planned, and one rendering serves both.
    _latest: list[_Rendering] = field(default_factory=list)

    def plain(self, turn: Turn, script: Script, counting: bool) -> Prompt:
        """What stock vLLM would make of it."""
        text = self._as_stock(script)
        self._check_size(text, counting)
        pieces = self.encoder.with_images(turn, self.encoder.encode(turn.tenant, text))
        return Prompt(pieces, [], partial(spans_of, script, text, self._as_stock))

    def continued(
        self, turn: Turn, given: Script, earlier: list[Piece], reply: Generated | None, counting: bool
    ) -> Prompt:
        """`earlier` is a prompt that this one may begin with, and `reply` is what the model made of that."""
        _, script, defused, text, _ = rendering = self._rendered(given)
        pieces, position = self.encoder.reuse(text, earlier)
        self._check_size(text[position:], counting, sum(len(piece.tokens) for piece in pieces))
        pieces += self.encoder.encode(turn.tenant, text[position:])
        self._latest[:] = [rendering._replace(pieces=pieces)]
        if reply and self.traits.keeps_tokens:
            pieces = self._with_generated(turn.tenant, rendering, pieces, earlier, reply) or pieces
        pieces = self.encoder.with_images(turn, pieces)
        kept = [piece.generated for piece in pieces if piece.generated]
        changes = [Change(ChangeKind.CONTROL_TOKEN_AS_TEXT, where) for where in defused[-1:]]
        changes += [Change(ChangeKind.GENERATED_TOKENS_KEPT, where) for where in kept[-1:]]
        return Prompt(pieces, changes, partial(spans_of, script, text, self._text))

    def forget_latest(self) -> None:
        self._latest.clear()

    def _rendered(self, given: Script) -> _Rendering:
        if self._latest and _is_same(self._latest[0].given, given):
            return self._latest[0]
        script, defused = self._defused(given)
        return _Rendering(given, script, defused, self._text(script), ())

    def _defused(self, script: Script) -> tuple[Script, list[str]]:
        """The script in which no text is a control token, and the places where one was."""
        as_text, old = self.encoder.as_text, (*script.system, *script.history)
        new, size = tuple(map(as_text, old)), len(script.system)
        notes = tuple(map(self.encoder.note_as_text, script.notes))
        tools = tuple(map(self.encoder.tool_as_text, script.tools))
        places = [one.where or "note" for one, safe in zip(old, new, strict=True) if safe is not one]
        places += [
            name
            for name, is_new in (("note", notes != script.notes), ("tools", tools != script.tools))
            if is_new
        ]
        return replace(script, system=new[:size], history=new[size:], notes=notes, tools=tools), places

    def _text(self, script: Script) -> str:
        history = roles.in_place(interleave(script.history, script.notes), self.traits, bool(script.system))
        text = self.template.render([*script.system, *history], script.tools, script.options, script.now)
        return roles.with_notes_outside(self._checked(text), self.traits)

    def _as_stock(self, script: Script) -> str:
        messages = roles.as_stock([*script.system, *script.history], self.traits)
        return self._checked(self.template.render(messages, script.tools, script.options, script.now))

    def _with_generated(
        self, tenant: str, rendering: _Rendering, pieces: list[Piece], earlier: list[Piece], reply: Generated
    ) -> list[Piece] | None:
        """The pieces with the reply in its own tokens, if the template shows all that those hold.

        ... | cue: the generation prompt | the reply, as the template spells it | end token ...
            ^ start                                                             ^ end
        """
        (*before, cue), text, message = earlier, rendering.text, rendering.given.history[reply.at]
        start, tokens = sum(len(piece.text) for piece in before), cue.tokens + reply.tokens
        if cue.image or pieces[: len(before)] != before or not text.startswith(cue.text, start):
            return None
        if flatten(pieces[len(before) :])[: len(tokens)] == tokens:
            return None
        end = self._reply_end(rendering.script, text, reply.at)
        if end is None or end < start + len(cue.text):
            return None
        spelled, generated = text[start + len(cue.text) : end], self.encoder.decode(reply.tokens)
        # Reasoning that the template leaves out is left out: the model was trained without it.
        if self.think_end in generated and self.think_end not in spelled:
            return None
        is_whole = message.reasoning.strip() in spelled and message.text.strip() in spelled
        has_other_ids = any(call.id in spelled and call.id not in generated for call in message.calls)
        if not is_whole or has_other_ids or self.encoder.has_placeholder(generated):
            return None
        rest = self.encoder.encode(tenant, text[end:])
        return [*before, self.encoder.piece(text[start:end], tokens, message.where), *rest]

    def _reply_end(self, script: Script, text: str, at: int) -> int | None:
        """Where a reply ends in `text`. Only that is added to its prompt, so the span holds no other."""
        notes = tuple(note for note in script.notes if note.position <= at)
        options = {**script.options, **_NO_CUE}
        alone = replace(script, history=script.history[: at + 1], notes=notes, options=options)
        try:
            through = self._text(alone).rstrip()
        except RequestError:
            return None
        closing = re.search(rf"(?:{any_of(self.traits.ends).pattern})\Z", through[-100:])
        through = through.removesuffix(closing[0] if closing else "")
        return self.encoder.next_start(text, len(through)) if text.startswith(through) else None

    def _check_size(self, text: str, counting: bool, before: int = 0) -> None:
        """Refuses a long text that, by even samples, is over the limit by half. Clients retry those."""
        if counting or len(text) < max(_SAMPLED, self.max_tokens):
            return
        sample = "".join(text[at : at + 256] for at in range(0, len(text), len(text) // 100))
        if (tokens := len(self.encoder.tokens(sample)) * len(text) // len(sample)) > 1.5 * self.max_tokens:
            raise TooLong(before + tokens, self.max_tokens)

    def _checked(self, text: str) -> str:
        """Refuses, without encoding it, a text that can't fit at any rate of compression seen in practice."""
        if len(text) > 32 * self.max_tokens:
            raise TooLong(len(text) // 4, self.max_tokens)
        return text


def _is_same(old: Script, new: Script) -> bool:
    """By identity, since equal dicts may hold their keys in another order."""
    parts = [(*one.system, *one.history, *one.tools) for one in (old, new)]
    is_made_alike = (old.notes, old.now, repr(old.options)) == (new.notes, new.now, repr(new.options))
    return is_made_alike and len(parts[0]) == len(parts[1]) and all(map(operator.is_, *parts))
