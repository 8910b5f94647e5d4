"""vLLM's Chat chunks as our events. Calls are held until they are whole."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from pydantic_core import from_json

from warmline.server.masking.reader import CallReader, new_call_id
from warmline.server.masking.thoughts import ThoughtReader
from warmline.server.reply import Delta, End, Ending, Event, Start, Usage
from warmline.server.shapes import without
from warmline.server.turn import Call, Json, Message

_VLLM_RANDOM = "chatcmpl-tool-"  # begins the call ids that vLLM draws


@dataclass
class _Choice:
    reader: CallReader | None
    thoughts: ThoughtReader | None
    shows_reasoning: bool
    reasoning: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    parsed: dict[int, Json] = field(default_factory=dict)  # calls from vLLM's parser, so far
    ending: Ending | None = None

    def add(self, choice: Json, delta: Json) -> tuple[str, str]:
        """The reasoning and the text that can be sent now."""
        reasoning, text = delta.get("reasoning") or "", delta.get("content") or ""
        if self.thoughts:
            reasoning, text = self.thoughts.feed(text)
            held = self.thoughts.finish() if choice.get("finish_reason") else ("", "")
            reasoning, text = reasoning + held[0], text + held[1]
        reasoning = reasoning if self.shows_reasoning else ""
        if self.reader:
            text = self.reader.feed(text)
        for position, part in enumerate(delta.get("tool_calls") or ()):
            call = self.parsed.setdefault(
                part.get("index", position), {"id": part.get("id"), "name": "", "arguments": ""}
            )
            for key in ("name", "arguments"):
                call[key] += (part.get("function") or {}).get(key) or ""
        self.reasoning.append(reasoning)
        self.text.append(text)
        if reason := choice.get("finish_reason"):
            rest, calls = self.reader.finish() if self.reader else ("", self._parsed_calls(reason))
            text += rest
            whole = "".join(self.text) + rest
            message = Message("assistant", (whole,) if whole else (), "".join(self.reasoning), tuple(calls))
            if reason in ("stop", "tool_calls"):
                reason = "tool_calls" if calls else "stop"
            # Some parsers and backends count their ids, so that all conversations get the same.
            is_drawn = self.reader and self.reader.draws_ids
            issued = tuple(call.proof for call in calls if is_drawn or call.id.startswith(_VLLM_RANDOM))
            self.ending = Ending(message, reason, choice.get("stop_reason"), issued)
        return reasoning, text

    def _parsed_calls(self, reason: str) -> list[Call]:
        parsed = list(self.parsed.values())
        calls = []
        for call in parsed[:-1] if reason == "length" else parsed:  # a parser may have completed the last one
            try:
                arguments = from_json(call["arguments"] or "{}")
                arguments = from_json(arguments) if isinstance(arguments, str) else arguments  # encoded twice
            except ValueError:
                arguments = None
            # With an empty object the client's own check tells the model what is missing.
            arguments = arguments if isinstance(arguments, dict) else {}
            calls.append(Call(call["id"] or new_call_id(short=False), call["name"], arguments))
        return calls


class ChunkReader:
    """A reader of one run's Chat chunks, which gives events."""

    def __init__(
        self,
        reader: Callable[[], CallReader] | None,
        silent: bool,
        thoughts: Callable[[], ThoughtReader] | None = None,
        shows_reasoning: bool = True,
    ) -> None:
        """A `silent` reply drops its output: vLLM can't prefill without making one token."""
        self._choices: defaultdict[int, _Choice] = defaultdict(
            lambda: _Choice(reader() if reader else None, thoughts() if thoughts else None, shows_reasoning)
        )
        self._silent = silent

    def add(self, chunk: Json, usage: Usage) -> Iterator[Event]:
        """Takes a chunk of a stream, or a whole reply."""
        if not self._choices:
            yield Start(usage)
        whole = chunk["object"] == "chat.completion"
        for choice in chunk["choices"]:
            delta = choice["message" if whole else "delta"]
            if self._silent:
                delta |= {"content": "", "reasoning": None, "tool_calls": None}
            reasoning, text = self._choices[choice["index"]].add(choice, delta)
            rest = without(delta, "content", "tool_calls")
            rest |= {"reasoning": reasoning} if reasoning else {}
            if reasoning or text or "role" in delta or choice.get("logprobs") or choice.get("token_ids"):
                sent = choice | {"delta": rest | {"content": text}}
                sent |= {"finish_reason": None, "stop_reason": None}
                yield Delta(reasoning, text, chunk | {"choices": [sent]})
        if whole or not chunk["choices"]:
            counts = chunk["usage"]
            reasoning_tokens = (counts.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0
            usage = replace(
                usage, output=0 if self._silent else counts["completion_tokens"], reasoning=reasoning_tokens
            )
            endings = [choice.ending for _, choice in sorted(self._choices.items()) if choice.ending]
            yield End(tuple(endings), usage, chunk)
