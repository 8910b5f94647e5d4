"""Replaces the beginning of a window with a summary that the model writes.

before:  U A R A R! A R U A R | A R A R
after:   U+summary  A R!      | A R A R       the user's words, failed calls and the last turns stay
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from warmline.server.changes import ChangeKind
from warmline.server.context import mentions, variation
from warmline.server.context.compaction import Cut, uses
from warmline.server.context.sizes import Sizes, clip
from warmline.server.context.store import Text
from warmline.server.planner.notes import defines_tools
from warmline.server.shapes import closed_object, json_format
from warmline.server.turn import Json, Message, Turn

SECTIONS = {
    "request_and_intent": "Request and intent",
    "key_concepts": "Key concepts",
    "files_and_artefacts": "Files and artefacts",
    "errors_and_fixes": "Errors and fixes",
    "decisions": "Decisions",
    "user_constraints": "The user's constraints",
    "open_tasks": "Open tasks",
    "current_step": "Current step",
}
_OPENING = "<summary>"
_OURS = (_OPENING, mentions.OPENING)  # begin the parts that we put in a user's message
# Shares of the length at which a summary is due.
_SUMMARY_SHARE, _TAIL_SHARE, _WORDS_SHARE, _ERRORS_SHARE, _RULES_SHARE = 0.06, 0.2, 0.1, 0.05, 0.05
_THOUGHT_TOKENS = 256  # that a model may think before it writes
_SHORTEST_WORDS = 300  # characters; rather than clip messages further, those in the middle are left out


@dataclass(frozen=True)
class Summariser:
    """The request for a summary of a given size, and the cut that its answer makes."""

    scale: int  # the length at which a summary is due
    sizes: Sizes

    @property
    def tokens(self) -> int:
        """What a summary should take."""
        return min(max(int(_SUMMARY_SHARE * self.scale), 200), 2000)

    @property
    def most_tokens(self) -> int:
        return 2 * self.tokens

    def is_worthwhile(self, messages: Sequence[Message], boundary: int) -> bool:
        rest = self.cut(messages, boundary, {}).messages
        return self.sizes.total(messages) - self.sizes.total(rest) >= self.most_tokens

    def boundaries(self, messages: Sequence[Message], longest: int) -> list[int]:
        """Where the summarised part may end, best first, if it is to have `longest` tokens at most."""
        before = [0, *accumulate(map(self.sizes.tokens, messages))]
        starts = [
            index
            for index, message in enumerate(messages)
            if index and message.role in ("user", "assistant") and not messages[index - 1].calls
        ]
        tail = (index for index in starts if before[-1] - before[index] <= _TAIL_SHARE * self.scale)
        best = next(tail, starts[-1] if starts else 0)
        return [index for index in reversed(starts) if index <= best and before[index] <= longest]

    def question(self, instructions: str) -> Message:
        sections = ", ".join(SECTIONS)
        text = (
            "Your context is about to be cleared. Summarise the conversation so far, so that you can "
            f"carry on from the summary alone. Answer in JSON with these keys: {sections}. Keep names, "
            f"paths, numbers, error messages and the user's rules exact. Be brief. {instructions}"
        )
        # Not the user's: at a user's message, some templates drop the reasoning and so lose the cache.
        return Message("system", (text.strip(),))

    def request(self, turn: Turn, room: int) -> Turn:
        """`turn` ends with the question. Of its settings, those that the cache depends on are kept."""
        sampling = {key: turn.sampling.get(key) for key in ("cache_salt", "priority")} | {
            "response_format": json_format("summary", self._schema(turn.history)),
            "max_tokens": min(self.most_tokens + _THOUGHT_TOKENS, room),
            "thinking_token_budget": _THOUGHT_TOKENS,
            "temperature": 0,
        }
        return turn.as_aside(sampling)

    def _schema(self, messages: Sequence[Message]) -> Json:
        """The grammar ends each section in time. A token is fewer characters in some languages."""
        characters = sum(len(message.text) + len(message.reasoning) for message in messages)
        rate = min(max(characters / max(self.sizes.total(messages), 1), 0.7), 4)
        section = {"type": "string", "maxLength": int(self.tokens * rate / len(SECTIONS))}
        return closed_object(dict.fromkeys(SECTIONS, section))

    def cut(self, messages: Sequence[Message], boundary: int, sections: Json) -> Cut:
        gone, tail = messages[:boundary], messages[boundary:]
        transcript = Text("\n\n".join(map(_spelled, gone)), "transcript")
        body = "\n".join(f"{title}: {sections.get(key) or 'none'}" for key, title in SECTIONS.items())
        pointer = f"The full text of the conversation so far is in {transcript.reference}."
        summary = f"{_OPENING}\n{pointer}\n{body}\n</summary>"
        first = Message(
            "user", (*self._words(gone), summary), where=gone[0].where, change=ChangeKind.HISTORY_SUMMARISED
        )
        # Many templates demand that the user and the assistant take turns.
        users_turn = tail[0].role == "user" if tail else gone[-1].role == "assistant"
        bridge = [Message("assistant", ("I will go on from here.",))] if users_turn else []
        return Cut((first, *self._rules(gone), *self._errors(gone), *bridge, *tail), (transcript,))

    def _words(self, gone: Sequence[Message]) -> list[str]:
        """The user's own. Long ones are clipped first; then the first and the latest stay."""
        said = (part for message in gone if message.role == "user" for part in message.parts)
        parts = [part for part in dict.fromkeys(said) if part.strip() and not part.startswith(_OURS)]
        room = _WORDS_SHARE * self.scale * sum(map(len, parts)) / max(sum(map(self.sizes.text, parts)), 1)
        length = max(map(len, parts), default=0)
        while length > _SHORTEST_WORDS and sum(min(len(part), length) for part in parts) > room:
            length = max(length * 3 // 4, _SHORTEST_WORDS)
        parts = [clip(part, length) for part in parts]
        latest = _latest([len(part) for part in parts[1:]], room - sum(map(len, parts[:1])))
        return [*parts[:1], *(parts[1:][index] for index in latest)]

    def _errors(self, gone: Sequence[Message]) -> Iterator[Message]:
        """The latest failed calls, as calls and results: a tool's text must not pass for the user's."""
        pairs = [
            (replace(gone[use.reply], parts=(), reasoning="", calls=(use.call,)), gone[use.result])
            for use in uses(gone)
            if gone[use.reply].calls and gone[use.result].is_failure
        ]
        for index in _latest(list(map(self.sizes.total, pairs)), _ERRORS_SHARE * self.scale):
            yield from pairs[index]

    def _rules(self, gone: Sequence[Message]) -> list[Message]:
        """Tools that were defined in mid-history, and the latest instructions from there."""
        unique = {
            message.text: Message("system", message.parts, where=message.where)
            for message in gone
            if (message.instructs and not message.change)
            or (message.role == "tool" and defines_tools(message.text))
        }
        rules = list(unique.values())
        costs = [0 if defines_tools(rule.text) else self.sizes.tokens(rule) for rule in rules]
        return [rules[index] for index in _latest(costs, _RULES_SHARE * self.scale)]


def read_sections(answer: str) -> Json | None:
    try:
        sections = json.loads(answer)
    except ValueError:
        return None
    return sections if isinstance(sections, dict) and sections.keys() == SECTIONS.keys() else None


def _latest(costs: Sequence[int], room: float) -> list[int]:
    """The indexes of what fits, chosen from the end."""
    chosen = []
    for index in reversed(range(len(costs))):
        if costs[index] <= max(room, 0):
            chosen.append(index)
            room -= costs[index]
    return chosen[::-1]


def _spelled(message: Message) -> str:
    calls = (f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})" for call in message.calls)
    lines = [f"## {message.role}", message.reasoning, variation.unwrapped(message), *calls]
    return "\n".join(filter(None, lines))
