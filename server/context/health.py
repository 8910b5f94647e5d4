"""What a turn's window is made of, and how much of it the model still uses."""

from collections.abc import Collection, Sequence

import numpy as np

from warmline.server.context.sizes import Sizes
from warmline.server.reply import Composition, Health
from warmline.server.turn import INSTRUCTING, Message, Tool

DECISIONS = 5
_RARE = 3  # a word that is in more of the other messages than this points at none of them
# Each part's share of a window that suits a long task, as a rule of thumb.
HEALTHY = {
    "instructions": (0.05, 0.10),
    "tools": (0.10, 0.15),
    "history": (0.30, 0.40),
    "task_material": (0.30, 0.40),
    "free": (0.15, 0.20),
}
_MOST_TOOLS, _TOOLS_SHARE, _INSTRUCTIONS_SHARE = 20, HEALTHY["tools"][1], HEALTHY["instructions"][1]


def assess(
    messages: Sequence[Message], tools: Collection[Tool], tokens: int, window: int, sizes: Sizes
) -> Health:
    """`tokens` is the prompt's exact length. Its parts are counted outside the template, so they are near."""
    instructions = sizes.total([one for one in messages if one.role in INSTRUCTING and not one.change])
    instructions = min(instructions, tokens)
    defined = min(sum(sizes.tool(tool).tokens for tool in tools), tokens - instructions)
    rest = tokens - instructions - defined
    material = min(sizes.total([one for one in messages if one.role == "tool"]), rest)
    warnings = {}
    if defined > _TOOLS_SHARE * window:
        warnings["tools_share"] = f"tools take {defined / window:.1%} of the window, over {_TOOLS_SHARE:.0%}"
    if len(tools) > _MOST_TOOLS:
        warnings["tools_count"] = f"there are {len(tools)} tools, over {_MOST_TOOLS}"
    if instructions > _INSTRUCTIONS_SHARE * window:
        warnings["instructions_share"] = (
            f"instructions take {instructions / window:.1%} of the window, over {_INSTRUCTIONS_SHARE:.0%}"
        )
    return Health(
        window,
        tokens,
        round(tokens / window, 4),
        Composition(instructions, defined, rest - material, material, max(window - tokens, 0)),
        round(min(_stale_tokens(messages, tools, sizes) / tokens, 1), 4),
        warnings,
    )


def _stale_tokens(messages: Sequence[Message], tools: Collection[Tool], sizes: Sizes) -> int:
    """The tools that the last decisions didn't call, and the earlier messages that they didn't quote.

    A decision is a reply. To quote a message is to use one of its rare words. Instructions, the user's
    latest message and all that follows the first of those decisions count as drawn on.
    """
    replies = [index for index, message in enumerate(messages) if message.role == "assistant"][-DECISIONS:]
    if not replies:
        return 0
    decisions = [messages[index] for index in replies]
    called = {call.name for decision in decisions for call in decision.calls}
    stale = sum(sizes.tool(tool).tokens for tool in tools if tool.name not in called)
    request = next((message for message in reversed(messages) if message.role == "user"), None)
    before = (one for one in messages[: replies[0]] if one.change or one.role not in INSTRUCTING)
    if not (earlier := sizes.messages([one for one in before if one is not request])):
        return stale
    parts = [profile.words for profile in earlier]
    words, said = np.concatenate(parts), np.concatenate([one.words for one in sizes.messages(decisions)])
    # A table of the hashes' last bits rules out most words far faster than `isin` does.
    table = np.zeros(1 << 16, bool)
    table[said.astype(np.uint16)] = True
    used = np.flatnonzero(table[words.astype(np.uint16)])
    used = used[np.isin(words[used], said)]
    owners = np.searchsorted(np.cumsum([*map(len, parts)]), used, "right")
    _, kinds, counts = np.unique(words[used], return_inverse=True, return_counts=True)
    quoted = set(owners[counts[kinds] <= _RARE].tolist())
    return stale + sum([one.tokens for one in earlier]) - sum(earlier[index].tokens for index in quoted)
