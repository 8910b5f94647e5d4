"""A view and a history as tokens, reusing those of the turn before."""

import operator
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from warmline.kernels.lazy import cached_property
from warmline.server.changes import Change, ChangeKind
from warmline.server.planner import roles
from warmline.server.planner.codec import any_of
from warmline.server.planner.encoding import Encoder, Piece, flatten
from warmline.server.planner.ledger import Entry, Lineage
from warmline.server.planner.memory import unchain
from warmline.server.planner.probe import Traits
from warmline.server.planner.renderer import Renderer
from warmline.server.planner.spans import Script, Span, spans_of
from warmline.server.planner.view import View, interleave
from warmline.server.turn import Message, RequestError, TooLong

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


class _Rendering(NamedTuple):
    given: Script
    script: Script  # defused
    defused: list[str]
    text: str
    pieces: Sequence[Piece]  # kept alive: only just after rendering is text sure to give the same tokens


@dataclass(frozen=True)
class Prompter:
    """The maker of prompts from views and histories."""

    template: Renderer
    traits: Traits
    encoder: Encoder
    max_tokens: int
    think_end: str
    # A window is counted and then planned, and one rendering serves both.
    _latest: list[_Rendering] = field(default_factory=list)

    def plain(self, lineage: Lineage, view: View, counting: bool = True) -> Prompt:
        """What stock vLLM would make of the request."""
        turn = lineage.turn
        script = Script(turn.head, turn.history, (), lineage.head.tools, _options(lineage), view.born)
        text = self._as_stock(script)
        self._check_size(text, counting)
        pieces = self.encoder.with_images(turn.tenant, self.encoder.encode(turn.tenant, text), lineage.images)
        return Prompt(pieces, [], partial(spans_of, script, text, self._as_stock))

    def stable(
        self,
        lineage: Lineage,
        view: View,
        parent: Entry | None,
        history: Sequence[Message] | None = None,
        counting: bool = True,
    ) -> Prompt:
        """`history` is to be rendered in place of the request's. By default it begins with the parent's."""
        turn, changes = lineage.turn, []
        if history is None:
            history = (
                [*unchain(parent.history), *lineage.history[parent.length :]] if parent else lineage.history
            )
        # The first spelling of a message stands: later ones with the same meaning would only break the cache.
        for old, new in zip(history, lineage.history, strict=True):
            if old.role == "assistant" and old is not new and _spelling(old) != _spelling(new):
                changes = [Change(ChangeKind.FIRST_SPELLING_KEPT, new.where)]
        options = _options(lineage)
        if switch := self._keeping_reasoning(lineage, options):
            options |= switch
            changes += [Change(ChangeKind.REASONING_KEPT, key) for key in switch]

        given = Script(view.shown.system, tuple(history), view.notes, view.shown.tools, options, view.born)
        _, script, defused, text, _ = rendering = self._rendered(given)
        changes += [Change(ChangeKind.CONTROL_TOKEN_AS_TEXT, where) for where in defused[-1:]]

        earlier = unchain(parent.pieces) if parent else []
        pieces, position = self.encoder.reuse(text, earlier)
        self._check_size(text[position:], counting, sum(len(piece.tokens) for piece in pieces))
        pieces += self.encoder.encode(turn.tenant, text[position:])
        self._latest[:] = [rendering._replace(pieces=pieces)]
        if (
            parent
            and self.traits.keeps_tokens
            and (own := self._with_generated(script, text, pieces, earlier, parent, lineage))
        ):
            pieces = own
        pieces = self.encoder.with_images(turn.tenant, pieces, lineage.images)
        kept = [piece.generated for piece in pieces if piece.generated]
        changes += [Change(ChangeKind.GENERATED_TOKENS_KEPT, where) for where in kept[-1:]]
        return Prompt(pieces, changes, partial(spans_of, script, text, self._text))

    def forget_latest(self) -> None:
        self._latest.clear()

    def _rendered(self, given: Script) -> _Rendering:
        if self._latest and _is_same(self._latest[0].given, given):
            return self._latest[0]
        script, defused = self._defused(given)
        return _Rendering(given, script, defused, self._text(script), ())

    def _keeping_reasoning(self, lineage: Lineage, options: dict[str, Any]) -> dict[str, bool]:
        """In a tool loop some templates write a thought's tags even if no reasoning comes back."""
        asked = max((at for at, one in enumerate(lineage.history) if one.role == "user"), default=0)
        has_empty = self.traits.shows_empty_thoughts and any(one.calls for one in lineage.history[:asked])
        if lineage.turn.prefix != "stable" or not (
            has_empty or any(one.reasoning for one in lineage.history)
        ):
            return {}
        return {key: value for key, value in self.traits.reasoning_switch.items() if key not in options}

    def _defused(self, script: Script) -> tuple[Script, list[str]]:
        """The script in which no text is a control token, and the places where one was."""
        as_text, old = self.encoder.as_text, (*script.system, *script.history)
        new, size = tuple(map(as_text, old)), len(script.system)
        notes = tuple(replace(one, text=self.encoder.plain_text(one.text)) for one in script.notes)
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
        self,
        script: Script,
        text: str,
        pieces: list[Piece],
        earlier: list[Piece],
        parent: Entry,
        lineage: Lineage,
    ) -> list[Piece] | None:
        """The pieces with the parent's reply in its own tokens, if it came back with the same meaning.

        ... | cue: the generation prompt | the reply, as the template spells it | end token ...
            ^ start                                                             ^ end
        """
        (*before, cue), message = earlier, lineage.following(parent)
        if not (parent.finished and message and message.meaning == parent.reply.meaning) or cue.image:
            return None
        start, tokens = sum(len(piece.text) for piece in before), cue.tokens + parent.generated[:-1]
        if pieces[: len(before)] != before or not text.startswith(cue.text, start):
            return None
        if flatten(pieces[len(before) :])[: len(tokens)] == tokens:
            return None
        end = self._reply_end(script, text, parent)
        if end is None or end < start + len(cue.text):
            return None
        spelled, generated = text[start + len(cue.text) : end], self.encoder.decode(parent.generated[:-1])
        # Reasoning that the template leaves out is left out: the model was trained without it.
        if self.think_end in generated and self.think_end not in spelled:
            return None
        is_whole = message.reasoning.strip() in spelled and message.text.strip() in spelled
        has_other_ids = any(call.id in spelled and call.id not in generated for call in message.calls)
        if not is_whole or has_other_ids or self.encoder.has_placeholder(generated):
            return None
        rest = self.encoder.encode(lineage.turn.tenant, text[end:])
        return [*before, self.encoder.piece(text[start:end], tokens, message.where), *rest]

    def _reply_end(self, script: Script, text: str, parent: Entry) -> int | None:
        """Where its reply ends in `text`. Only that is added to its prompt, so the span holds no other."""
        notes = script.notes[: len(parent.view.notes)]
        alone = replace(
            script,
            history=script.history[: parent.length + 1],
            notes=notes,
            options={**script.options, **_NO_CUE},
        )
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


def _options(lineage: Lineage) -> dict[str, Any]:
    prefill = {"add_generation_prompt": False, "continue_final_message": True}
    return {**lineage.turn.template_options, **(prefill if lineage.turn.prefill else {})}


def _spelling(message: Message) -> Sequence[object]:
    return message.text, message.reasoning, [repr(call.arguments) for call in message.calls]
