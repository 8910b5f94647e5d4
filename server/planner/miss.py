"""Why a prompt wasn't served from the cache."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os.path import commonprefix

import numpy as np

from warmline.server.changes import ChangeKind
from warmline.server.planner.encoding import flatten, images_in
from warmline.server.planner.ledger import Entry, Lineage
from warmline.server.planner.memory import unchain
from warmline.server.planner.view import View
from warmline.server.reply import Cause, Miss
from warmline.server.turn import Image, Message

ADVICE: dict[str, str] = {
    "cold": "A first turn has to be computed. Begin all conversations with the same instructions and tools.",
    "evicted": "The cache is too small for this traffic. Enlarge it, offload it, or set a breakpoint.",
    "system_changed": "Keep the instructions fixed, and send what changes as a later message.",
    "tools_changed": "Send the same tools in the same order at every turn, and narrow them with tool_choice.",
    "messages_changed": "Only append to the history. If it must be trimmed, trim rarely and deeply.",
    "template": "The chat template rewrites an earlier turn. Most often it drops reasoning.",
    "reduced": "The server cut the history to fit its window. A larger window is cut less often.",
}

_QUOTED = 32  # tokens on each side of a difference
_SHOWN = 200  # characters of them
_REDUCTIONS = (ChangeKind.RESULT_OFFLOADED, ChangeKind.ARGUMENTS_OFFLOADED, ChangeKind.REASONING_CLEARED)
_CUE_TOKENS = 32  # more than any template puts between a history and its reply


def lost_tokens(miss: Miss | None) -> int:
    """Those that had been computed before."""
    return miss.tokens if miss and miss.cause != "cold" else 0


@dataclass(frozen=True)
class Difference:
    """The text around a change, and the token at which the two prompts part."""

    token: int
    before: str
    was: str
    now: str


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
) -> Difference:
    before = flatten(unchain(earlier.pieces)) + earlier.generated[:-1]
    place = shared_length(before, tokens)
    old, new = _first_changed(earlier, lineage) if cause == "messages_changed" else (None, None)
    if old and new and old.role == new.role and old.text.strip() != new.text.strip():
        # An edit also brings the head or a note up to date, so the prompts may part long before it.
        was, now = old.text, new.text
    else:
        # Decoded with their context, since the place may be inside a character.
        was, now = (decode(own[max(place - _QUOTED, 0) : place + _QUOTED]) for own in (before, tokens))
    same = len(commonprefix([was, now]))  # noqa: RUF071 (these are texts, not paths)
    return Difference(place, was[:same][-_SHOWN:], was[same:][:_SHOWN], now[same:][:_SHOWN])


def _first_changed(earlier: Entry, lineage: Lineage) -> tuple[Message, Message] | tuple[None, None]:
    pairs = zip([*unchain(earlier.history), earlier.reply], lineage.history, strict=False)
    return next(
        ((old, new) for old, new in pairs if (old.meaning, old.urls) != (new.meaning, new.urls)), (None, None)
    )


def compare(
    earlier: Entry,
    lineage: Lineage,
    view: View,
    tokens: "array[int]",
    images: Sequence[tuple[int, Image]] = (),
) -> Comparison:
    """`images` are those among the tokens. Two images of one size have the same tokens."""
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
    head, told = lineage.head, earlier.view.told
    if view.shown is not earlier.view.shown or view.born != earlier.view.born:
        if head.text != told.text:
            return because("system_changed", head.where)
        if head.tools != told.tools or repr(head.tools) != repr(told.tools):
            return because("tools_changed", _first_tool(lineage, earlier))
    old, new = _first_changed(earlier, lineage)
    if old and new:
        if (
            new.change in _REDUCTIONS and new.change != old.change
        ) or new.change == ChangeKind.HISTORY_SUMMARISED:
            return because("reduced", new.where)
        return because("messages_changed", f"{new.where}{_field(old, new)}")
    if shared in swapped:  # behind the same URL
        return because("messages_changed", "images")
    has_lost_notes = view.notes[: len(earlier.view_before.notes)] != earlier.view_before.notes
    if view.shown is not earlier.view.shown or has_lost_notes:
        same_tools = head.toolset == view.shown.toolset
        return because("system_changed" if same_tools else "tools_changed", head.where)
    # A retry or a step back no longer wants the rest, and a note before the reply has moved it.
    noted = any(note.position == earlier.length for note in view.notes[len(earlier.view.notes) :])
    if len(lineage.history) <= earlier.length or (noted and shared >= len(prompt) - _CUE_TOKENS):
        return because("template", "", shared)
    return because("template", lineage.history[earlier.length].where)


def _first_tool(lineage: Lineage, earlier: Entry) -> str:
    pairs = enumerate(zip(earlier.view.told.tools, lineage.head.tools, strict=False))
    return next((f"tools[{index}]" for index, (old, new) in pairs if repr(old) != repr(new)), "tools")


def _field(old: Message, new: Message) -> str:
    if not new.where.endswith("]") or old.role != new.role:
        return ""
    if old.text.strip() != new.text.strip():
        return ".content"
    if old.reasoning.strip() != new.reasoning.strip():
        return ".reasoning"
    return ".tool_calls" if new.calls else ".content"
