"""Text as FTS5 indexes it, and a question as an FTS5 query. The first is part of the workspace's format."""

import unicodedata
from collections.abc import Iterator
from itertools import islice, pairwise

import regex

_PASSAGE = 800  # characters
_MOST_TERMS = 64
# FTS5 would take a whole sentence of these scripts for one word, so each character is made a word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_CHARACTER = regex.compile(f"[{_UNSPACED}]")
_WORD = regex.compile(rf"(?V1)([{_UNSPACED}]+)|[\w--[{_UNSPACED}]]+")
_HUMP = regex.compile(r"(?<=\p{Ll})(?=\p{Lu})|(?<=\p{Lu})(?=\p{Lu}\p{Ll})")


def passages(text: str) -> Iterator[tuple[int, int]]:
    """Where each starts and stops: at a paragraph's end if it can, else at a line's or a word's."""
    start = 0
    while start < len(text):
        stop = start + _PASSAGE
        if stop < len(text):
            ends = (text.rfind(gap, start + _PASSAGE // 2, stop) for gap in ("\n\n", "\n", "。", " "))
            stop = next((end + 1 for end in ends if end >= 0), stop)
        yield start, stop
        start = stop


def indexed(text: str) -> str:
    """`getUser` is found by its whole and by its parts."""
    text = unicodedata.normalize("NFKC", text)
    parts = (_HUMP.sub(" ", word[0]) for word in _WORD.finditer(text) if _HUMP.search(word[0]))
    return " ".join([_CHARACTER.sub(r" \g<0> ", text), *parts])


def query(question: str) -> str:
    """Any of its words, each quoted, so that none is read as an operator. Empty if it has none."""
    terms = islice(_terms(unicodedata.normalize("NFKC", question)), _MOST_TERMS)
    return " OR ".join(f'"{term}"' for term in dict.fromkeys(terms))


def _terms(question: str) -> Iterator[str]:
    for word in _WORD.finditer(question):
        if word[1] and len(word[1]) > 1:
            yield from map(" ".join, pairwise(word[1]))
        else:
            yield from (word[0], _HUMP.sub(" ", word[0]))
