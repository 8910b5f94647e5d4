"""Only for programs that were written when a change had to be a number or a date. See `revision.py`."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cache

from babel import Locale

_LANGUAGES = (
    "ar bg bn ca cs da de el en es fa fi fr he hi hr hu id it ja ko ms nb nl pl pt ro ru sk sr sv sw ta th "
    "tr uk ur vi zh zh_Hant"
)
# Words of scripts with spaces; in the others, a name may touch the text around it.
_LETTER = r"[^\W\d_\u0e00-\u0e7f\u2e80-\ud7ff]"
_NUMBERED = r"(?<![0-9A-Za-z])(?:[A-Za-z]{1,32}[-_]){0,4}[A-Za-z]*\d[\dA-Za-z]*(?:[-_][\dA-Za-z]+)*"
_CLOCK = r"(?<!\d)[0-2]?\d ?[:h时時點点시] ?[0-5]\d(?:[:分분] ?[0-6]\d(?:[.,]\d{1,9})?)?(?!\d)"
_SLOT = "\0"
_CONTEXT, _MAX_COMPARED = 80, 200_000  # characters


@cache
def _calendar() -> tuple[str, str]:
    """Patterns for the names of days, months and halves of the day: the full ones, and all."""
    full, short = set(), {"am", "pm"}
    for locale in map(Locale.parse, _LANGUAGES.split()):
        for widths in (*locale.days.values(), *locale.months.values()):
            full |= {name.lower() for name in widths["wide"].values()}
            short |= {name.lower().rstrip(".") for name in widths["abbreviated"].values()}
        for names in locale.day_periods["format"].values():
            short |= {names[half].lower() for half in ("am", "pm") if half in names}

    def pattern(names: set[str]) -> str:
        by_initial: dict[str, list[str]] = {}
        for name in sorted(names, key=len, reverse=True):
            if len(name) > 1 and not re.search(r"\d", name):
                by_initial.setdefault(name[0], []).append(re.escape(name[1:]))
        words = "|".join(f"{re.escape(first)}(?:{'|'.join(rests)})" for first, rests in by_initial.items())
        return f"(?<!{_LETTER})(?i:{words})(?!{_LETTER})"

    return pattern({name for name in full if len(name) > 3 or not name.isascii()}), pattern(full | short)


@cache
def _patterns() -> tuple[re.Pattern[str], re.Pattern[str], re.Pattern[str]]:
    full, names = _calendar()
    # "May" and "Sat" are also ordinary words, so a short name counts only beside a number.
    beside_number = (
        rf"{names}(?=[.,\s]{{0,3}}(?:{names}[.,\s]{{0,3}})?\d)|(?:(?<=\d)|(?<=\d.)|(?<=\d..)){names}"
    )
    value = re.compile(f"{beside_number}|{full}|{_NUMBERED}")
    atom = rf"(?:{_CLOCK}|(?<!\d)(?:(?:19|20)\d\d|\d\d?(?:st|nd|rd|th)?)(?!\d)|{names})"
    run = re.compile(rf"{atom}(?:\W{{0,3}}(?:\w{{1,3}}?\W{{0,3}})??{atom})*")
    dated = re.compile(rf"{_CLOCK}|{full}|\d{{4}}\D{{1,3}}\d|\d\D{{1,3}}\d{{4}}|{beside_number}")
    return value, run, dated


def warm_up() -> None:
    """Load the calendars now, not in the first request that needs them."""
    _patterns()


def values(line: str) -> list[re.Match[str]]:
    return list(_patterns()[0].finditer(line))


def skeleton(line: str) -> str:
    """The line without its values: words that hold a digit, and the names of days and months."""
    return _patterns()[0].sub(_SLOT, line)


def timeless(line: str) -> str:
    """The line without its dates and times. Other numbers stay."""
    _, run, dated = _patterns()
    return run.sub(lambda match: _SLOT if dated.search(match[0]) else match[0], line)


@dataclass(frozen=True)
class Amendment:
    """A change to the instructions that withdraws nothing."""

    replaced: tuple[str, ...]  # what to say of each line with a new value
    added: tuple[tuple[str, str], ...]  # the line that it follows, and the new text
    temporal: bool  # only dates and times were replaced


def amendment(old: str, new: str) -> Amendment | None:
    """None unless every old line is still there, in order, with at most its values changed."""
    before, after = ([line for line in text.splitlines() if line.strip()] for text in (old, new))
    gone, come = Counter(before) - Counter(after), Counter(after) - Counter(before)
    if sum(map(len, gone)) + (sum(map(len, come)) if gone else 0) > _MAX_COMPARED:
        return None
    shapes = {line: skeleton(line) for line in (*gone, *come)} if gone else {}
    replaced: list[str] = []
    added: list[tuple[str, list[str]]] = []
    temporal, matched, above, adding = True, 0, "", False
    for line in after:
        expected = before[matched] if matched < len(before) else ""
        revalued = expected in gone and line in come and shapes[line] == shapes[expected]
        if line != expected and not revalued:
            if not adding:
                added.append((above, []))
            added[-1][1].append(line)
            adding = True
            continue
        if line != expected:
            is_time = timeless(expected) == timeless(line)
            # A bare value says nothing without the line above it.
            label = f"{above}\n" if above and _is_bare(shapes[line]) else ""
            replaced.append(label + _replacement(expected, line, is_time))
            temporal &= is_time
        matched, above, adding = matched + 1, line.strip()[-_CONTEXT:], False
    if matched < len(before):
        return None
    return Amendment(tuple(replaced), tuple((anchor, "\n".join(run)) for anchor, run in added), temporal)


def _is_bare(shape: str) -> bool:
    return not any(character.isalpha() for character in shape)


def _replacement(old: str, new: str, is_time: bool) -> str:
    """A later time speaks for itself. Any other value has to withdraw the old one."""
    if len(new) <= 4 * _CONTEXT:
        return new.strip() if is_time else f'"{old.strip()}" has changed to "{new.strip()}".'
    windows: list[list[int]] = []
    for before, after in zip(values(old), values(new), strict=False):
        if before[0] != after[0]:
            if not windows or after.start() - _CONTEXT > windows[-1][1]:
                windows.append([max(after.start() - _CONTEXT, 0), 0])
            windows[-1][1] = after.end() + _CONTEXT
    return "\n".join(f"Your instructions now read: ... {new[start:end]} ..." for start, end in windows)
