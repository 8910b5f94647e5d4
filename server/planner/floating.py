"""Lifts changing text out of a request, so that it can be shown once, near the prompt's end."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice

from warmline.server.config import compiled
from warmline.server.planner.diff import units_of
from warmline.server.planner.places import Place
from warmline.server.rendering.parts import EMPTIED, text_of, with_parts
from warmline.server.turn import Message

_MAX_MATCHES = 256  # of one pattern in one message; each search is linear, but may read to the end
_SEARCHED = 4  # user messages at each end of a history, in which a place is looked for


@dataclass(frozen=True)
class Floating:
    """Text that was lifted out of its place."""

    text: str = ""
    where: str = ""  # its newest message
    position: int = 0  # once it is shown, the messages that precede it


@dataclass(frozen=True)
class Rest:
    """A request without its changing text."""

    system: tuple[Message, ...]
    history: tuple[Message, ...]
    floating: Mapping[bool, Floating]  # True is the head's, and False the history's
    places: frozenset[Place]  # that were looked for


def lift(
    system: tuple[Message, ...],
    history: tuple[Message, ...],
    places: Collection[Place],
    patterns: Sequence[str],
) -> Rest:
    """`places` were learned, and `patterns` were declared."""
    rest, texts = _without(system, [place for place in places if place.in_head], patterns)
    from_head = Floating("\n\n".join(texts), system[0].where if texts else "")

    messages, lifted = list(history), dict[int, list[str]]()
    own = [place for place in places if not place.in_head]
    for at, found in sorted(_by_message(history, own, bool(patterns)).items()):
        (message,), texts = _without(history[at : at + 1], found, patterns)
        # A question stays a question, however often it changes.
        is_alone = not any(
            one.role == "user" for one in history[max(at - 1, 0) : at] + history[at + 1 : at + 2]
        )
        if texts and not (message.text == EMPTIED and message.role == "user" and is_alone):
            messages[at], lifted[at] = message, texts
    once = dict.fromkeys(text for texts in lifted.values() for text in texts)
    from_history = Floating("\n\n".join(once), history[max(lifted)].where if lifted else "")
    return Rest(rest, tuple(messages), {True: from_head, False: from_history}, frozenset(places))


def _by_message(history: Sequence[Message], places: Sequence[Place], in_all: bool) -> dict[int, list[Place]]:
    indices = [at for at, message in enumerate(history) if message.may_change] if in_all or places else []
    found: dict[int, list[Place]] = {at: [] for at in indices if in_all}
    for at in sorted({*indices[:_SEARCHED], *indices[-_SEARCHED:]}, reverse=True):
        units = units_of(text_of([history[at]])) if places else []
        if own := [place for place in places if place.find(units)]:
            found[at], places = own, [place for place in places if place not in own]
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
