"""A tokenizer's tokens as a lazy trie, walked through lexemes with NumPy."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from warmline.kernels.lazy import cached_property
from warmline.kernels.lexeme import DEAD, Lexeme

Row = NDArray[np.int32]  # bit i of word w allows token 32 * w + i, as in vLLM's bitmask
Tokens = list[int] | Row  # a few ids, or many as a row
Ints = NDArray[np.int32]

_FEW = 64
_FEW_BYTES = 32
_SPLITS = 64  # that a node keeps
_END = 256  # follows each token in the flat buffer


class Vocabulary:
    """A model's tokens as bytes, in a trie."""

    def __init__(self, tokens: Sequence[bytes]) -> None:
        """`tokens[i]` is the text of token i. An empty one is never allowed by a grammar."""
        self.tokens = tokens
        self.words = -(-len(tokens) // 32)
        lengths = np.array([len(token) for token in tokens], np.int32)
        self.longest = int(lengths.max())
        ends = np.cumsum(lengths + 1, dtype=np.int32) - 1
        self.starts = ends - lengths
        self.flat = np.frombuffer(b"\0".join(tokens) + b"\0", np.uint8).astype(np.int16)
        self.flat[ends] = _END
        ids = np.flatnonzero(lengths).astype(np.int32)
        self.root = Suffixes(self, ids, self.starts[ids])

    @classmethod
    def from_tokenizer(cls, tokenizer: Any, size: int, markers: Collection[str] = ()) -> Self:
        return cls(cls.bytes_of(tokenizer, size, markers))

    @staticmethod
    def bytes_of(tokenizer: Any, size: int, markers: Collection[str] = ()) -> list[bytes]:
        """Each token's. Control tokens have none, unless their text is in one of `markers`."""
        if hasattr(tokenizer, "is_tekken"):  # Mistral's own
            controls = dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=True))
        else:
            controls = {
                token: one.content for token, one in tokenizer.added_tokens_decoder.items() if one.special
            }
        tokens = _spelled(tokenizer, size)
        for token, text in controls.items():
            if token < len(tokens):
                tokens[token] = text.encode() if any(text in marker for marker in markers) else b""
        return tokens + [b""] * (size - len(tokens))

    def pack(self, sets: Sequence[Tokens]) -> Row:
        row = np.zeros(self.words, np.int32)
        few: list[int] = []
        for tokens in sets:
            if isinstance(tokens, list):
                few += tokens
            else:
                row |= tokens
        ids = np.array(few, np.int32)
        np.bitwise_or.at(row, ids >> 5, np.int32(1) << (ids & 31))
        return row

    def compact(self, ids: Ints) -> Tokens:
        if len(ids) <= _FEW:
            return list(ids.tolist())
        bits = np.zeros(self.words * 32, bool)
        bits[ids] = True
        return np.packbits(bits, bitorder="little").view(np.int32)


@dataclass(frozen=True)
class Passage:
    """What becomes of some tokens in a lexeme. The others die in it."""

    inside: Tokens  # these end before the lexeme does
    beyond: "Suffixes | None"  # what is left of those that run past its end
    skipping: "Suffixes | None" = None  # those that end it with their first byte


