"""Responses' `truncation: "auto"`: the oldest messages go when a prompt doesn't fit."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

from warmline.server.changes import Change, ChangeKind
from warmline.server.context.sizes import Sizes
from warmline.server.turn import Message, TooLong, Turn

_GAP = Message("user", ("[Earlier messages were left out.]",))
_FILLED = 7 / 8  # of the window at most, so that there is room for the reply


def shortened(turn: Turn, refusal: TooLong, sizes: Sizes) -> Iterator[Turn]:
    """Ever shorter turns, of which the first should fit. It counts tokens, so it is not for the event loop.

    Cuts lie a quarter of a window apart, counted from the history's start, so a cut stays for many turns.
    """
    starts = [at for at, message in enumerate(turn.history) if at and message.role in ("user", "assistant")]
    if not starts:
        return
    head = sizes.total(turn.head) + sum(sizes.tool(tool).tokens for tool in turn.tools)
    # Many templates drop earlier reasoning. The prompt's length tells whether this one does.
    bare = [replace(one, reasoning="") if one.reasoning else one for one in turn.history]
    sums = ([0, *accumulate(map(sizes.tokens, history))] for history in (turn.history, bare))
    before = min(sums, key=lambda one: abs(head + one[-1] - refusal.tokens))
    room, stride = refusal.limit * _FILLED - head, refusal.limit // 4
    while stride > max(room / 3, 1):
        stride //= 2

    def kept(start: int) -> int:
        return before[-1] - before[start]

    fitting = [at for at in starts if kept(at) <= room]
    firsts = {before[at] // max(stride, 1): at for at in reversed(starts)}
    cuts = [at for at in sorted(firsts.values()) if kept(at) <= room]
    if fitting and not (cuts and head + kept(cuts[0]) > refusal.limit / 2):  # among very large messages
        cuts.insert(0, fitting[0])
    for at in dict.fromkeys([*cuts, starts[-1]]):
        gap = [_GAP] if turn.history[at].role == "assistant" else []
        change = Change(ChangeKind.HISTORY_TRUNCATED, turn.history[at].where)
        messages = (*turn.head, *gap, *turn.history[at:])
        yield replace(turn, messages=messages, breakpoints=(), changes=(*turn.changes, change))
