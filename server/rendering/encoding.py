"""Text to tokens, a piece at a time, so that a turn encodes only what is new.

A piece starts at one of the template's control tokens. The tokenizer splits there anyway, so the
pieces' tokens add up to those of the whole text.
"""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple
from weakref import WeakValueDictionary

from warmline.server.memory import Charge, Meter
from warmline.server.rendering.codec import BREAK, Codec, TokenCodec, any_of, defused
from warmline.server.rendering.probe import Traits
from warmline.server.rendering.script import Note
from warmline.server.turn import Image, Message, Tool, Turn


class Unplannable(Exception):
    """Only vLLM can turn this request into a prompt. The text is the place of the cause."""


class TokenSpan(NamedTuple):
    """A piece without its text, which the inspector keeps."""

    tokens: "array[int]"
    generated: str = ""  # as in `Piece`
    size: int = 0  # characters that the renderer wrote for them


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Piece:
    """Part of a prompt, as text and as tokens."""

    text: str
    tokens: "array[int]"
    charge: Charge
    span: TokenSpan
    generated: str = ""  # the place of a reply whose own tokens stand here in place of the template's
    image: Image | None = None  # whose tokens it begins with, in place of a placeholder


class Encoder:
    """The tokenizer, with a cache of the pieces that are in use."""

    def __init__(self, codec: Codec, traits: Traits, meter: Meter) -> None:
        self._codec, self._meter = codec, meter
        self._pieces: WeakValueDictionary[tuple[str, ...], Piece] = WeakValueDictionary()
        unstable = {one.text for one in self._codec.controls.values() if one.depends_on_context}
        self._starts = any_of(traits.frames - unstable)
        self._image_marks = any_of(traits.image_marks)
        is_safe = isinstance(self._codec, TokenCodec)  # its renderer never makes a control token of text
        self._frames = any_of(() if is_safe else traits.frames)
        self._frames_and_tags = any_of(() if is_safe else traits.frames | traits.tags)

    def tokens(self, text: str) -> list[int]:
        return self._codec.encode(text)

    def count(self, text: str) -> int:
        return len(self.tokens(text))

    def decode(self, tokens: Sequence[int]) -> str:
        return self._codec.decode(tokens)

    def reuse(self, text: str, earlier: Sequence[Piece], position: int) -> tuple[list[Piece], int]:
        """The pieces of an earlier prompt that `text` has from `position` on, and where they end."""
        pieces = []
        for piece in earlier:
            end = position + len(piece.text)
            if not text.startswith(piece.text, position) or not (
                end == len(text) or self._starts.match(text, end)
            ):
                break
            pieces.append(piece)
            position = end
        return pieces, position

    def split(self, text: str) -> list[str]:
        cuts = [0, *(match.start() for match in self._starts.finditer(text)), len(text)]
        return [text[start:end] for start, end in pairwise(cuts) if start < end]

    def encode(self, tenant: str, text: str) -> list[Piece]:
        return self.pieces(tenant, self.split(text))

    def pieces(self, tenant: str, texts: Iterable[str]) -> list[Piece]:
        pieces = []
        for own in filter(None, texts):
            piece = self._pieces.get((tenant, own)) or self.piece(own, self.tokens(own))
            pieces.append(self._pieces.setdefault((tenant, own), piece))
        return pieces

    def piece(self, text: str, tokens: Iterable[int], generated: str = "") -> Piece:
        packed = array("I", tokens)
        charge = Charge(self._meter, 500 + text.__sizeof__() + 4 * len(packed))
        return Piece(
            text, packed, charge, TokenSpan(packed, generated, len(text.replace(BREAK, ""))), generated
        )

    def with_images(self, turn: Turn, pieces: list[Piece]) -> list[Piece]:
        """Each placeholder gives way to its image's tokens, as vLLM will do it."""
        if not (
            images := turn.images and [turn.images[url] for message in turn.history for url in message.urls]
        ):
            return pieces
        placeholder = images[0].placeholder
        places = [at for at, piece in enumerate(pieces) if piece.image or piece.tokens[0] == placeholder]
        if len(places) != len(images):
            raise Unplannable("images")
        pieces = list(pieces)
        for at, image in zip(places, images, strict=True):
            old, key = pieces[at], (turn.tenant, pieces[at].text, image.key)
            if not (new := self._pieces.get(key)):
                rest = old.tokens[len(old.image.tokens) if old.image else 1 :]
                new = self._pieces[key] = replace(self.piece(old.text, [*image.tokens, *rest]), image=image)
            pieces[at] = new
        return pieces

    def has_placeholder(self, text: str) -> bool:
        return bool(self._image_marks.search(text))

    def next_start(self, text: str, position: int) -> int | None:
        """Where a piece begins, if only white space lies between."""
        match = self._starts.search(text, position)
        return match.start() if match and not text[position : match.start()].strip() else None

    def offset(self, pieces: Sequence[Piece], position: int) -> int:
        """About how many tokens precede a place of a `Span`."""
        tokens = 0
        for piece in pieces:
            text, tokens = piece.text.replace(BREAK, ""), tokens + len(piece.tokens)
            if position <= len(text):
                return tokens - min(len(self.tokens(text[position:])), len(piece.tokens))
            position -= len(text)
        return tokens

    def note_as_text(self, note: Note) -> Note:
        return replace(note, text=defused(note.text, self._frames_and_tags if note.joins else self._frames))

    def as_text(self, message: Message) -> Message:
        """The message with its control tokens defused; the same object if it has none."""
        strictest = self._frames_and_tags
        markers = strictest if message.role == "tool" else self._frames
        parts, reasoning = defused(message.parts, markers), defused(message.reasoning, markers)
        calls = tuple(
            replace(call, name=defused(call.name, markers), arguments=defused(call.arguments, strictest))
            for call in message.calls
        )
        media = tuple(
            one | {"text": defused(one["text"], markers)} if "text" in one else one for one in message.media
        )
        safe = parts, reasoning, calls, defused(message.name, markers), media
        if safe == (message.parts, message.reasoning, message.calls, message.name, message.media):
            return message
        return replace(message, parts=parts, reasoning=reasoning, calls=calls, name=safe[3], media=media)

    def tool_as_text(self, tool: Tool) -> Tool:
        texts = (tool.description, tool.parameters)
        description, parameters = safe = defused(texts, self._frames)
        return tool if safe == texts else replace(tool, description=description, parameters=parameters)


def flatten(pieces: Iterable[Piece]) -> "array[int]":
    return array("I", b"".join([piece.tokens for piece in pieces]))


def images_in(pieces: Sequence[Piece]) -> list[tuple[int, Image]]:
    """Each, after how many tokens."""
    offsets = accumulate((len(piece.tokens) for piece in pieces), initial=0)
    return [(offset, piece.image) for offset, piece in zip(offsets, pieces, strict=False) if piece.image]
