"""Tells a value that changed inside a line, such as a clock or a counter, from a rewritten instruction."""

import re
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
