"""The tokens and the words of a message, each worked out once."""

import json
import re
import threading
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from warmline.server.turn import Image, Message, Tool

MEDIA_TOKENS = 1500  # a guess, for what has not been read as an image
CHARACTERS_A_TOKEN = 8  # more than most text has, so that little is tokenised in vain
_FRAME, _CALL_FRAME = 6, 16  # about what a template puts around a message, and around a call
_READ = 400_000  # characters; the rest of a longer text is taken to be like them
_CACHE_BYTES = 64 << 20
_WORD = re.compile(r"[^\W\u2e80-\ud7ff]{4,}")
_PAIR = re.compile(r"(?=([\u2e80-\ud7ff]{2}))")  # in scripts with no spaces, any two characters are a word


@dataclass(frozen=True, slots=True)
class Profile:
    """The size and the words of a message or a tool."""

    tokens: int
    words: NDArray[np.uint32]  # a hash of each distinct one

    @property
    def nbytes(self) -> int:
        return 400 + self.words.nbytes


class Sizes:
    """A cache of profiles, by content. It is safe for several threads."""

    def __init__(self, count: Callable[[str], int]) -> None:
        self._count, self._lock = count, threading.Lock()
        self._known: OrderedDict[bytes, Profile] = OrderedDict()  # the least used first
        self._bytes = 0
        self._images: LRUCache[int, int] = LRUCache(1 << 16)

    def note_images(self, images: Mapping[str, Image]) -> None:
        with self._lock:
            self._images.update({hash(url): len(image.tokens) for url, image in images.items()})

    def text(self, text: str) -> int:
        return self._count(text[:_READ]) * max(len(text), _READ) // _READ

    def within(self, text: str, limit: int) -> str:
        """As much of its beginning as `limit` tokens hold, or a little less."""
        text = text[: CHARACTERS_A_TOKEN * max(limit, 0)]
        while text and (tokens := self.text(text)) > limit:
            text = text[: len(text) * limit // (tokens + 8)]
        return text

    def total(self, messages: Iterable[Message]) -> int:
        listed = list(messages)
        with self._lock:
            images = sum(
                self._images.get(hash(url), MEDIA_TOKENS) for one in listed if one.media for url in one.urls
            )
        return sum([profile.tokens for profile in self.messages(listed)]) + images

    def tokens(self, message: Message) -> int:
        return self.total([message])

    def messages(self, messages: Sequence[Message]) -> list[Profile]:
        """Much faster than one by one, and a whole history is asked for at every turn."""
        keys = [message.meaning for message in messages]
        with self._lock:
            known = [*map(self._known.get, keys)]
            for key in compress(keys, known):
                self._known.move_to_end(key)
        return [profile or self.message(message) for profile, message in zip(known, messages, strict=True)]

    def message(self, message: Message) -> Profile:
        def spelled() -> str:
            calls = (json.dumps([call.name, call.arguments], ensure_ascii=False) for call in message.calls)
            return "\n".join(filter(None, [message.reasoning, message.text, *calls]))

        return self._profile(message.meaning, spelled, _FRAME + _CALL_FRAME * len(message.calls))

    def tool(self, tool: Tool) -> Profile:
        return self._profile(tool.meaning, lambda: json.dumps(tool.definition(), ensure_ascii=False), 0)

    def _profile(self, key: bytes, spelled: Callable[[], str], frame: int) -> Profile:
        with self._lock:
            if profile := self._known.get(key):
                self._known.move_to_end(key)
        if profile is None:
            text = spelled()
            read = text[:_READ].lower()
            found = {*_WORD.findall(read), *(() if read.isascii() else _PAIR.findall(read))}
            words = (zlib.crc32(word.encode()) for word in found)
            profile = Profile(self.text(text) + frame, np.fromiter(words, np.uint32))
            with self._lock:
                self._bytes += 0 if key in self._known else profile.nbytes
                self._known[key] = profile
                while self._bytes > _CACHE_BYTES:
                    self._bytes -= self._known.popitem(last=False)[1].nbytes
        return profile


def clip(text: str, length: int) -> str:
    """Its beginning and its end."""
    if len(text) <= length:
        return text
    return f"{text[: length - length // 3]}\n[...]\n{text[len(text) - length // 3 :]}"
