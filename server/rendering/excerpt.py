"""A long history without its middle, so that a turn renders little more than what is new in it.

A step is a reply, with all that follows it up to the next. A template looks back at the first messages, at
the last question and at a message's neighbours, so an excerpt has those steps:

    S  U  A R  ...  A U  ...  A R  A R | A R
       first        question  two more | new

The earlier prompt and the new one are both rendered in this way, and where the two part, the earlier prompt's
own text gives way. A template that looks further, say to number the calls, fails `is_exact` and is never
given an excerpt.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle, islice, zip_longest

from rapidfuzz.distance import Prefix

from warmline.kernels.lazy import cached_property
from warmline.server.changes import Change, ChangeKind
from warmline.server.rendering.script import Note, Script
from warmline.server.rendering.spans import Span
from warmline.server.turn import Call, Message, RequestError, Tool, begins_reply

_OVERHEAD = 8  # what a second rendering of the head is taken to cost, in messages
_SAMPLE_STEPS = 60


@dataclass(frozen=True)
class Excerpt:
    """The messages that stand for a history, by their indices."""

    indices: tuple[int, ...]
    gaps: range  # from the first message that is left out to the last

    @classmethod
    def between(cls, old: Script, new: Script, tags: Collection[str] = ()) -> "Excerpt | None":
        """`new` begins with the history of `old`. None if it would save nothing, or might be wrong."""
        history, pairs = new.history, zip_longest(old.notes, new.notes)
        noted = [note.position for pair in pairs if pair[0] != pair[1] for note in pair if note]
        changed = min([len(old.history), *noted])

        def starts(before: int) -> Iterator[int]:
            return (at for at in range(before - 1, 0, -1) if begins_reply(history, at))

        def asks(message: Message) -> bool:
            """To a template, a user's message that is wrapped like a result is a result."""
            return message.role == "user" and not message.text.lstrip().startswith(tuple(tags))

        question = next((at for at in reversed(range(changed)) if asks(history[at])), 0)
        tail, asked = next(islice(starts(changed), 1, None), 0), next(starts(question), 0)
        if not all(one.calls or one.role == "tool" for one in history[changed:]):
            tail = min(tail, asked)  # the loop is over, and a template may now drop its reasoning
        made = {call.id for one in history[tail:] for call in one.calls}
        if any(one.media or (one.role == "tool" and one.call_id not in made) for one in history[changed:]):
            return None
        first, answered = (_step_after(history, at) for at in (_step_after(history, 0), question))
        indices = sorted({*range(first), *range(asked, answered), *range(tail, len(history))})
        if len(history) <= 2 * len(indices) + _OVERHEAD:
            return None
        return cls(tuple(indices), range(first, tail))

    @cached_property
    def _places(self) -> dict[int, int]:
        """Where a note stands in the excerpt, by its position in the history."""
        return {0: 0} | {at + 1: place for place, at in enumerate(self.indices, 1)}

    def of(self, script: Script) -> Script:
        history = tuple(script.history[at] for at in self.indices if at < len(script.history))
        notes = (one for one in script.notes if one.position in self._places)
        return replace(
            script,
            history=history,
            notes=tuple(replace(one, position=self._places[one.position]) for one in notes),
        )

    def key(self, script: Script, key: tuple[str, int | str]) -> tuple[Hashable, bool] | None:
        """A span's key in the excerpt, and whether it follows the gaps. None if it is among them."""
        kind, at = key
        if kind == "history" and isinstance(at, int):
            return None if at in self.gaps else ((kind, self._places[at + 1] - 1), at >= self.gaps.stop)
        if kind == "note" and isinstance(at, int):
            position = script.notes[at].position
            number = sum(one.position in self._places for one in script.notes[:at])
            return None if position - 1 in self.gaps else ((kind, number), position > self.gaps.stop)
        return (key, False) if kind == "system" else None


def _step_after(history: Sequence[Message], start: int) -> int:
    return next((at for at in range(start + 1, len(history)) if begins_reply(history, at)), len(history))


def joint(old: str, new: str, backwards: Iterator[str]) -> tuple[int, int] | None:
    """How many of the earlier prompt's last pieces give way, and from where `new` takes their place.

    `old` and `new` are the excerpts' texts. None if `old` doesn't end as that prompt does.
    """
    end, shared = len(old), Prefix.similarity(old, new)
    for dropped, piece in enumerate(backwards, 1):
        if not old.endswith(piece, 0, end):
            return None
        if (end := end - len(piece)) < shared:
            return dropped, end
    return None


def shifted(span: Span | None, by: int) -> Span | None:
    return span and Span(span.start + by, span.end + by)


def is_exact(like: Script, render: Callable[[Script], str], split: Callable[[str], list[str]]) -> bool:
    """Whether excerpts give the template's own text, in a long conversation with steps of every kind.

    It has the options of `like`, and tools if that has.
    """
    tool = Tool("probe", "A tool.", {"type": "object", "properties": {"key": {"type": "string"}}})
    system, tools = (Message("system", ("Instructions.",)),) * bool(like.system), (tool,) * bool(like.tools)
    script = replace(like, system=system, tools=tools, history=(Message("user", ("A task.",)),), notes=())
    kinds = []
    for kind in _KINDS:
        with suppress(RequestError):
            render(_with_step(script, kind))
            kinds.append(kind)
    for kind in islice(cycle(kinds), _SAMPLE_STEPS):
        script = _with_step(script, kind)
    try:
        text = render(script)
        for kind in kinds:
            following = _with_step(script, kind)
            earlier, text = split(text), render(following)
            if excerpt := Excerpt.between(script, following):
                old, new = (render(excerpt.of(one)) for one in (script, following))
                found = joint(old, new, reversed(earlier))
                if found and "".join(earlier[: -found[0]]) + new[found[1] :] != text:
                    return False
            script = following
    except RequestError:
        return False
    return bool(kinds)


# A step's calls, and what else it has. A loop is long enough to have a middle, and the turns are several.
_KINDS = (
    (0, "text"),
    (0, "text reasoning"),
    (1, "reasoning"),
    (1, ""),
    (2, "text reasoning"),
    (1, "note"),
    (1, "reasoning"),
    (1, "text"),
    (1, "reasoning note"),
    (1, "reasoning question"),
    (1, "reasoning"),
    (0, "text reasoning note"),
)


def _with_step(script: Script, kind: tuple[int, str]) -> Script:
    (count, has), number = kind, len(script.history)
    calls = tuple(Call(f"id{number:05}{at:02}", "probe", {"key": str(number)}) for at in range(count))
    reply = Message("assistant", (f"Reply {number}.",) * ("text" in has), calls=calls)
    step = [replace(reply, reasoning=f"Thought {number}." if "reasoning" in has else "")]
    step += [Message("tool", (f"Result {one.id}. " * 200,), call_id=one.id) for one in calls]
    step += [Message("user", (f"Question {number}.",))] * (not calls or "question" in has)
    note = Note(number + len(step), f"Note {number}.", Change(ChangeKind.VALUE_APPENDED, ""))
    return replace(script, history=(*script.history, *step), notes=script.notes + (note,) * ("note" in has))
