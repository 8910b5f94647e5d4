"""A script as tokens, reusing those of the turn before."""

import operator
import re
import sys
from array import array
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

from warmline.server.changes import Change, ChangeKind
from warmline.server.rendering import roles
from warmline.server.rendering.codec import BREAK, any_of
from warmline.server.rendering.encoding import Encoder, Piece, flatten
from warmline.server.rendering.excerpt import Excerpt, is_exact, joint, shifted
from warmline.server.rendering.probe import Traits
from warmline.server.rendering.renderer import Renderer
from warmline.server.rendering.script import Script, interleave
from warmline.server.rendering.spans import Span, spans_of
from warmline.server.turn import RequestError, TooLong, Turn, digest

_SAMPLED = 200_000  # characters
_TRIED = 256  # sets of options, of which it is remembered whether they allow excerpts
_NO_CUE = {"add_generation_prompt": False, "continue_final_message": False}


SpanKey = tuple[str, int | str]


@dataclass(frozen=True)
class Prompt:
    """A prompt's pieces, and the changes that making it took."""

    pieces: list[Piece]
    changes: list[Change]
    # By a key of `spans_of`. It takes a rendering, so spans are found only when asked for.
    span: Callable[[SpanKey], Span | None] = field(compare=False)
    options: str = ""  # of the template
    defused: str = ""  # the latest place at which a control token was made text


class Earlier(NamedTuple):
    """A prompt that a new one may begin with."""

    pieces: list[Piece]
    script: Script | None = None  # if the new one has the same head and options, and only adds messages
    defused: str = ""  # as in `Prompt`


class Generated(NamedTuple):
    """A reply of the history, in the tokens that the model wrote."""

    at: int  # its index in the history
    tokens: "array[int]"  # without the stop token


class _Rendering(NamedTuple):
    given: Script
    script: Script  # defused, and perhaps an excerpt
    defused: str
    text: str
    excerpt: Excerpt | None = None
    kept: Sequence[Piece] = ()  # of the earlier prompt, which stand for the text before `start`
    start: int = 0
    pieces: Sequence[Piece] = ()  # kept alive: only just after rendering is text sure to give the same tokens


