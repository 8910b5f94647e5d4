"""Text to tokens and back, for each kind of tokenizer."""

import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Any

from tokenizers import Tokenizer

# Two Unicode noncharacters. Inside a control token's spelling they make us encode it as plain text.
BREAK = "\ufdd0\ufdd1"


@dataclass(frozen=True)
class Control:
    """A token that was added to a vocabulary."""

    text: str
    is_special: bool = True
    depends_on_context: bool = False  # it swallows white space, or is normalised


class Codec(ABC):
    """A tokenizer, as far as planning needs one. It is safe for several threads."""

    controls: Mapping[int, Control]
    eos: int | None

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str: ...


@cache
def codec_of(tokenizer: Any) -> Codec:
    """For a Hugging Face tokenizer, fast or slow."""
    return _Fast(tokenizer) if getattr(tokenizer, "is_fast", False) else _Slow(tokenizer)


class _Slow(Codec):
    def __init__(self, tokenizer: Any, normalises: bool = False) -> None:
        self._tokenizer, self.eos = tokenizer, tokenizer.eos_token_id
        self.controls = {
            token: Control(
                one.content, one.special, one.lstrip or one.single_word or (one.normalized and normalises)
            )
            for token, one in tokenizer.added_tokens_decoder.items()
        }

    def encode(self, text: str) -> list[int]:
        parts = filter(None, text.split(BREAK))
        return [token for part in parts for token in self._tokenizer.encode(part, add_special_tokens=False)]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=False))


class _Fast(_Slow):
    def __init__(self, tokenizer: Any) -> None:
        """It works on a copy, since vLLM changes the settings of its own from call to call."""
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_padding()
        self._backend.no_truncation()
        super().__init__(tokenizer, normalises=bool(self._backend.normalizer))

    def encode(self, text: str) -> list[int]:
        batch = self._backend.encode_batch_fast(text.split(BREAK), add_special_tokens=False)
        return [token for encoding in batch for token in encoding.ids]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._backend.decode(list(tokens), skip_special_tokens=False))


class TokenCodec(Codec):
    """For a renderer that gives tokens. It spells them as text, which it encodes to the very same ones."""

    def __init__(
        self,
        encode: Callable[[str], list[int]],
        decode: Callable[[list[int]], str],
        controls: Mapping[int, str],
        eos: int | None,
    ) -> None:
        """`encode` and `decode` are for plain text, between control tokens."""
        self._encode, self._decode, self.eos = encode, decode, eos
        self.controls = {token: Control(text) for token, text in controls.items()}
        self._tokens = {text: token for token, text in controls.items()}
        self._any_control = re.compile(f"({any_of(self._tokens).pattern})")
        self._latest = threading.local()  # the plain runs of each thread's latest rendering

    @classmethod
    def over(cls, codec: Codec) -> "TokenCodec":
        """With the vocabulary of a codec that would make a control token of any text that spells one."""
        texts = {token: one.text for token, one in codec.controls.items()}
        any_control = any_of(texts.values())
        own = cls(lambda text: codec.encode(defused(text, any_control)), codec.decode, texts, codec.eos)
        own.controls = codec.controls
        return own

    def spell(self, tokens: Sequence[int]) -> str:
        texts, spelled = [], {}
        for is_control, run in self._runs(tokens):
            texts.append(self.decode(run) if is_control else defused(self._decode(run), self._any_control))
            spelled[texts[-1]] = run
        self._latest.spelled = spelled
        return "".join(texts)

    def encode(self, text: str) -> list[int]:
        tokens, spelled = list[int](), getattr(self._latest, "spelled", {})
        for part in filter(None, self._any_control.split(text)):
            known = [self._tokens[part]] if part in self._tokens else spelled.get(part)
            tokens += known or self._encode(part.replace(BREAK, ""))
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(
            "".join(self.controls[token].text for token in run) if is_control else self._decode(run)
            for is_control, run in self._runs(tokens)
        )

    def _runs(self, tokens: Sequence[int]) -> Iterable[tuple[bool, list[int]]]:
        return ((is_control, list(run)) for is_control, run in groupby(tokens, self.controls.__contains__))


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def defused(value: Any, markers: re.Pattern[str]) -> Any:
    """A text, or JSON, in which no marker will be encoded as its control token."""
    if isinstance(value, str):
        return markers.sub(lambda match: match[0][0] + BREAK + match[0][1:], value)
    if isinstance(value, dict):
        return {defused(key, markers): defused(item, markers) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(defused(item, markers) for item in value)
    return value
