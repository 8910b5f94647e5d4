"""How sure a ratio of paired measurements is."""

from collections.abc import Sequence

import numpy as np

_RESAMPLES = 10_000


def ratio(first: Sequence[float], second: Sequence[float]) -> str:
    """That of their sums, with a 95% interval from resampling the pairs."""
    pairs = np.array([first, second])
    drawn = pairs[:, np.random.default_rng(0).integers(len(first), size=(_RESAMPLES, len(first)))].sum(-1)
    low, high = np.percentile(drawn[0] / drawn[1], [2.5, 97.5])
    return f"{pairs[0].sum() / pairs[1].sum():.2f}x ({low:.2f} to {high:.2f})"
