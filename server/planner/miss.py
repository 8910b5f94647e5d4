"""Why a prompt wasn't served from the cache."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from warmline.server.changes import ChangeKind
from warmline.server.planner.edits import Difference, Edits, between_prompts
from warmline.server.planner.encoding import flatten, images_in
from warmline.server.planner.ledger import Entry, Lineage
from warmline.server.planner.memory import unchain
from warmline.server.planner.view import View
from warmline.server.reply import Cause, Miss
from warmline.server.turn import Image, Message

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
_CUE_TOKENS = 32  # more than any template puts between a history and its reply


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


def difference(
    earlier: Entry,
    lineage: Lineage,
    tokens: "array[int]",
    cause: Cause,
    decode: Callable[[Sequence[int]], str],
    shown: Sequence[Message] = (),
) -> Difference:
    """Between the client's two requests, if the cause lies there, and else between the two prompts."""
    before = flatten(unchain(earlier.pieces)) + earlier.generated[:-1]
    place = shared_length(before, tokens)
    return Edits(earlier, lineage, shown).difference(cause, place) or between_prompts(
        before, tokens, place, decode
    )


def compare(
    earlier: Entry,
    lineage: Lineage,
    view: View,
    tokens: "array[int]",
    images: Sequence[tuple[int, Image]] = (),
    shown: Sequence[Message] = (),
) -> Comparison:
    """`shown` and `images` are the history and the images in the tokens. Two of one size have the same."""
    pieces = unchain(earlier.pieces)
    prompt = flatten(pieces)
    # The engine never computes a reply's last token, and always computes a prompt's last.
    before = prompt + earlier.generated[:-1]
    shared = min(shared_length(before, tokens), len(tokens) - 1)
    swapped = [at for (at, old), (_, new) in zip(images_in(pieces), images, strict=False) if old != new]
    shared = min([shared, *swapped])
    reusable = min(len(before), len(tokens) - 1)

    def because(cause: Cause, where: str, reusable: int = reusable) -> Comparison:
        return Comparison(shared, reusable, len(prompt), cause, where)

    if shared == reusable:
        return because("template", "")
    edits, head = Edits(earlier, lineage, shown), lineage.head
    is_relaid = view.shown is not earlier.view.shown or view.born != earlier.view.born
    told = (
        earlier.view_before if len(lineage.history) <= earlier.length and not view.floating else earlier.view
    )
    lost = next((old for old, new in zip_longest(told.notes, view.notes) if old and old != new), None)
    if lost and edits.message is not None and lost.position > edits.message:
        lost = None  # it went with the edit
    if is_relaid or (lost and lost.change.kind != ChangeKind.TEXT_FLOATED):
        # A note would have done for this change to the head, had the history not been edited.
        is_noted = lineage.turn.prefix == "stable" and lineage.proves(earlier) and edits.message is not None
        if (
            view.told.text != earlier.view.told.text
            and edits.head.hunks
            and not (is_noted and not edits.head.withdrawing)
        ):
            return because("system_changed", head.where)
        if repr(head.tools) != repr(earlier.sent_head.tools) and not is_noted:
            return because("tools_changed", "tools" if edits.tool is None else f"tools[{edits.tool}]")
    if edits.message is not None:
        return because(*_of_message(edits.sent[edits.message], lineage.history[edits.message]))
    if shared in swapped:  # behind the same URL
        return because("messages_changed", "images")
    if lost and lost.change.kind == ChangeKind.TEXT_FLOATED and not is_relaid:
        is_price = lost not in earlier.view_before.notes or reusable - shared < FAR
        cause: Cause = (
            "system_changed" if lost.change.where == head.where and head.system else "messages_changed"
        )
        return because(cause, lost.change.where, shared if is_price else reusable)
    if lost and not is_relaid and edits.messages and not edits.head.hunks:
        return because(*_of_message(edits.sent[edits.messages[0]], lineage.history[edits.messages[0]]))
    if is_relaid or lost:
        return because(
            "system_changed" if head.toolset == view.shown.toolset else "tools_changed", head.where
        )
    # A retry or a step back no longer wants the rest, and a note before the reply has moved it.
    noted = any(note.position == earlier.length for note in view.notes[len(earlier.view.notes) :])
    if len(lineage.history) <= earlier.length or (noted and shared >= len(prompt) - _CUE_TOKENS):
        return because("template", "", shared)
    return because("template", lineage.history[earlier.length].where)


def _of_message(old: Message, new: Message) -> tuple[Cause, str]:
    is_reduced = new.change in _REDUCTIONS and new.change != old.change
    if is_reduced or new.change == ChangeKind.HISTORY_SUMMARISED:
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
