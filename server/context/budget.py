"""What the config, the request and the vendors' fields ask for, as one set of limits in tokens."""

from dataclasses import dataclass, replace

from warmline.server.config import ContextSettings
from warmline.server.turn import Clearing, Edits, Summarising

_COLD_SHARE = 0.7  # of the usual trigger: a cut costs nothing when the cache has lost the prompt anyway


@dataclass(frozen=True)
class Budget:
    """The limits of one request's window, in tokens, and the means that may keep it within them."""

    settings: ContextSettings
    longest: int  # prompt that the model takes
    window: int  # no prompt is longer, unless the store or a summary fails
    ceiling: int  # a longer prompt is reduced by any means that are on
    clearing: Clearing | None  # None turns compaction off
    summarising: Summarising | None  # None turns summaries off
    clears_all: bool  # as Anthropic does; else only as much as is needed
    hands_over: bool  # a summary goes to the client, which sends it back
    offers_tools: bool  # from the first turn; else only once something is stored

    @property
    def reduces(self) -> bool:
        return bool(self.clearing or self.summarising)

    @property
    def compact_at(self) -> int:
        return _at_most(self.clearing.trigger_tokens if self.clearing else None, self.ceiling)

    @property
    def cold_at(self) -> int:
        return self.compact_at if self.clears_all else int(_COLD_SHARE * self.compact_at)

    @property
    def summarise_at(self) -> int:
        return _at_most(self.summarising.trigger_tokens if self.summarising else None, self.ceiling)


def budget_for(
    asked: ContextSettings | None, configured: ContextSettings | None, edits: Edits, longest: int
) -> Budget:
    """The request overrules the config key by key. `longest` is the model's longest prompt."""
    own = (asked or configured or ContextSettings(enabled=False)).enabled
    settings = (configured or ContextSettings()).model_copy(
        update=asked.model_dump(exclude_unset=True) if asked else {}
    )
    window = _at_most(settings.window if own else None, longest)
    clearing, summarising = edits.clearing, edits.summarising
    if own:
        at = int(settings.compact_at * window)
        clearing = clearing or Clearing(trigger_tokens=at, keep=0, at_least=window // 10)
        summarising = summarising or Summarising()
    else:
        settings = settings.model_copy(update={"recite_every": 0, "vary": False, "result_tokens": window})
    if clearing and clearing.trigger_tokens is None and clearing.trigger_uses is None:
        clearing = replace(clearing, trigger_tokens=min(100_000, int(settings.compact_at * window)))
    return Budget(
        settings,
        longest,
        window,
        int(settings.summarise_at * window),
        clearing,
        summarising,
        clears_all=edits.clearing is not None,
        hands_over=edits.summarising is not None,
        offers_tools=own or bool(clearing or (summarising and not summarising.now)),
    )


def _at_most(value: int | None, most: int) -> int:
    return most if value is None else min(value, most)
