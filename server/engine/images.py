"""Images in planned prompts. vLLM fetches them, hashes their bytes and turns each into tokens."""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Any

from cachetools import LRUCache
from vllm.renderers.chat_utils import parse_chat_messages_async

from warmline.server.backends.engine import PromptMismatch
from warmline.server.engine.renderers import VllmRenderer
from warmline.server.turn import Image, Json, digest

_CACHED_TOKENS = 4 << 20


class Images:
    """A reader of one model's images. For the event loop."""

    def __init__(self, renderer: VllmRenderer) -> None:
        self._renderer, self._inner = renderer, renderer.inner
        self._known: LRUCache[bytes, Image] = LRUCache(_CACHED_TOKENS, lambda image: len(image.tokens) + 100)

    async def read(self, url: str, tenant: str) -> Image | None:
        """None if more than one token of the prompt makes way for it. Only a data URL can't change."""
        if image := self._known.get(key := digest(tenant, url)):
            return image
        _, prompt = await self._inner.render_messages_async(_message([url]), self._renderer.params((), {}))
        plain = self._renderer.codec.encode(prompt["prompt"])
        made = await self._processed(plain, prompt["multi_modal_data"], skip_mm_cache=True)
        tokens, (place,) = made["prompt_token_ids"], made["mm_placeholders"]["image"]
        start, end = place.offset, place.offset + place.length
        if (tokens[:start], tokens[end:]) != (plain[:start], plain[start + 1 :]):
            return None
        image = Image(made["mm_hashes"]["image"][0], plain[start], tuple(tokens[start:end]))
        if url.startswith("data:"):
            self._known[key] = image
        return image

    async def prompt(
        self, tokens: list[int], images: Sequence[tuple[int, str, Image]], whole: bool = False
    ) -> Any:
        """The engine's input for a plan, whose images each have an offset and a URL.

        Unless it is `whole`, vLLM leaves out the data of those that it believes the engine to have.
        """
        plain, position = [], 0
        for offset, _, image in images:
            plain += [*tokens[position:offset], image.placeholder]
            position = offset + len(image.tokens)
        message = _message([url for _, url, _ in images])
        config = self._inner.model_config
        options = config.multimodal_config.media_io_kwargs
        _, data, _ = await parse_chat_messages_async(message, config, "openai", media_io_kwargs=options)
        made = await self._processed([*plain, *tokens[position:]], data, skip_mm_cache=whole)
        if list(made["mm_hashes"]["image"]) != [image.key for *_, image in images]:
            raise PromptMismatch("an image changed while its prompt was planned")
        return made

    async def _processed(self, tokens: list[int], data: Any, **options: bool) -> Any:
        prompt = {"prompt_token_ids": tokens, "multi_modal_data": data}
        return await self._inner.process_for_engine_async(prompt, time.time(), **options)


async def resending(
    run: Callable[[Any], AsyncGenerator[Any, None]], prompt: Any, whole: Callable[[], Awaitable[Any]]
) -> AsyncGenerator[Any, None]:
    """The outputs of `run`, which is tried again with the `whole` prompt if the engine refuses this one.

    vLLM counts an image as sent once it is processed, even if that request is then refused or given up.
    """
    has_begun = False
    async with aclosing(run(prompt)) as outputs:
        async for output in outputs:
            if not has_begun and any(
                one.finish_reason == "error" and not one.token_ids for one in output.outputs
            ):
                break
            has_begun = True
            yield output
        else:
            return
    async with aclosing(run(prompt | {"mm_kwargs": (await whole())["mm_kwargs"]})) as outputs:
        async for output in outputs:
            yield output


def _message(urls: Sequence[str]) -> list[Json]:
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}} for url in urls]}]
