"""vLLM's Chat chunks as our events."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from pydantic_core import from_json

from warmline.server.masking.reader import CallReader, new_call_id
from warmline.server.masking.streaming import ArgumentStream
from warmline.server.masking.thoughts import ThoughtReader
from warmline.server.reply import CallPiece, Delta, End, Ending, Event, Start, Usage
from warmline.server.shapes import without
from warmline.server.turn import Call, Json, Message

_VLLM_RANDOM = "chatcmpl-tool-"  # begins the call ids that vLLM draws, which clients' cleaning would change
_GOING_ON = {"finish_reason": None, "stop_reason": None}


@dataclass
class _Choice:
    reader: CallReader | None
    thoughts: ThoughtReader | None
    shows_reasoning: bool
    reasoning: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    parsed: dict[int, Json] = field(default_factory=dict)  # calls from vLLM's parser, so far
    streams: dict[int, ArgumentStream] = field(default_factory=dict)  # of those
    drawn: set[str] = field(default_factory=set)  # the ids that we gave them
    ending: Ending | None = None
    broken: list[str] = field(default_factory=list)  # tools that were called with no object

    def read(self, text: str, reasoning: str = "", is_last: bool = False) -> tuple[str, str, list[CallPiece]]:
        """The reasoning, the text and the arguments that can be sent now."""
        if self.thoughts:
            reasoning, text = self.thoughts.feed(text)
            held = self.thoughts.finish() if is_last else ("", "")
            reasoning, text = reasoning + held[0], text + held[1]
        reasoning = reasoning if self.shows_reasoning else ""
        pieces = []
        if self.reader:
            text, pieces = self.reader.feed(text), self.reader.pieces()
        self.reasoning.append(reasoning)
        self.text.append(text)
        return reasoning, text, pieces

    def add(self, choice: Json, delta: Json) -> tuple[str, str, list[CallPiece]]:
        """The same, for a choice of a chunk."""
        given = delta.get("content") or "", delta.get("reasoning") or "", bool(choice.get("finish_reason"))
        reasoning, text, pieces = self.read(*given)
        for position, part in enumerate(delta.get("tool_calls") or ()):
            pieces += self._parsed(part.get("index", position), part)
        if reason := choice.get("finish_reason"):
            rest, calls = self.reader.finish() if self.reader else ("", self._parsed_calls(reason))
            text += rest
            whole = "".join(self.text) + rest
            message = Message("assistant", (whole,) if whole else (), "".join(self.reasoning), tuple(calls))
            cut = self._cut(calls)
            if reason in ("stop", "tool_calls"):
                reason = "length" if cut else "tool_calls" if calls else "stop"
            is_drawn = self.reader and self.reader.draws_ids
            issued = tuple(call.proof for call in calls if is_drawn or call.id in self.drawn)
            self.ending = Ending(message, reason, choice.get("stop_reason"), issued, cut)
        return reasoning, text, pieces

    def _parsed(self, index: int, part: Json) -> list[CallPiece]:
        """A name is whole once arguments follow it."""
        if index not in self.parsed:
            # Some parsers and backends count their ids, so that all conversations get the same.
            is_ours = (part.get("id") or _VLLM_RANDOM).startswith(_VLLM_RANDOM)
            call_id = new_call_id(False) if is_ours else part["id"]
            self.parsed[index] = {"id": call_id, "name": "", "arguments": []}
            self.drawn.update([call_id] if is_ours else [])
        call = self.parsed[index]
        function = part.get("function") or {}
        call["name"] += function.get("name") or ""
        if not (text := function.get("arguments")):
            return []
        call["arguments"].append(text)
        # The call before must end first, and only `_parsed_calls` can say that it is whole.
        if index not in self.streams and len(self.parsed) == 1:
            self.streams[index] = ArgumentStream.of_one(call["id"], call["name"])
        if index not in self.streams:
            return []
        self.streams[index].feed(text)
        return self.streams[index].pieces()

    def _cut(self, calls: list[Call]) -> CallPiece | None:
        if self.reader:
            return self.reader.cut(calls)
        begun = [call for stream in self.streams.values() for call in stream.calls][len(calls) :]
        return CallPiece(begun[0].id, begun[0].name, "".join(begun[0].text)) if begun else None

    def _parsed_calls(self, reason: str) -> list[Call]:
        parsed = list(self.parsed.values())
        calls = []
        for call in parsed[:-1] if reason == "length" else parsed:  # a parser may have completed the last one
            try:
                arguments = from_json("".join(call["arguments"]) or "{}")
                arguments = from_json(arguments) if isinstance(arguments, str) else arguments  # encoded twice
            except ValueError:
                arguments = None
            if not isinstance(arguments, dict):
                self.broken.append(call["name"])
                arguments = {}  # the client's own check then tells the model what is missing
            calls.append(Call(call["id"], call["name"], arguments))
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
        self._silent, self._bare = silent, Json()

    @property
    def begun(self) -> int:
        """How many choices there are so far."""
        return len(self._choices)

    @property
    def broken(self) -> list[str]:
        return [name for choice in self._choices.values() for name in choice.broken]

    def add_text(self, text: str) -> Delta | None:
        """Takes more of the only choice, after its first chunk."""
        reasoning, text, pieces = self._choices[0].read("" if self._silent else text)
        return Delta(reasoning, text, self._bare, tuple(pieces)) if reasoning or text or pieces else None

    def add(self, chunk: Json, usage: Usage) -> Iterator[Event]:
        """Takes a chunk of a stream, or a whole reply."""
        if not self._choices:
            self._bare = chunk | {"choices": [{"index": 0, "delta": {}, "logprobs": None} | _GOING_ON]}
            yield Start(usage)
        whole = chunk["object"] == "chat.completion"
        for choice in chunk["choices"]:
            delta = choice["message" if whole else "delta"]
            if self._silent:
                delta |= {"content": "", "reasoning": None, "tool_calls": None}
            reasoning, text, pieces = self._choices[choice["index"]].add(choice, delta)
            if (
                reasoning
                or text
                or pieces
                or "role" in delta
                or choice.get("logprobs")
                or choice.get("token_ids")
            ):
                sent = choice | {"delta": without(delta, "content", "tool_calls")} | _GOING_ON
                yield Delta(reasoning, text, chunk | {"choices": [sent]}, tuple(pieces))
        if whole or not chunk["choices"]:
            counts = chunk["usage"]
            reasoning_tokens = (counts.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0
            usage = replace(
                usage, output=0 if self._silent else counts["completion_tokens"], reasoning=reasoning_tokens
            )
            endings = [choice.ending for _, choice in sorted(self._choices.items()) if choice.ending]
            yield End(tuple(endings), usage, chunk)