@dataclass(frozen=True)
class Prompter:
    """The maker of prompts from scripts, for any number of threads. While `counting`, any length will do."""

    template: Renderer
    traits: Traits
    encoder: Encoder
    max_tokens: int
    think_end: str
    # A window is counted and then planned, and one rendering serves both.
    _latest: list[_Rendering] = field(default_factory=list)
    _takes_excerpts: dict[Hashable, bool] = field(default_factory=dict)

    def plain(self, turn: Turn, script: Script, counting: bool) -> Prompt:
        """What stock vLLM would make of it."""
        text = self.as_stock(script)
        self._check_size(text, counting)
        pieces = self.encoder.with_images(turn, self.encoder.encode(turn.tenant, text))
        return Prompt(pieces, [], _found_once(partial(spans_of, script, text, self.as_stock)))

    def continued(
        self, turn: Turn, given: Script, earlier: Earlier, reply: Generated | None, counting: bool
    ) -> Prompt:
        """`reply` is what the model made of the earlier prompt."""
        rendering = self._rendered(given, earlier)
        text, kept, rest = rendering.text, rendering.kept, earlier.pieces[len(rendering.kept) :]
        pieces, position = self.encoder.reuse(text, rest, rendering.start)
        self._check_size(text[position:], counting, chain(kept, pieces))
        pieces += self.encoder.encode(turn.tenant, text[position:])
        self._latest[:] = [rendering._replace(pieces=pieces)]
        if reply and self.traits.keeps_tokens:
            pieces = self._with_generated(turn.tenant, rendering, pieces, rest, reply) or pieces
        pieces = self.encoder.with_images(turn, [*kept, *pieces])
        places = {
            ChangeKind.CONTROL_TOKEN_AS_TEXT: rendering.defused,
            ChangeKind.GENERATED_TOKENS_KEPT: next(
                (one.generated for one in pieces[::-1] if one.generated), ""
            ),
        }
        changes = [Change(kind, where) for kind, where in places.items() if where]
        return Prompt(pieces, changes, self._spans(rendering), repr(given.options), rendering.defused)

    def forget_latest(self) -> None:
        self._latest.clear()

    def _rendered(self, given: Script, earlier: Earlier) -> _Rendering:
        for latest in self._latest[:]:  # another thread may replace it
            if _is_same(latest.given, given) and [*latest.kept] == earlier.pieces[: len(latest.kept)]:
                return latest
        with suppress(RequestError):
            if rendering := self._excerpted(given, earlier):
                return rendering
        return self._whole(given)

    def _whole(self, given: Script) -> _Rendering:
        script, defused = self._defused(given)
        return _Rendering(given, script, "".join(defused[-1:]), self._text(script))

    def _excerpted(self, given: Script, earlier: Earlier) -> _Rendering | None:
        if not (earlier.script and (excerpt := Excerpt.between(earlier.script, given, self.traits.tags))):
            return None
        if not self._is_exact(given):
            return None
        before, part = excerpt.of(earlier.script), excerpt.of(given)
        added, defused = self._defused(replace(part, system=(), history=part.history[len(before.history) :]))
        before = replace(self._defused(replace(before, tools=()))[0], tools=added.tools)
        script = replace(before, history=before.history + added.history, notes=added.notes)
        old, text = self._text(before), self._text(script)
        found = joint(old, text, (piece.text for piece in reversed(earlier.pieces)))
        if not (found and self.encoder.next_start(text, found[1]) == found[1]):
            return None
        latest = defused[-1] if defused else earlier.defused
        return _Rendering(given, script, latest, text, excerpt, earlier.pieces[: -found[0]], found[1])

    def _is_exact(self, script: Script) -> bool:
        """Options may change how far a template looks, so each set of them is tried."""
        key = digest(repr(script.options)), bool(script.system), bool(script.tools)
        if (is_so := self._takes_excerpts.get(key)) is None:
            if len(self._takes_excerpts) >= _TRIED:
                self._takes_excerpts.clear()
            unbounded = replace(self, max_tokens=sys.maxsize)
            is_so = self._takes_excerpts[key] = is_exact(script, unbounded._text, self.encoder.split)
        return is_so

    def _spans(self, rendering: _Rendering) -> Callable[[SpanKey], Span | None]:
        def found(own: _Rendering) -> dict[Hashable, Span]:
            return spans_of(own.script, own.text, self._text)

        near, given, excerpt = _found_once(partial(found, rendering)), rendering.given, rendering.excerpt
        if excerpt is None:
            return near
        far = _found_once(lambda: found(self._whole(given)))

        @cache
        def left_out() -> int:
            kept = sum(piece.span.size for piece in rendering.kept)
            return kept - len(rendering.text[: rendering.start].replace(BREAK, ""))

        def span(key: SpanKey) -> Span | None:
            if (own := excerpt.key(given, key)) is None:
                return far(key)
            found, first = near(own[0]), near(("history", 0))
            if key[0] == "system" and found and not (first and found.start < first.start):
                return far(key)  # the template has it at the last question
            return shifted(found, left_out() if own[1] else 0)

        return span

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

    def as_stock(self, script: Script) -> str:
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
        start, tokens = rendering.start + sum(len(piece.text) for piece in before), cue.tokens + reply.tokens
        if cue.image or pieces[: len(before)] != before or not text.startswith(cue.text, start):
            return None
        if flatten(pieces[len(before) :])[: len(tokens)] == tokens:
            return None
        left_out = len(rendering.given.history) - len(rendering.script.history)
        end = self._reply_end(rendering.script, text, reply.at - left_out)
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

    def _check_size(self, text: str, counting: bool, before: Iterable[Piece] = ()) -> None:
        """Refuses a long text that, by even samples, is over the limit by half. Clients retry those."""
        if counting or len(text) < max(_SAMPLED, self.max_tokens):
            return
        sample = "".join(text[at : at + 256] for at in range(0, len(text), len(text) // 100))
        if (tokens := len(self.encoder.tokens(sample)) * len(text) // len(sample)) > 1.5 * self.max_tokens:
            raise TooLong(len(flatten(before)) + tokens, self.max_tokens)

    def _checked(self, text: str) -> str:
        """Refuses, without encoding it, a text that can't fit at any rate of compression seen in practice."""
        if len(text) > 32 * self.max_tokens:
            raise TooLong(len(text) // 4, self.max_tokens)
        return text


def _found_once(find: Callable[[], dict[Hashable, Span]]) -> Callable[[Hashable], Span | None]:
    @cache
    def spans() -> dict[Hashable, Span]:
        try:
            return find()
        except RequestError:
            return {}

    return lambda key: spans().get(key)


def _is_same(old: Script, new: Script) -> bool:
    """By identity, since equal dicts may hold their keys in another order."""
    parts = [(*one.system, *one.history, *one.tools) for one in (old, new)]
    is_made_alike = (old.notes, old.now, repr(old.options)) == (new.notes, new.now, repr(new.options))
    return is_made_alike and len(parts[0]) == len(parts[1]) and all(map(operator.is_, *parts))
