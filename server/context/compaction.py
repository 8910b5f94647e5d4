"""Puts tool results in their compact form, and chooses which."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import takewhile

from warmline.server.changes import ChangeKind
from warmline.server.context import variation
from warmline.server.context.budget import Budget
from warmline.server.context.sizes import Sizes, clip
from warmline.server.context.store import IMAGE, Text
from warmline.server.planner.notes import defines_tools
from warmline.server.turn import Call, Clearing, Message

_PREVIEW, _FIRST_PREVIEW = 120, 900  # characters, of a result that the model has read and of one it has not
# Shares of the room between the head and the trigger: what is recent, what a cut aims to keep,
# and how much more it keeps rather than take a result that can't be fetched again.
_RECENT_SHARE, _KEPT_SHARE, _SPARED_SHARE = 0.2, 0.25, 0.25
_PLACE = re.compile(r"path|file|ur[il]|name", re.IGNORECASE)


@dataclass(frozen=True)
class Cut:
    """A window, and what must be in the store before the model may see it."""

    messages: tuple[Message, ...]
    texts: tuple[Text, ...] = ()


@dataclass(frozen=True)
class Use:
    """A result and the call that it answers, by their places in the window."""

    result: int
    reply: int
    call: Call


def uses(messages: Sequence[Message]) -> Iterator[Use]:
    """Some clients repeat ids or send none, so a result belongs to the latest call that it can answer."""
    calls: dict[str, list[tuple[int, Call]]] = {}
    for index, message in enumerate(messages):
        calls |= {call.id: [] for call in message.calls}
        for call in message.calls:
            calls[call.id].append((index, call))
        if message.role == "tool":
            waiting = calls.get(message.call_id) or [(index, Call(message.call_id, message.name, {}))]
            yield Use(index, *waiting.pop(0))


@dataclass(frozen=True)
class Compactor:
    """The rules for which tool results move from a window to the store."""

    budget: Budget
    sizes: Sizes

    def is_due(self, messages: Sequence[Message], tokens: int, cold: bool) -> bool:
        if (clearing := self.budget.clearing) is None:
            return False
        since = takewhile(lambda message: message.change != ChangeKind.RESULT_OFFLOADED, reversed(messages))
        whole = sum(message.role == "tool" for message in since)
        many = clearing.trigger_uses is not None and whole > clearing.trigger_uses
        return many or tokens > (self.budget.cold_at if cold else self.budget.compact_at)

    def oversized(self, messages: Sequence[Message], limit: int) -> Cut:
        large = [use for use in self._movable(messages) if self.sizes.tokens(messages[use.result]) > limit]
        large = [use for use in large if messages[use.result].change != ChangeKind.SERVER_STEP]
        return self._cut(messages, large, min(_FIRST_PREVIEW, limit))

    def largest(self, messages: Sequence[Message], wanted: int) -> Cut:
        """The last resort: even results that are new, or errors."""
        ranked = sorted(self._movable(messages), key=lambda use: -self.sizes.tokens(messages[use.result]))
        return self._cut(messages, ranked, _PREVIEW, wanted)

    def deep(self, messages: Sequence[Message], tokens: int, head: int) -> Cut:
        """All that follows the first cut is prefilled again, so little is kept and cuts are rare."""
        clearing, room = self._clearing, max(self.budget.compact_at - head, 0)
        results = [index for index, message in enumerate(messages) if message.role == "tool"]
        kept = set(results[max(len(results) - clearing.keep, 0) :])
        recent = len(messages) if self.budget.clears_all else self._recent(messages, _RECENT_SHARE * room)
        old = [
            use
            for use in self._movable(messages)
            if use.result < recent and use.result not in kept and not messages[use.result].is_failure
        ]
        again = [use for use in old if self._is_refetchable(use.call)]
        once = [use for use in old if not self._is_refetchable(use.call)]
        wanted = math.inf if self.budget.clears_all else tokens - head - _KEPT_SHARE * room
        cut = self._cut(messages, again, _PREVIEW, wanted)
        if wanted - self.sizes.total(messages) + self.sizes.total(cut.messages) > _SPARED_SHARE * room:
            cut = self._cut(messages, again + once, _PREVIEW, wanted)
        first = next((index for index, new in enumerate(cut.messages) if new is not messages[index]), recent)
        # Old recitations go where the cache is lost anyway.
        rest = [
            message
            for index, message in enumerate(cut.messages)
            if not (first < index < recent and message.change == ChangeKind.GOAL_RECITED)
        ]
        return replace(cut, messages=tuple(rest))

    @property
    def _clearing(self) -> Clearing:
        return self.budget.clearing or Clearing()

    def _recent(self, messages: Sequence[Message], tokens: float) -> int:
        """Where the recent messages begin. They include all that the model has not yet answered."""
        start = len(messages)
        while start and messages[start - 1].role != "assistant":
            start -= 1
        tokens -= self.sizes.total(messages[start:])
        while start and (tokens := tokens - self.sizes.tokens(messages[start - 1])) >= 0:
            start -= 1
        return start

    def _movable(self, messages: Sequence[Message]) -> Iterator[Use]:
        for use in uses(messages):
            result = messages[use.result]
            is_stored = all(url.startswith(IMAGE) for url in result.urls)
            stays = (
                result.change == ChangeKind.RESULT_OFFLOADED or not is_stored or defines_tools(result.text)
            )
            if not stays and use.call.name not in self._clearing.exclude:
                yield use

    def _is_refetchable(self, call: Call) -> bool:
        name = call.name.lower()
        return any(fnmatchcase(name, pattern.lower()) for pattern in self.budget.settings.refetchable)

    def _cut(
        self, messages: Sequence[Message], chosen: Iterable[Use], preview: int, wanted: float = math.inf
    ) -> Cut:
        """Takes results in the given order until `wanted` tokens are freed."""
        window, texts, inputs = list(messages), [], self._clearing.inputs
        for use in chosen:
            if wanted <= 0:
                break
            result, reply, call = window[use.result], window[use.reply], use.call
            own = [Text(variation.unwrapped(result), _source(call))]
            stub = _stub(own[0], preview)
            for number, url in enumerate(result.urls, 1):
                own.append(Text(url, f"{_source(call)} image {number}"))
                stub += f"\n[Its image {number} is hidden in {own[-1].reference}. Call store_read to see it.]"
            if call.arguments and (inputs is True or call.name in (inputs or ())):
                own.append(Text(json.dumps(call.arguments, ensure_ascii=False), f"{call.name} arguments"))
                stub += f"\n[The call's arguments are in {own[-1].reference}.]"
                calls = tuple(replace(one, arguments={}) if one is call else one for one in reply.calls)
                reply = replace(reply, calls=calls, change=ChangeKind.ARGUMENTS_OFFLOADED)
            compact = replace(result, parts=(stub,), media=(), change=ChangeKind.RESULT_OFFLOADED)
            saved = self.sizes.total([result, window[use.reply]]) - self.sizes.total([compact, reply])
            if saved > 0:
                window[use.reply] = reply
                window[use.result] = replace(compact, saved=saved)
                texts += own
                wanted -= saved
        return Cut(tuple(window), tuple(texts))


def _source(call: Call) -> str:
    """The path or URL among the arguments; without one, the call itself."""
    texts = {key: value for key, value in call.arguments.items() if isinstance(value, str) and value}
    place = next((value for key, value in texts.items() if _PLACE.search(key)), None)
    source = place or " ".join([call.name or "result", *texts.values()])
    return " ".join(source[: 500 if place else 100].splitlines())


def _stub(text: Text, preview: int) -> str:
    lines, size = text.body.removesuffix("\n").count("\n") + 1, len(text.body.encode())
    length = min(preview, len(text.body) // 8)
    # A small model skips a heading, and acts on words that come last.
    return (
        f"{clip(text.body, length) if length > _PREVIEW else text.body[:length]}\n"
        f"[The rest of {text.source} is hidden ({lines} lines, {size} bytes, {text.reference}). "
        "Call store_read to see it, or store_grep to search it.]"
    )
