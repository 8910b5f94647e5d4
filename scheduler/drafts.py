"""Cuts each draft to the part that is likely to pay for its place in the step.

A proposer that matches text drafts as much after a chance match of two tokens as in the middle of a long
copy. What tells them apart is the *streak*: how many tokens in a row the proposer has had right.
"""

from collections.abc import Sequence

from warmline.scheduler.timing import Mean

_LONGEST_STREAK = 16  # that has odds of its own
_SAMPLES = 256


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
