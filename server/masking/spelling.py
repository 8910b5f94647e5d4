"""The little language of a call format's texts, as a grammar and as a regex.

`~` is a little white space or none. The constants and `either` stand for what they say.
"""

import re

from warmline.kernels.syntax import Alt, Grammar, Regex, Seq

GAP: Grammar = Regex(r" ?|\n{1,2}[ \t]{0,24}")
NAME, NUMBER, SHORT_ID = "\x01", "\x02", "\x03"  # the called tool's name again; a count; a call's id
_HOLES = {NUMBER: "[0-9]{1,6}", SHORT_ID: "[A-Za-z0-9]{9}"}
_OPEN, _OR, _CLOSE = "\x04", "\x05", "\x06"
_SPECIAL = re.compile(f"({_OPEN}.*?{_CLOSE}|[~{NAME}{NUMBER}{SHORT_ID}])", re.DOTALL)


def either(*texts: str) -> str:
    """They can't be nested."""
    return _OPEN + _OR.join(texts) + _CLOSE


def spaced(text: str, name: str = "") -> Grammar:
    def grammar(part: str) -> Grammar:
        if part.startswith(_OPEN):
            return Alt(*(spaced(way, name) for way in part[1:-1].split(_OR)))
        return Regex(_HOLES[part]) if part in _HOLES else {"~": GAP, NAME: name}.get(part, part)

    parts = [grammar(part) for part in _SPECIAL.split(text) if part]
    return parts[0] if len(parts) == 1 else Seq(*parts)


def spaced_regex(text: str) -> str:
    """For `NAME` it refers to a group called `name`."""

    def regex(part: str) -> str:
        if part.startswith(_OPEN):
            return f"(?:{'|'.join(map(spaced_regex, part[1:-1].split(_OR)))})"
        return (_HOLES | {"~": r"\s*", NAME: "(?P=name)"}).get(part) or re.escape(part)

    return "".join(map(regex, _SPECIAL.split(text)))


def unfinished(text: str, *words: str) -> int:
    """Where in `text` one of the words may be beginning; else its length."""
    first = len(text)
    for word in filter(None, words):  # this runs for every token
        at = text.find(word[0], max(len(text) - len(word), 0))
        while at >= 0 and not word.startswith(text[at:]):
            at = text.find(word[0], at + 1)
        first = first if at < 0 else min(first, at)
    return first
