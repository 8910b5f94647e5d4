"""Text to tokens, a piece at a time, so that a turn encodes only what is new.

A piece starts at one of the template's control tokens. The tokenizer splits there anyway, so the
pieces' tokens add up to those of the whole text.
"""

import re
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import Any
from weakref import WeakValueDictionary

from tokenizers import Tokenizer

from warmline.server.planner.memory import Charge, Meter
from warmline.server.planner.probe import Traits
from warmline.server.turn import Message, Tool

# Two Unicode noncharacters. Inside a control token's spelling they make us encode it as plain text.
_BREAK = "\ufdd0\ufdd1"


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Piece:
    """Part of a prompt, as text and as tokens."""

    text: str
    tokens: "array[int]"
    charge: Charge
    generated: str = ""  # the place of a reply whose own tokens stand here in place of the template's


class Encoder:
    """The tokenizer, with a cache of the pieces that are in use."""

    def __init__(self, tokenizer: Any, traits: Traits, meter: Meter) -> None:
        self._backend = _own_backend(tokenizer)
        self._meter = meter
        self._pieces: WeakValueDictionary[tuple[str, str], Piece] = WeakValueDictionary()
        # A token that swallows white space or is matched after normalising depends on what precedes it.
        added = self._backend.get_added_tokens_decoder().values()
        shifty = {
            token.content
            for token in added
            if token.lstrip or token.single_word or (token.normalized and self._backend.normalizer)
        }
        self._starts = _any_of(traits.frames - shifty)
        self._ends = _any_of(traits.ends)
        self._frames = _any_of(traits.frames)
        self._frames_and_tags = _any_of(traits.frames | traits.tags)

    def tokens(self, text: str) -> list[int]:
        batch = self._backend.encode_batch_fast(text.split(_BREAK), add_special_tokens=False)
        return [token for encoding in batch for token in encoding.ids]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._backend.decode(list(tokens), skip_special_tokens=False))

    def reuse(self, text: str, earlier: Sequence[Piece]) -> tuple[list[Piece], int]:
        """The pieces of an earlier prompt with which `text` begins, and the characters that they cover."""
        pieces, position = [], 0
        for piece in earlier:
            end = position + len(piece.text)
            if not text.startswith(piece.text, position) or not (
                end == len(text) or self._starts.match(text, end)
            ):
                break
            pieces.append(piece)
            position = end
        return pieces, position

    def encode(self, tenant: str, text: str) -> list[Piece]:
        cuts = [0, *(match.start() for match in self._starts.finditer(text)), len(text)]
        pieces = []
        for start, end in pairwise(cuts):
            if start < end:
                own = text[start:end]
                piece = self._pieces.get((tenant, own)) or self.piece(own, self.tokens(own))
                pieces.append(self._pieces.setdefault((tenant, own), piece))
        return pieces

    def piece(self, text: str, tokens: Iterable[int], generated: str = "") -> Piece:
        packed = array("I", tokens)
        return Piece(text, packed, Charge(self._meter, 400 + text.__sizeof__() + 4 * len(packed)), generated)

    def reply_end(self, text: str, start: int) -> int | None:
        match = self._ends.search(text, start)
        return match.start() if match else None

    def as_text(self, message: Message) -> Message:
        """The message with its control tokens defused; the same object if it has none."""
        strictest = self._frames_and_tags
        markers = strictest if message.role == "tool" else self._frames
        parts, reasoning = _defuse(message.parts, markers), _defuse(message.reasoning, markers)
        calls = tuple(
            replace(call, name=_defuse(call.name, markers), arguments=_defuse(call.arguments, strictest))
            for call in message.calls
        )
        name = _defuse(message.name, markers)
        if (parts, reasoning, calls, name) == (message.parts, message.reasoning, message.calls, message.name):
            return message
        return replace(message, parts=parts, reasoning=reasoning, calls=calls, name=name)

    def tool_as_text(self, tool: Tool) -> Tool:
        texts = (tool.description, tool.parameters)
        description, parameters = safe = _defuse(texts, self._frames)
        return tool if safe == texts else replace(tool, description=description, parameters=parameters)


@cache
def _own_backend(tokenizer: Any) -> Tokenizer:
    """A copy, since vLLM changes the settings of its own from call to call."""
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_padding()
    backend.no_truncation()
    return backend


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _defuse(value: Any, markers: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return markers.sub(lambda match: match[0][0] + _BREAK + match[0][1:], value)
    if isinstance(value, dict):
        return {_defuse(key, markers): _defuse(item, markers) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_defuse(item, markers) for item in value)
    return value


def flatten(pieces: Iterable[Piece]) -> "array[int]":
    tokens = array("I")
    for piece in pieces:
        tokens += piece.tokens
    return tokens
