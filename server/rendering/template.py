"""Renders messages with a model's chat template, as vLLM would."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from warmline.server.rendering.codec import codec_of
from warmline.server.rendering.renderer import Renderer
from warmline.server.turn import Call, Json, Message, Tool

_CONTROLS = {"add_generation_prompt", "continue_final_message", "documents", "strftime_now"}
_RESERVED = {"messages", "conversation", "tools", "tokenize", "chat_template", "self"}


class Template(Renderer):
    """A chat template as a `Renderer` that needs no vLLM, for commands that start no server."""

    def __init__(
        self,
        tokenizer: Any,
        source: str | None = None,
        *,
        wants_parts: bool = False,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        """`tokenizer` is a Hugging Face one. `source` replaces its own template."""
        self.tokenizer, self.codec = tokenizer, codec_of(tokenizer)
        self._given, self._wants_parts, self._defaults = source, wants_parts, defaults or {}
        self.source: str = tokenizer.get_chat_template(source, tools=[])
        self.words = set(re.findall(r"\w+", self.source)) - _RESERVED

    def write(self, messages: Sequence[Message], tools: Sequence[Tool], options: Json) -> str:
        merged = {"add_generation_prompt": True, **self._defaults, **options}
        text: str = self.tokenizer.apply_chat_template(
            [self._for_template(message) for message in messages],
            tools=[tool.definition() for tool in tools] or None,
            chat_template=self._given,
            tokenize=False,
            **{key: value for key, value in merged.items() if key in self.words or key in _CONTROLS},
        )
        return text

    def _for_template(self, message: Message) -> Json:
        """The shape that vLLM gives a template."""
        shaped = chat_message(message, encode_arguments=False)
        if message.media:
            shaped["content"] = [part if "text" in part else {"type": "image"} for part in message.media]
        elif self._wants_parts and message.role != "tool":
            shaped["content"] = [{"type": "text", "text": part} for part in message.parts]
        if message.reasoning:
            shaped["reasoning_content"] = message.reasoning
        return shaped


def chat_message(message: Message, encode_arguments: bool = True) -> Json:
    """In the form of Chat Completions."""
    shaped: Json = {"role": message.role, "content": list(message.media) or message.text}
    if message.calls:
        shaped["tool_calls"] = [chat_call(call, encode_arguments) for call in message.calls]
    extras = {"reasoning": message.reasoning, "tool_call_id": message.call_id, "name": message.name}
    return shaped | {key: value for key, value in extras.items() if value}


def chat_call(call: Call, encode_arguments: bool = True) -> Json:
    arguments = json.dumps(call.arguments, ensure_ascii=False) if encode_arguments else call.arguments
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
