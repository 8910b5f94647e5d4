"""One history through the official SDKs, in any of the three protocols. They check every reply's shape."""

import json
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from itertools import tee

import anthropic
import openai
from support.http import body

STRICT = {"api_key": "one", "_strict_response_validation": True, "max_retries": 0}


@dataclass
class Step:
    id: str
    name: str
    arguments: dict
    result: str
    text: str = ""


@dataclass
class Reply:
    text: str
    calls: list  # of (id, name, arguments)
    prompt: int
    prefilled: int  # by all runs of the model
    report: dict

    @property
    def kinds(self):
        return {change["kind"] for change in self.report["changes"]}


def spelled(protocol, step):
    arguments = json.dumps(step.arguments)
    if protocol == "chat":
        call = {"id": step.id, "type": "function", "function": {"name": step.name, "arguments": arguments}}
        return [
            {"role": "assistant", "content": step.text, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": step.id, "content": step.result},
        ]
    if protocol == "responses":
        return [
            *[{"role": "assistant", "content": step.text}] * bool(step.text),
            {"type": "function_call", "call_id": step.id, "name": step.name, "arguments": arguments},
            {"type": "function_call_output", "call_id": step.id, "output": step.result},
        ]
    call = {"type": "tool_use", "id": step.id, "name": step.name, "input": step.arguments}
    return [
        {"role": "assistant", "content": [{"type": "text", "text": step.text}, call]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": step.id, "content": step.result}],
        },
    ]


def request(protocol, task, steps, tools, mode=None, tokens=1, **more):
    made = body(protocol, task, tools, mode, tokens=tokens, **more)
    history = [
        {"role": "user", "content": task},
        *(item for step in steps for item in spelled(protocol, step)),
    ]
    return made | {"input" if protocol == "responses" else "messages": history}


def whole(calls):
    """Without one whose arguments were cut off."""
    parsed = []
    for id, name, arguments in calls:
        with suppress(json.JSONDecodeError):
            parsed.append((id, name, json.loads(arguments)))
    return parsed


class Sdks:
    def __init__(self, client, model="tiny"):
        self.openai = openai.OpenAI(base_url=f"{client.base_url}/v1", **STRICT)
        self.anthropic = anthropic.Anthropic(base_url=str(client.base_url), **STRICT)
        self.model = model

    def under(self, conversation, key="one"):
        """A connection is not kept, since a busy client may find it closed."""
        other, headers = copy(self), {"x-session-id": conversation, "connection": "close"}
        other.openai = self.openai.with_options(api_key=key, default_headers=headers)
        other.anthropic = self.anthropic.with_options(api_key=key, default_headers=headers)
        return other

    def send(self, protocol, made, stream=False):
        text, calls, prompt, cached, report = getattr(self, f"_{protocol}")(made, stream)
        runs = report.get("iterations", [{"prompt": prompt, "cached": cached}])
        return Reply(text, calls, prompt, sum(run["prompt"] - run["cached"] for run in runs), report)

    def _chat(self, made, stream):
        fields, api = {"model": self.model, "messages": [], "extra_body": made}, self.openai.chat.completions
        if stream:
            with api.stream(**fields, stream_options={"include_usage": True}) as events:
                last = [event.chunk for event in events if event.type == "chunk"][-1]
                message = events.current_completion_snapshot.choices[0].message
        else:
            last = api.create(**fields)
            message = last.choices[0].message
        assert message.role == "assistant"
        calls = whole((c.id, c.function.name, c.function.arguments) for c in message.tool_calls or ())
        counts = last.usage.prompt_tokens, last.usage.prompt_tokens_details.cached_tokens
        return message.content or "", calls, *counts, last.warmline

    def response(self, made, stream):
        fields = {
            "model": self.model,
            "input": [],
            "extra_body": made | {"tool_choice": made["tool_choice"] or "auto"},
        }
        if not stream:
            return self.openai.responses.create(**fields)
        with self.openai.responses.stream(**fields) as events:
            return list(events)[-1].response  # completed, or incomplete at the limit

    def _responses(self, made, stream):
        reply = self.response(made, stream)
        calls = whole((c.call_id, c.name, c.arguments) for c in reply.output if c.type == "function_call")
        counts = reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens
        return reply.output_text, calls, *counts, reply.warmline

    def message(self, made, stream):
        fields = {"model": self.model, "messages": [], "max_tokens": 1, "extra_body": made}
        if not stream:
            reply = self.anthropic.beta.messages.create(**fields)
            return reply, reply.warmline
        with self.anthropic.beta.messages.stream(**fields) as events:
            raw = events._raw_stream  # the SDK's own last event drops our field
            raw._iterator, copies = tee(raw._iterator)
            return events.get_final_message(), list(copies)[-1].warmline

    def _messages(self, made, stream):
        reply, report = self.message(made, stream)
        calls = [(block.id, block.name, block.input) for block in reply.content if block.type == "tool_use"]
        usage = reply.usage
        prompt = usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens
        text = "".join(block.text for block in reply.content if block.type == "text")
        return text, calls, prompt, usage.cache_read_input_tokens, report


def sdk_response(sdk, connection, request, extra):
    """By OpenAI's SDK, over its WebSocket if there is a `connection`. `extra` has fields that it lacks."""
    if connection is None:
        return sdk.responses.create(**request, extra_body=extra)
    connection.send({"type": "response.create", **request, **extra})
    end = next(
        one for one in connection if one.type in ("response.completed", "response.incomplete", "error")
    )
    return end.response
