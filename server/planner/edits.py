"""What a client changed between two of its requests, and which of that cost the cache."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rapidfuzz.distance import Postfix, Prefix

from warmline.kernels.lazy import cached_property
from warmline.server.planner.diff import spelled
from warmline.server.planner.ledger import Entry, Lineage
from warmline.server.planner.memory import unchain
from warmline.server.planner.parts import text_of
from warmline.server.planner.revision import Revision
from warmline.server.planner.template import chat_call
from warmline.server.turn import Message

_SHOWN = 200  # characters of each part of a difference
_QUOTED = 32  # tokens on each side of the place where two prompts part


@dataclass(frozen=True)
class Difference:
    """A change with the text around it, and the token at which the two prompts part."""

    token: int
    before: str
    was: str
    now: str
    after: str = ""


@dataclass(frozen=True)
class Edits:
    """A request beside an earlier one, both as the client sent them."""

    earlier: Entry
    lineage: Lineage
    shown: Sequence[Message] = ()  # the request's history, as it is rendered

    @cached_property
    def head(self) -> Revision:
        return Revision(text_of(self.earlier.sent_head.system), text_of(self.lineage.head.system))

    @cached_property
    def sent(self) -> list[Message]:
        """The earlier request's history, and its reply."""
        return [
            *(self.earlier.sent.get(at, one) for at, one in enumerate(self._was_shown)),
            self.earlier.reply,
        ]

    @cached_property
    def messages(self) -> list[int]:
        """Those that differ."""
        pairs = enumerate(zip(self.sent, self.lineage.history, strict=False))
        return [at for at, (old, new) in pairs if (old.meaning, old.urls) != (new.meaning, new.urls)]

    @cached_property
    def message(self) -> int | None:
        """The first of those that is also rendered otherwise."""
        old, new = self._was_shown, self.shown
        size = min(len(old), len(new))
        return next(
            (
                at
                for at in self.messages
                if at >= size or (old[at].meaning, old[at].urls) != (new[at].meaning, new[at].urls)
            ),
            None,
        )

    @property
    def blamed(self) -> int | None:
        return next(iter(self.messages), None) if self.message is None else self.message

    @cached_property
    def tool(self) -> int | None:
        """The first that differs."""
        pairs = enumerate(zip(self.earlier.sent_head.tools, self.lineage.head.tools, strict=False))
        return next((at for at, (old, new) in pairs if repr(old) != repr(new)), None)

    def texts(self, cause: str) -> tuple[str, str] | None:
        """The two texts that a cause of a miss lies in. None if it lies in neither request."""
        if cause == "system_changed":
            return self.head.old, self.head.new
        if cause == "tools_changed":
            heads = self.earlier.sent_head, self.lineage.head
            old, new = (
                "\n".join(_json(one.definition()["function"]) for one in head.tools) for head in heads
            )
            return old, new
        if cause not in ("messages_changed", "reduced") or (at := self.blamed) is None:
            return None
        was, now = self.sent[at], self.lineage.history[at]
        is_gone = any(one.identity == now.identity for one in self.sent[at + 1 :])
        return _written(was), "" if is_gone else _written(now)

    def difference(self, cause: str, token: int) -> Difference | None:
        """Of several changes in a text, it shows the first that no note or floating text stood for."""
        if not (texts := self.texts(cause)) or not (revision := Revision(*texts)).hunks:
            return None
        hunk = self.culprit(revision)
        was, now = (spelled(revision.side(hunk, side)) for side in ("old", "new"))
        come, (_, end) = revision.side(hunk, "new"), revision.ends_before(hunk)
        before, after = (
            revision.new[: come[0].start if come else end],
            revision.new[come[-1].end if come else end :],
        )
        if not come and end:  # the text that went takes its line break along
            was = (" ", "\n", "\n\n")[revision.units[hunk.start].breaks] + was
        return _narrowed(Difference(token, before, was, now, after))

    def culprit(self, revision: Revision) -> range:
        floated = "\n".join(one.text for one in self.earlier.view.floating.values())
        ranked = revision.hunks
        if self.lineage.turn.prefix == "stable":
            ranked = [
                *(revision.withdrawing if self.lineage.proves(self.earlier) else ()),
                *revision.replacing,
                *ranked,
            ]
        in_place = (
            hunk
            for hunk in ranked
            if not all(
                unit.text in floated for unit in revision.side(hunk, "old") or revision.side(hunk, "new")
            )
        )
        return next(in_place, ranked[0])

    @cached_property
    def _was_shown(self) -> list[Message]:
        return unchain(self.earlier.history)


def between_prompts(
    old: Sequence[int], new: Sequence[int], token: int, decode: Callable[[Sequence[int]], str]
) -> Difference:
    """For what a template changed. Tokens are decoded in context, since one may split a character."""
    was, now = (decode(own[max(token - _QUOTED, 0) : token + 2 * _QUOTED]) for own in (old, new))
    same = Prefix.similarity(was, now)
    resumes = ((at, now.find(was[at : at + 12], same)) for at in range(same, len(was) - 11))
    old_end, new_end = next((pair for pair in resumes if pair[1] >= 0), (len(was), len(now)))
    return _narrowed(Difference(token, was[:same], was[same:old_end], now[same:new_end], now[new_end:]))


def _narrowed(whole: Difference) -> Difference:
    """The whole words that both forms begin or end with become context."""
    was, now = (text.split(" ") for text in (whole.was, whole.now))
    first = min(Prefix.similarity(was, now), len(was) - 1, len(now) - 1)
    last = min(Postfix.similarity(was, now), len(was) - first - 1, len(now) - first - 1)
    before = whole.before + "".join(f"{word} " for word in was[:first])
    after = "".join(f" {word}" for word in was[len(was) - last :]) + whole.after
    old, new = (" ".join(words[first : len(words) - last]) for words in (was, now))
    is_cut = max(len(old), len(new)) > _SHOWN
    return Difference(
        whole.token, before[-_SHOWN:], old[:_SHOWN], new[:_SHOWN], "" if is_cut else after[:_SHOWN]
    )


def _written(message: Message) -> str:
    calls = (_json(chat_call(call, encode_arguments=False)["function"]) for call in message.calls)
    images = (f"[image {url[-40:]}]" for url in message.urls)
    return "\n\n".join(filter(None, [message.reasoning, *message.parts, *calls, *images]))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
