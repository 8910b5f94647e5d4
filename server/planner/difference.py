"""The change that caused a miss, as a short diff for people to read."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rapidfuzz.distance import Postfix, Prefix

from warmline.server.planner.diff import spelled
from warmline.server.planner.miss import edited, sent_by, shared_length, tokens_of
from warmline.server.planner.plan import Plan
from warmline.server.planner.revision import Revision
from warmline.server.rendering.template import chat_call
from warmline.server.reply import Miss
from warmline.server.turn import Message

_SHOWN = 200  # characters of each part of a difference
_QUOTED = 32  # tokens on each side of the place where two prompts part
_WORD = re.compile(r"[^\s,;{}\[\]\"\u2e80-\ud7ff\uff00-\uffef]{0,24}")  # as much as is worth showing whole


@dataclass(frozen=True)
class Difference:
    """A change with the text around it, and the token at which the two prompts part."""

    token: int
    before: str
    was: str
    now: str
    after: str = ""


def difference(plan: Plan, miss: Miss | None, decode: Callable[[Sequence[int]], str]) -> Difference | None:
    """None unless the miss comes from a change, and the earlier turn can be no other conversation's."""
    if not (plan.previous and miss and miss.cause != "evicted" and plan.request.turn.conversation.may_quote):
        return None
    token = shared_length(earlier := tokens_of(plan.previous, plan), plan.tokens)
    if (found := culprit(plan, miss)) is None:
        # The template changed it. Tokens are decoded in context, since one may split a character.
        was, now = (
            decode(own[max(token - _QUOTED, 0) : token + 2 * _QUOTED]) for own in (earlier, plan.tokens)
        )
        same = Prefix.similarity(was, now)
        resumes = ((at, now.find(was[at : at + 12], same)) for at in range(same, len(was) - 11))
        old_end, new_end = next((pair for pair in resumes if pair[1] >= 0), (len(was), len(now)))
        return _narrowed(Difference(token, was[:same], was[same:old_end], now[same:new_end], now[new_end:]))
    revision, hunk = found
    was, now = (spelled(revision.side(hunk, side)) for side in ("old", "new"))
    if come := revision.side(hunk, "new"):
        start, end = come[0].start, come[-1].end
    else:  # the text that went takes its line break along
        start = end = revision.units[hunk.start - 1].end if hunk.start else 0
        was = (" ", "\n", "\n\n")[revision.units[hunk.start].breaks] * bool(start) + was
    return _narrowed(Difference(token, revision.new[:start], was, now, revision.new[end:]))


def culprit(plan: Plan, miss: Miss) -> tuple[Revision, range] | None:
    """In the client's two requests, the first change that no note or floating text could stand for."""
    assert plan.previous
    request, earlier, texts = plan.request, plan.previous, ["", ""]
    if miss.cause == "system_changed":
        texts = [earlier.head.text, request.head.text]
    elif miss.cause == "tools_changed":
        heads = earlier.head, request.head
        texts = ["\n".join(_json(one.definition()["function"]) for one in head.tools) for head in heads]
    elif miss.cause in ("messages_changed", "reduced") and (changed := edited(earlier, plan)):
        sent, now = sent_by(earlier, plan)[changed[0] :], request.history[changed[0]]
        is_gone = any(one.identity == now.identity for one in sent[1:])
        texts = [_written(sent[0]), "" if is_gone else _written(now)]
    if not (ranked := (revision := request.revision(*texts)).hunks):
        return None
    if request.takes_notes:
        ranked = [*(revision.withdrawing if request.is_proven else ()), *revision.replacing, *ranked]
    floated = "\n".join(one.text for one in earlier.view.floating.values())
    in_place = (
        hunk
        for hunk in ranked
        if not all(unit.text in floated for unit in revision.side(hunk, "old") or revision.side(hunk, "new"))
    )
    return revision, next(in_place, ranked[0])


def _narrowed(whole: Difference) -> Difference:
    """What both forms begin or end with becomes context, but for the rest of a word that has changed."""
    was, now = whole.was, whole.now
    start = Prefix.similarity(was, now)
    end = Postfix.similarity(was[start:], now[start:])
    start -= _word(was[:start][::-1])
    end -= _word(was[len(was) - end :])
    old, new = (text[start : len(text) - end] for text in (was, now))
    after = "" if max(len(old), len(new)) > _SHOWN else was[len(was) - end :] + whole.after
    before = whole.before + was[:start]
    return Difference(whole.token, before[-_SHOWN:], old[:_SHOWN], new[:_SHOWN], after[:_SHOWN])


def _word(text: str) -> int:
    return match.end() if (match := _WORD.match(text)) else 0


def _written(message: Message) -> str:
    calls = (_json(chat_call(call, encode_arguments=False)["function"]) for call in message.calls)
    images = (f"[image {url[-40:]}]" for url in message.urls)
    return "\n\n".join(filter(None, [message.reasoning, *message.parts, *calls, *images]))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
