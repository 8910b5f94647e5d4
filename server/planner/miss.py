"""Why a prompt wasn't served from the cache."""

from array import array
from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np

from warmline.server.changes import ChangeKind
from warmline.server.memory import unchain
from warmline.server.planner.ledger import Entry
from warmline.server.planner.plan import Plan
from warmline.server.rendering.encoding import Encoder, flatten, images_in
from warmline.server.reply import Cause, Miss
from warmline.server.turn import Message

ADVICE: dict[str, str] = {
    "cold": "A first turn has to be computed. Begin all conversations with the same instructions and tools.",
    "evicted": "The cache is too small for this traffic. Enlarge it, offload it, or set a breakpoint.",
    "system_changed": "Keep the instructions fixed, and declare what changes in them as volatile.",
    "tools_changed": "Send the same tools in the same order at every turn, and narrow them with tool_choice.",
    "messages_changed": "Only append to the history. If it must be trimmed, trim rarely and deeply.",
    "template": "The chat template rewrites an earlier turn. Most often it drops reasoning.",
    "reduced": "The server cut the history to fit its window. A larger window is cut less often.",
}

FAR = 2048  # tokens behind floating text; to compute fewer again is its price, and no miss

_REDUCTIONS = (ChangeKind.RESULT_OFFLOADED, ChangeKind.ARGUMENTS_OFFLOADED, ChangeKind.REASONING_CLEARED)
CUE_TOKENS = 32  # more than any template puts between a history and its reply


def lost_tokens(miss: Miss | None) -> int:
    """Those that had been computed before."""
    return miss.tokens if miss and miss.cause != "cold" else 0


