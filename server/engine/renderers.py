"""vLLM's own renderers as our `Renderer`: Jinja, Python, Mistral's tokenizer and Harmony."""

import copy
import logging
import re
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace
from typing import Any

from vllm import envs
from vllm.config import ObservabilityConfig, ParallelConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.renderers import ChatParams, renderer_from_config
from vllm.renderers.chat_utils import load_chat_template
from vllm.renderers.hf import HfRenderer, resolve_chat_template
from vllm.tokenizers.hf import ThreadSafeHFTokenizerMixin
from vllm.utils.mistral import is_mistral_tokenizer

from warmline.scheduler import versions
from warmline.server.masking.derivation import SAMPLE, TOOLS
from warmline.server.rendering.codec import TokenCodec, codec_of
from warmline.server.rendering.probe import Prober
from warmline.server.rendering.renderer import Renderer
from warmline.server.rendering.template import chat_message
from warmline.server.turn import Json, Message, Tool

_PYTHON_WORDS = ("drop_thinking", "preserve_thinking", "clear_thinking")  # a renderer ignores any others
_NO_BYTES = {"type": "image_url", "image_url": None, "uuid": "-"}  # gets a placeholder, and loads nothing
_ID_LENGTH = 9  # of a call's, for Mistral


# vLLM logs what a renderer refuses. We try out what it allows, and tell clients of their own faults.
_IS_OURS = ContextVar("is_ours", default=False)
for _name in ("hf", "mistral"):
    logging.getLogger(f"vllm.renderers.{_name}").addFilter(lambda _: not _IS_OURS.get())


class VllmRenderer(Renderer):
    """The renderer that vLLM chose for the model, with the operator's template and options."""

    def __init__(self, inner: Any, args: Namespace) -> None:
        self.inner, model, self._args = inner, inner.model_config, args
        self._writer = _without_pool(inner)
        self._template = load_chat_template(args.chat_template)
        self._is_mistral = is_mistral_tokenizer(inner.tokenizer)
        self.codec = _mistral_codec(inner.tokenizer) if self._is_mistral else codec_of(inner.tokenizer)
        if isinstance(inner, HfRenderer):
            self.source = resolve_chat_template(inner.tokenizer, self._template, [], model_config=model) or ""
        self.words = set(re.findall(r"\w+", self.source)) or _PYTHON_WORDS
        stops = model.try_get_generation_config().get("eos_token_id") or []
        self.stops: list[int] = [stops] if isinstance(stops, int) else stops
        self._no_text: str | None = None  # beside a call, as most clients send it
        if type(self) is not VllmRenderer or self._is_mistral:
            return
        if self.source:
            self._no_text = None if Prober(self, self.stops).calls(SAMPLE[:1], TOOLS) else ""
            return
        with suppress(Exception):  # the checks will say what is wrong
            if not isinstance(self.write([Message("user", ("Hello",))], (), {}), str):
                self.codec = TokenCodec.over(self.codec)

    def params(self, tools: Sequence[Tool], options: Json) -> Any:
        given = {"add_generation_prompt": True, **(self._args.default_chat_template_kwargs or {}), **options}
        given |= {"tools": [tool.definition() for tool in tools] or None, "tokenize": self._is_mistral}
        params = ChatParams(self._template, self._args.chat_template_content_format, given)
        return versions.with_effort_settings(self.inner, params)

    def write(self, messages: Sequence[Message], tools: Sequence[Tool], options: Json) -> str | list[int]:
        ours = _IS_OURS.set(True)
        try:
            _, prompt = self._writer.render_messages(
                [*map(self._shaped, messages)], self.params(tools, options)
            )
        finally:
            _IS_OURS.reset(ours)
        written: str | list[int] = prompt["prompt"] if "prompt" in prompt else prompt["prompt_token_ids"]
        return written

    def _shaped(self, message: Message) -> Json:
        shaped = chat_message(message, encode_arguments=self._is_mistral)
        if message.media:
            shaped["content"] = [part if "text" in part else _NO_BYTES for part in message.media]
        elif len(message.parts) > 1:
            shaped["content"] = [{"type": "text", "text": part} for part in message.parts]
        elif message.calls and not message.parts:
            shaped["content"] = self._no_text
        if self._is_mistral:  # as vLLM's chat handler does
            shaped |= {"tool_call_id": message.call_id[-_ID_LENGTH:]} if message.call_id else {}
            for call in shaped.get("tool_calls", ()):
                call["id"] = call["id"][-_ID_LENGTH:]
        return shaped


