"""Lifts changing text out of a request, so that it can be shown once, near the prompt's end."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice

from warmline.server.config import compiled
from warmline.server.planner.diff import units_of
from warmline.server.planner.parts import EMPTIED, may_change, text_of, with_parts
from warmline.server.planner.places import HEAD, LATEST, Place
from warmline.server.turn import Message

_MAX_MATCHES = 256  # of one pattern in one message; each search is linear, but may read to the end
_MAX_BACK = 4  # user messages in which the latest copy of a block is looked for


@dataclass(frozen=True)
class Floating:
    """Text that was lifted, and the place of its newest message."""

    text: str = ""
    where: str = ""


@dataclass(frozen=True)
class Lifted:
    """A request without its changing text."""

    system: tuple[Message, ...]
    history: tuple[Message, ...]
    changed: frozenset[int]  # the history's messages that lost some
    from_head: Floating
    from_history: Floating
    places: frozenset[Place]  # that were looked for


def lift(
    system: tuple[Message, ...],
    history: tuple[Message, ...],
    places: Collection[Place],
    patterns: Sequence[str],
) -> Lifted:
    """`places` were learned, and `patterns` were declared."""
    own = [place for place in places if place.message == HEAD]
    rest, texts = _without(system, own, patterns)
    from_head = Floating("\n\n".join(texts), system[0].where if texts else "")

    messages, lifted = list(history), dict[int, list[str]]()
    for at, own in sorted(_by_message(history, places, bool(patterns)).items()):
        (message,), texts = _without(history[at : at + 1], own, patterns)
        # A question stays a question, however often it changes.
        is_alone = not any(
            one.role == "user" for one in history[max(at - 1, 0) : at] + history[at + 1 : at + 2]
        )
        if texts and not (message.text == EMPTIED and message.role == "user" and is_alone):
            messages[at], lifted[at] = message, texts
    once = dict.fromkeys(text for texts in lifted.values() for text in texts)
    from_history = Floating("\n\n".join(once), history[max(lifted)].where if lifted else "")
    return Lifted(rest, tuple(messages), frozenset(lifted), from_head, from_history, frozenset(places))


def _by_message(
    history: Sequence[Message], places: Collection[Place], in_all: bool
) -> Mapping[int, list[Place]]:
    if not (in_all or any(place.message != HEAD for place in places)):
        return {}
    indices = [at for at, message in enumerate(history) if may_change(message)]
    found: dict[int, list[Place]] = {at: [] for at in indices if in_all}
    for place in places:
        at = place.message
        if at == LATEST:
            recent = reversed(indices[-_MAX_BACK:])
            at = next((one for one in recent if place.find(units_of(text_of([history[one]])))), at)
        if at in indices:
            found.setdefault(at, []).append(place)
    return found


def _without(
    messages: tuple[Message, ...], places: Sequence[Place], patterns: Sequence[str]
) -> tuple[tuple[Message, ...], list[str]]:
    """The messages that are left, and the texts that were cut."""
    text = text_of(messages) if places or patterns else ""
    if not (spans := list(_spans(text, places, patterns))):
        return messages, []
    starts = accumulate((len(part) + 2 for message in messages for part in message.parts), initial=0)
    left = []
    for message in messages:
        parts = [_cut(part, next(starts), spans) for part in message.parts]
        left.append(message if tuple(parts) == message.parts else with_parts(message, parts))
    return tuple(left), [text[start:end] for start, end in spans]


def _spans(text: str, places: Sequence[Place], patterns: Sequence[str]) -> Iterator[tuple[int, int]]:
    """A match takes its whole sentences along, since a bare value says nothing."""
    matches = sorted(
        match.span(pattern.groupindex.get("volatile", 0))
        for pattern in map(compiled, patterns)
        for match in islice(pattern.finditer(text), _MAX_MATCHES)
    )
    units = units_of(text) if places or matches else []
    chosen = {at for place in places for at in place.find(units)}
    for start, end in matches:
        first = bisect_right(units, start, key=lambda unit: unit.end)
        chosen.update(
            range(first, bisect_left(units, end, key=lambda unit: unit.start)) if start < end else ()
        )
    firsts = sorted(at for at in chosen if at - 1 not in chosen)
    lasts = sorted(at for at in chosen if at + 1 not in chosen)
    return ((units[first].start, units[last].end) for first, last in zip(firsts, lasts, strict=True))


def _cut(part: str, offset: int, spans: Sequence[tuple[int, int]]) -> str:
    """Of the white space on the two sides of a cut, the wider stays."""
    for start, end in reversed(spans):
        if start < offset + len(part) and end > offset:
            before, after = part[: max(start - offset, 0)], part[end - offset :]
            left, right = before.rstrip(), after.lstrip()
            gap = max(after[: len(after) - len(right)], before[len(left) :], key=lambda gap: gap.count("\n"))
            part = f"{left}{gap}{right}" if left and right else left or right
    return part