@dataclass(frozen=True)
class Comparison:
    """A prompt beside an earlier turn. Counts are in tokens."""

    shared: int  # the beginning that is the same
    reusable: int  # what would be the same, had nothing changed
    earlier_prompt: int
    cause: Cause  # of the difference between `shared` and `reusable`
    where: str

    def miss(self, cached: int, block: int) -> Miss | None:
        """Only whole blocks are cached, so a loss within the last one is none."""
        lost = self.reusable // block * block - cached
        # Sliding-window and hybrid models keep no state inside a reply, so only the prompt counts as evicted.
        evicted = min(self.shared, self.earlier_prompt - 1) // block * block - cached
        changed = self.reusable // block * block - max(self.shared // block * block, cached)
        if max(evicted, changed) <= 0:
            return None
        return Miss("evicted", "", lost) if evicted > changed else Miss(self.cause, self.where, lost)

    def change(self, block: int) -> Miss | None:
        """The miss if nothing is evicted."""
        return self.miss(self.shared // block * block, block)


def shared_length(first: "array[int]", second: "array[int]") -> int:
    size = min(len(first), len(second))
    different = np.flatnonzero(np.asarray(first)[:size] != np.asarray(second)[:size])
    return int(different[0]) if len(different) else size


def tokens_of(earlier: Entry, plan: Plan) -> "array[int]":
    """Its prompt and its reply. The engine never computes a reply's last token."""
    return flatten(unchain(earlier.pieces)) + earlier.reply(plan.request.history).tokens[:-1]


def sent_by(earlier: Entry, plan: Plan) -> list[Message]:
    """Its history as the client sent it, and its reply."""
    history = (earlier.sent.get(at, one) for at, one in enumerate(unchain(earlier.history)))
    return [*history, earlier.reply(plan.request.history).message]


def edited(earlier: Entry, plan: Plan) -> list[int]:
    """The messages that the client has changed. Those that are also rendered otherwise come first."""
    old, new = unchain(earlier.history), plan.draft.history
    pairs = enumerate(zip(sent_by(earlier, plan), plan.request.history, strict=False))
    changed = [at for at, (was, now) in pairs if not _is_same(was, now)]
    return sorted(changed, key=lambda at: at < len(old) and _is_same(old[at], new[at]))


def miss_of(plan: Plan, cached: int, block: int, encoder: Encoder) -> Miss | None:
    if plan.previous is None:
        lost = (len(plan.tokens) - 1) // block * block - cached
        return Miss("cold", "", len(plan.tokens) - cached) if lost > 0 or not cached else None
    comparison = compare(plan.previous, plan)
    miss = comparison.miss(cached, block)
    if miss and miss.cause != "evicted":  # new messages are no loss, even in a prompt that has grown shorter
        history, known = plan.request.history, {one.identity for one in sent_by(plan.previous, plan)}
        replied = max((at for at, one in enumerate(history, 1) if one.role == "assistant"), default=0)
        old = (at for at, one in enumerate(history, 1) if one.identity in known and not one.change)
        first = max([replied, *old])  # what the server adds, such as a recited goal, may repeat itself
        if first < len(history) and (span := plan.prompt.span(("history", first))):
            reusable = min(encoder.offset(plan.prompt.pieces, span.start), comparison.reusable)
            miss = replace(comparison, reusable=max(reusable, comparison.shared)).miss(cached, block)
    return Miss("evicted", "", miss.tokens) if miss and plan.cold else miss


def compare(earlier: Entry, plan: Plan) -> Comparison:
    before, tokens = tokens_of(earlier, plan), plan.tokens
    # Equal-sized images have identical placeholder tokens, so compare their hashes too.
    pieces = plan.prompt.pieces if plan.request.turn.images else []
    images = zip(images_in(unchain(earlier.pieces)) if pieces else [], images_in(pieces), strict=False)
    swapped = [at for (at, old), (_, new) in images if old != new]
    reusable = min(len(before), len(tokens) - 1)  # the engine always computes a prompt's last token
    shared = min([shared_length(before, tokens), reusable, *swapped])

    def because(cause: Cause, where: str, is_lost: bool = True) -> Comparison:
        return Comparison(shared, reusable if is_lost else shared, earlier.tokens, cause, where)

    if shared == reusable:
        return because("template", "")
    request, view, was = plan.request, plan.view, earlier.view
    head, history, changed = request.head, request.history, edited(earlier, plan)
    is_relaid = view.shown is not was.shown or view.born != was.born
    if is_relaid and view.told.text != was.told.text and request.revision(earlier.head.text, head.text).hunks:
        return because("system_changed", head.where)
    if is_relaid and repr(head.tools) != repr(earlier.head.tools):
        pairs = enumerate(zip(earlier.head.tools, head.tools, strict=False))
        return because(
            "tools_changed", next((f"tools[{at}]" for at, (a, b) in pairs if repr(a) != repr(b)), "tools")
        )
    lost = next((old for old, new in zip_longest(was.notes, view.notes) if old and old != new), None)
    shown = [*unchain(earlier.history), earlier.reply(history).message]
    is_first = changed and (is_relaid or not lost or changed[0] < lost.position)
    if is_first and not _is_same(shown[at := changed[0]], plan.draft.history[at]):
        return because(*_of_message(sent_by(earlier, plan)[at], history[at]))
    if shared in swapped:  # behind the same URL
        return because("messages_changed", "images")
    if lost and lost.change.kind == ChangeKind.TEXT_FLOATED and not is_relaid:
        is_price = lost.position >= earlier.length - 1 or reusable - shared < FAR
        in_head = lost.change.where == head.where and head.system
        return because("system_changed" if in_head else "messages_changed", lost.change.where, not is_price)
    # A retry or a step back no longer wants the rest.
    if not is_relaid and len(history) <= earlier.length:
        return because("template", "", False)
    if is_relaid or lost:
        return because(
            "system_changed" if head.toolset == view.shown.toolset else "tools_changed", head.where
        )
    # A note before the reply has moved it.
    noted = any(note.position == earlier.length for note in view.notes[len(was.notes) :])
    return because(
        "template", history[earlier.length].where, not noted or shared < earlier.tokens - CUE_TOKENS
    )


def _is_same(old: Message, new: Message) -> bool:
    return (old.meaning, old.urls) == (new.meaning, new.urls)


def _of_message(old: Message, new: Message) -> tuple[Cause, str]:
    is_summary = new.change == ChangeKind.HISTORY_SUMMARISED and new.parts[-1:] != old.parts[-1:]
    if is_summary or (new.change in _REDUCTIONS and new.change != old.change):
        return "reduced", new.where
    return "messages_changed", f"{new.where}{_field(old, new)}"


def _field(old: Message, new: Message) -> str:
    if not new.where.endswith("]") or old.role != new.role:
        return ""
    if old.text.strip() != new.text.strip():
        return ".content"
    if old.reasoning.strip() != new.reasoning.strip():
        return ".reasoning"
    return ".tool_calls" if new.calls else ".content"