class HarmonyRenderer(VllmRenderer):
    """gpt-oss, whose prompts vLLM builds outside its renderers."""

    def __init__(self, inner: Any, args: Namespace) -> None:
        from vllm.entrypoints.openai.parser import harmony_utils

        super().__init__(inner, args)
        self._harmony, encoding = harmony_utils, harmony_utils.get_encoding()
        named = (text for text in encoding.special_tokens_set if "reserved" not in text)
        controls = {encoding.encode(text, allowed_special="all")[0]: text for text in named}
        encode = partial(encoding.encode, disallowed_special=())
        self.codec, self.source, self.words = TokenCodec(encode, encoding.decode, controls, None), "", ()
        self.stops = encoding.stop_tokens_for_assistant_actions()

    def write(self, messages: Sequence[Message], tools: Sequence[Tool], options: Json) -> list[int]:
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionToolsParam

        if any(message.media for message in messages):
            raise ValueError("gpt-oss takes only text")
        harmony, given = self._harmony, self.params((), options).chat_template_kwargs
        instructions, rest = harmony.extract_instructions_from_messages([*map(chat_message, messages)])
        head = harmony.build_harmony_preamble(
            instructions=instructions,
            tools=[ChatCompletionToolsParam(**tool.definition()) for tool in tools] or None,
            reasoning_effort=given.get("reasoning_effort"),
            with_custom_tools=bool(tools),
        )
        if not envs.VLLM_SYSTEM_START_DATE:
            head[0].content[0].conversation_start_date = options["strftime_now"]("%Y-%m-%d")
        tokens = harmony.render_for_completion([*head, *harmony.parse_chat_inputs_to_harmony_messages(rest)])
        has_cue = given["add_generation_prompt"] or given.get("continue_final_message")
        return list(tokens if has_cue else tokens[:-2])  # those are <|start|>assistant


def renderer_for(inner: Any, args: Namespace) -> VllmRenderer:
    is_harmony = inner.model_config.hf_config.model_type == "gpt_oss"
    return (HarmonyRenderer if is_harmony else VllmRenderer)(inner, args)


def without_weights(args: Namespace) -> VllmRenderer:
    """Before an engine exists. A whole `VllmConfig` would set up this process for one."""
    model = AsyncEngineArgs.from_cli_args(args).create_model_config()
    parts = {"parallel_config": ParallelConfig(), "observability_config": ObservabilityConfig()}
    return renderer_for(renderer_from_config(SimpleNamespace(model_config=model, **parts)), args)


def _without_pool(inner: Any) -> Any:
    """vLLM's pool copies the tokenizer for each thread that renders at once, which takes a second.

    Writing a text changes nothing in a tokenizer, so our threads share one.
    """
    if not isinstance(inner.tokenizer, ThreadSafeHFTokenizerMixin):
        return inner
    own = copy.copy(inner)
    own.tokenizer = object.__new__(type(inner.tokenizer).__bases__[0])
    vars(own.tokenizer).update(vars(inner.tokenizer))
    return own


def _mistral_codec(tokenizer: Any) -> TokenCodec:
    pairs = zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=True)
    controls = {token: text for token, text in pairs if not re.match(r"<SPECIAL_|\[control_", text)}
    encode = partial(tokenizer.encode, add_special_tokens=False)
    return TokenCodec(encode, tokenizer.tokenizer.decode, controls, tokenizer.eos_token_id)
