"""The one interface through which messages become a prompt."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any

from warmline.server.rendering.codec import Codec, TokenCodec
from warmline.server.turn import Json, Message, RequestError, Tool


class Renderer(ABC):
    """A model's way to write a conversation: a chat template, or code. `server/engine` has vLLM's own."""

    codec: Codec
    source: str = ""  # of its Jinja template, if it has one
    words: Collection[str] = ()  # that may be the names of its options

    @abstractmethod
    def write(self, messages: Sequence[Message], tools: Sequence[Tool], options: Json) -> str | list[int]:
        """Text or tokens, where an image is its placeholder. `options` has `strftime_now` for any date."""

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        options: Mapping[str, Any],
        now: datetime,
        dates: list[str] | None = None,
    ) -> str:
        """The prompt as it would be at `now`. The formats of the dates that it prints go to `dates`."""

        def strftime_now(form: str) -> str:
            if dates is not None:
                dates.append(form)
            return now.strftime(form)

        try:
            written = self.write(messages, tools, {**options, "strftime_now": strftime_now})
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(
                f"the model's chat template refused the request: {error}", "messages"
            ) from error
        if isinstance(written, str):
            return written
        assert isinstance(self.codec, TokenCodec)
        return self.codec.spell(written)