class Suffixes:
    """What is left of some tokens after their first bytes: a node of the trie. Results are cached."""

    def __init__(self, vocabulary: Vocabulary, ids: Ints, positions: Ints) -> None:
        self._vocabulary, self._ids, self._positions = vocabulary, ids, positions
        self._children: dict[int, Suffixes | None] = {}
        self._splits: dict[bytes, tuple[Suffixes, Suffixes | None]] = {}
        self._passages: WeakKeyDictionary[Lexeme, dict[object, Passage]] = WeakKeyDictionary()

    @cached_property
    def _next_bytes(self) -> NDArray[np.int16]:
        return self._vocabulary.flat[self._positions]

    @cached_property
    def first_bytes(self) -> frozenset[int]:
        return frozenset(np.flatnonzero(np.bincount(self._next_bytes)).tolist())

    @cached_property
    def ended(self) -> list[int]:
        return list(self._ids[self._next_bytes == _END].tolist())

    def child(self, byte: int) -> "Suffixes | None":
        if byte not in self.first_bytes:
            return None
        if byte not in self._children:
            chosen = self._next_bytes == byte
            self._children[byte] = Suffixes(self._vocabulary, self._ids[chosen], self._positions[chosen] + 1)
        return self._children[byte]

    def along(self, text: bytes) -> "tuple[list[int], Suffixes | None]":
        """The tokens that end within `text`, and what is left of those that go on after it."""
        node, inside = self, list[int]()
        for byte in text:
            if (following := node.child(byte)) is None:
                return inside, None
            node = following
            inside += node.ended
        return inside, node if len(node._ids) > len(node.ended) else None

    def _starting_with(self, text: bytes) -> Ints | None:
        node: Suffixes | None = self
        for byte in text:
            if node is None:
                break
            node = node.child(byte)
        return node._ids if node else None

    def through(
        self,
        lexeme: Lexeme,
        state: int,
        least: int = 0,
        most: int | None = None,
        banned: Collection[bytes] = (),
    ) -> Passage:
        """Walk all tokens from `state` at once. A lexeme takes every byte that it can.

        It must take between `least` and `most` more characters, where a character starts in each
        final state. Tokens that start with one of `banned` are left out.
        """
        excluded = {text: ids for text in banned if (ids := self._starting_with(text)) is not None}
        key = (state, least, most, *sorted(excluded))
        known = self._passages.setdefault(lexeme, {})
        if key not in known:
            taken = lexeme.edges[state] != DEAD
            if excluded or taken.sum() > _FEW_BYTES:
                known[key] = self._walk(lexeme, state, least, most, excluded)
            else:  # most tokens never enter it, and all lexemes that take the same bytes share those
                entering, others = self._split(taken)
                passage = entering._walk(lexeme, state, least, most, {})
                known[key] = replace(passage, skipping=others if lexeme.final[state] and not least else None)
        return known[key]

    def _split(self, taken: NDArray[np.bool_]) -> "tuple[Suffixes, Suffixes | None]":
        """Those that have ended or go on with a byte that is `taken`, and the others."""
        if known := self._splits.get(taken.tobytes()):
            return known
        chosen = np.append(taken, True)[self._next_bytes]
        first, second = (
            Suffixes(self._vocabulary, self._ids[one], self._positions[one]) for one in (chosen, ~chosen)
        )
        split = first, None if chosen.all() else second
        return self._splits.setdefault(taken.tobytes(), split) if len(self._splits) < _SPLITS else split

    def _walk(
        self, lexeme: Lexeme, state: int, least: int, most: int | None, excluded: Mapping[bytes, Ints]
    ) -> Passage:
        edges = lexeme.edges_with_end
        states = np.full(len(self._ids), state, np.int16)
        positions, characters = self._positions.copy(), np.zeros(len(self._ids), np.int32)
        moving = np.flatnonzero(edges[state, self._next_bytes] != DEAD)
        while len(moving):
            before = states[moving]
            characters[moving] += lexeme.final[before]
            states[moving] = after = edges[before, self._vocabulary.flat[positions[moving]]]
            positions[moving] += 1
            moving = moving[edges[after, self._vocabulary.flat[positions[moving]]] != DEAD]

        alive = characters <= (self._vocabulary.longest if most is None else most)
        for ids in excluded.values():
            alive &= ~np.isin(self._ids, ids)
        ended = self._vocabulary.flat[positions] == _END
        leaving = alive & ~ended & lexeme.final[states] & (characters >= least)
        return Passage(
            self._vocabulary.compact(self._ids[alive & ended]),
            Suffixes(self._vocabulary, self._ids[leaving], positions[leaving]) if leaving.any() else None,
        )


def _spelled(tokenizer: Any, size: int) -> list[bytes]:
    # These are imported only here, so that the kernels run with torch and Triton alone.
    import llguidance.hf
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    if getattr(tokenizer, "is_tekken", False) or hasattr(tokenizer, "backend_tokenizer"):
        is_tekken = hasattr(tokenizer, "is_tekken")
        decoder = tokenizer.llg_tokenizer if is_tekken else llguidance.hf.from_tokenizer(tokenizer, slices=[])
        tokens = [decoder.decode_bytes([token]) for token in range(min(size, decoder.vocab_size))]
    else:  # a slow tokenizer spells bytes as GPT-2 does, or as SentencePiece does
        texts = [
            text or "" for text in tokenizer.convert_ids_to_tokens(list(range(min(size, len(tokenizer)))))
        ]
        byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
        if "Ġ" in texts:
            tokens = [bytes(byte_of.get(character, 0) for character in text) for text in texts]
        else:
            tokens = [
                bytes.fromhex(text[3:5]) if re.fullmatch("<0x..>", text) else text.replace("▁", " ").encode()
                for text in texts
            ]
    for token, added in getattr(tokenizer, "added_tokens_decoder", {}).items():
        if token < len(tokens):
            tokens[token] = added.content.encode()
    return tokens
