"""How long the engine's steps take, as measured on the hardware and the model at hand."""

from dataclasses import dataclass

_FIRST_CHUNK = 2048  # tokens, until both kinds of step have been timed
_LEAST_CHUNK = 32
_TIMED_PREFILL = 128  # tokens in a step from which its time says how fast prefill is
_DOMINANT = 3  # times a decoding step: a step this long was bound by its prefill
_ENOUGH = 32  # decoding steps


class Mean:
    """A running mean that forgets."""

    def __init__(self, samples: int) -> None:
        self.value, self.count, self._samples = 0.0, 0, samples

    def add(self, sample: float) -> None:
        self.count += 1
        self.value += (sample - self.value) / min(self.count, self._samples)


class Line:
    """A running least-squares fit of a cost that doesn't fall as its cause grows, and is never below 0."""

    def __init__(self, samples: int) -> None:
        self._x, self.mean, self._xx, self._xy = (Mean(samples) for _ in range(4))

    def add(self, x: float, y: float) -> None:
        self._x.add(x)
        self.mean.add(y)
        self._xx.add(x * x)
        self._xy.add(x * y)

    @property
    def slope(self) -> float:
        """0 while all samples are alike."""
        x, y = self._x.value, self.mean.value
        spread = self._xx.value - x * x
        return min(max((self._xy.value - x * y) / spread, 0), 0.9 * y / x) if spread > x * x / 100 > 0 else 0

    def at(self, x: float) -> float:
        return self.mean.value + self.slope * (x - self._x.value)


@dataclass(frozen=True)
class StepLoad:
    """The work of one step, in tokens."""

    decoded: int  # with drafts
    prefilled: int
    context: int  # that it reads
    position: float  # the mean of the prefilled ones in their prompts


class StepTimes:
    """What a step costs that only decodes, and what a prefilled token costs."""

    def __init__(self) -> None:
        self._by_context, self._by_tokens, self._prefill = Line(4096), Line(256), Line(256)

    def add(self, load: StepLoad, seconds: float) -> None:
        usual = self._by_context.at(load.context)
        if load.prefilled >= _TIMED_PREFILL and seconds > _DOMINANT * usual:
            self._prefill.add(load.position, seconds / load.prefilled)
        elif load.decoded and not load.prefilled:
            seconds = min(seconds, 4 * usual or seconds)  # a stall is not a cost
            self._by_context.add(load.context, seconds)
            self._by_tokens.add(load.decoded, seconds)

    def chunk(self, context: int, position: float, share: float) -> int:
        """The tokens at `position` that take `share` times as long to prefill as the step takes to decode."""
        decode_s, token_s = self._by_context.at(context), self._prefill.at(position)
        return max(int(share * decode_s / token_s), _LEAST_CHUNK) if decode_s and token_s else _FIRST_CHUNK

    @property
    def token_s(self) -> float:
        """To prefill a token at a prompt's beginning. 0 until it is known."""
        return self._prefill.at(0)

    @property
    def token_share(self) -> float:
        """What one more token adds to a decoding step, as a share of that step. 0 until it is known."""
        steps = self._by_tokens
        return steps.slope / steps.mean.value if steps.mean.count >= _ENOUGH else 0
