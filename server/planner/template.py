"""Renders messages with a model's chat template, as vLLM would."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from warmline.server.turn import Call, Json, Message, RequestError, Tool

_CONTROLS = {"add_generation_prompt", "continue_final_message", "documents"}
_RESERVED = {"messages", "conversation", "tools", "tokenize", "chat_template", "strftime_now", "self"}


class Template:
    """A model's chat template, with its tokenizer."""

    def __init__(
        self,
        tokenizer: Any,
        source: str | None = None,
        *,
        wants_parts: bool = False,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        """`tokenizer` is a fast Hugging Face one. `source` replaces its own template."""
        self.tokenizer = tokenizer
        self._given, self._wants_parts, self._defaults = source, wants_parts, defaults or {}
        self.source: str = tokenizer.get_chat_template(source, tools=[])
        self.words = set(re.findall(r"\w+", self.source)) - _RESERVED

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

        merged = {"add_generation_prompt": True, **self._defaults, **options}
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    [self._for_template(message) for message in messages],
                    tools=[tool.definition() for tool in tools] or None,
                    chat_template=self._given,
                    tokenize=False,
                    strftime_now=strftime_now,
                    **{key: value for key, value in merged.items() if key in self.words or key in _CONTROLS},
                )
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(
                f"the model's chat template refused the request: {error}", "messages"
            ) from error

    def _for_template(self, message: Message) -> Json:
        """The shape that vLLM gives a template."""
        shaped = chat_message(message, encode_arguments=False)
        if self._wants_parts and message.role != "tool":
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
