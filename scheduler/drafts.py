"""Cuts drafts to the part that is likely to pay for its place in the step.

On a GPU one length goes for the whole step. On a CPU each draft is cut by its odds: a proposer that matches
text drafts as much after a chance match of two tokens as in the middle of a long copy. What tells them apart
is the *streak*: how many tokens in a row the proposer has had right.
"""

from collections.abc import Sequence

from warmline.scheduler.timing import Mean

_LONGEST_STREAK = 16  # that has odds of its own
_SAMPLES = 256
# The most requests for so many drafts each. With short contexts a step then stays within about 200 tokens,
# up to which a GPU waits for memory and not for arithmetic.
_BY_BATCH = ((16, 7), (48, 3), (96, 1))
_LIKE_WEIGHTS = 250_000  # tokens of context that take as long to read as a dense model's weights, roughly
_LONGEST = 3  # times a step with no context: drafts go on to so many times the requests


def drafts_for(requests: int, context: int) -> int:
    """For each request of a step. Drafts share the reading of a context, so long ones allow more."""
    stretch = min(1 + context / _LIKE_WEIGHTS, _LONGEST)
    return next((drafts for most, drafts in _BY_BATCH if requests <= most * stretch), 0)


def most_drafts(limit: int) -> list[tuple[int, int, int]]:
    """vLLM's table of least requests, most requests and drafts, for the longest contexts."""
    ends = [0, *(most * _LONGEST for most, _ in _BY_BATCH), 1 << 20]
    drafts = [*(min(drafts, limit) for _, drafts in _BY_BATCH), 0]
    return [(ends[at] + 1, ends[at + 1], own) for at, own in enumerate(drafts)]


class DraftBudget:
    """The odds of drafts on one engine. It learns from what it cut too, and keeps no text past a request."""

    def __init__(self) -> None:
        self._odds = [Mean(_SAMPLES) for _ in range(_LONGEST_STREAK + 1)]  # of the next token, by streak
        for odds in self._odds:
            odds.add(1)
        self._gained = Mean(_SAMPLES)  # tokens a step, of all requests
        self._last: dict[str, tuple[int, int, Sequence[int]]] = {}  # streak, place, and the whole draft

    def stepped(self, tokens: int) -> None:
        self._gained.add(tokens)

    def length(self, request: str, output: Sequence[int], draft: Sequence[int], token_share: float) -> int:
        """How much of `draft` to verify. `token_share` is the part of a step's time that a token adds.

        A token pays if its odds exceed what the whole batch would have made in the time that it takes. So
        drafts shorten as the batch fills.
        """
        streak = self._streak(request, output)
        self._last[request] = streak, len(output), draft
        odds, price = 1.0, token_share * self._gained.value
        for kept in range(len(draft)):
            odds *= self._odds[min(streak + kept, _LONGEST_STREAK)].value
            if odds < price:
                return kept
        return len(draft)

    def _streak(self, request: str, output: Sequence[int]) -> int:
        streak, place, draft = self._last.get(request, (0, 0, ()))
        for drafted, made in zip(draft, output[place:], strict=False):
            self._odds[min(streak, _LONGEST_STREAK)].add(drafted == made)
            if drafted != made:
                return 0
            streak += 1
        return streak if draft else 0

    def forget(self, request: str) -> None:
        self._last.pop(request, None)
