"""Numbers within bounds as a lexeme, so that all tokens cross one at once and its states recur."""

from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from warmline.kernels.lexeme import Lexeme

WHOLE_DIGITS = 19
DECIMALS = 15  # what a double holds exactly, so that a client's parser sees the number that we checked
_UNIT = 10**DECIMALS


class _Place(NamedTuple):
    """How far a number has come. A side is -1, 0 or 1: its digits are below, on or above a bound's."""

    is_negative: bool = False
    digits: int = 0  # of the whole part, or after the point
    has_point: bool = False
    is_zero: bool = False  # the whole part, which then can't grow
    low_side: int = 0
    high_side: int = 0
    remainder: int = 0  # by the step, in units of the last decimal


def _sign(first: int | str, second: int | str) -> int:
    return 0 if first == second else 1 if first > second else -1  # type: ignore[operator]


class _Magnitudes:
    """The numbers of one sign."""

    def __init__(self, low: int, high: int, step: int, integer: bool) -> None:
        self.is_empty, self._step, self._integer = low > high, step, integer
        self._low, self._high = ((str(one // _UNIT), f"{one % _UNIT:0{DECIMALS}}") for one in (low, high))

    def successors(self, place: _Place) -> Iterator[tuple[int, _Place]]:
        at, has_point = place.digits, place.has_point
        if at and not (has_point or self._integer) and self._is_viable(pointed := self._pointed(place)):
            yield ord("."), pointed
        if place.is_zero or at == (DECIMALS if has_point else WHOLE_DIGITS):
            return
        for digit in "0123456789":
            if has_point:
                remainder = place.remainder + int(digit) * 10 ** (DECIMALS - at - 1)
            else:
                remainder = 10 * place.remainder + int(digit) * _UNIT
            following = place._replace(
                digits=at + 1,
                is_zero=not (at or has_point) and digit == "0",
                low_side=place.low_side or _sign(digit, self._low[has_point][at : at + 1]),
                high_side=place.high_side or _sign(digit, self._high[has_point][at : at + 1]),
                remainder=remainder % self._step,
            )
            if self._is_viable(following) if has_point else at < len(self._high[0]):
                yield ord(digit), following

    def is_final(self, place: _Place) -> bool:
        if not place.digits or place.remainder:
            return False
        place = place if place.has_point else self._pointed(place)
        is_low_met = place.low_side > 0 or (
            place.low_side == 0 and not self._low[1][place.digits :].strip("0")
        )
        return is_low_met and place.high_side <= 0

    def _pointed(self, place: _Place) -> _Place:
        """Once the whole part has ended, its length counts before its digits."""
        low = _sign(place.digits, len(self._low[0])) or place.low_side
        high = _sign(place.digits, len(self._high[0])) or place.high_side
        return _Place(place.is_negative, 0, True, False, low, high, place.remainder)

    def _is_viable(self, place: _Place) -> bool:
        """After the point: the decimals that are left can still reach a multiple."""
        is_near = -place.remainder % self._step < 10 ** (DECIMALS - place.digits)
        return is_near and place.low_side >= 0 >= place.high_side


@lru_cache(maxsize=256)
def numbers(
    low: Fraction | None, high: Fraction | None, integer: bool, step: Fraction | None
) -> Lexeme | None:
    """Bounds are closed, and all are multiples of the last decimal. None if that takes too many states."""
    most = 10 ** (WHOLE_DIGITS + DECIMALS) - 1
    first, last = -most if low is None else int(low * _UNIT), most if high is None else int(high * _UNIT)
    stride = int(step * _UNIT) if step else 1
    sides = [
        _Magnitudes(max(start, 0), min(end, most), stride, integer)
        for start, end in ((first, last), (-last, -first))
    ]

    def successors(place: _Place) -> Iterator[tuple[int, _Place]]:
        if place == _Place():
            yield ord("-"), _Place(is_negative=True)
        if not sides[place.is_negative].is_empty:
            yield from sides[place.is_negative].successors(place)

    try:
        return Lexeme.explore(_Place(), successors, lambda place: sides[place.is_negative].is_final(place))
    except ValueError:
        return None
