"""Structures that share what is common, and know how much memory is alive."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass
class Meter:
    """A count of the bytes that are alive."""

    used: int = 0


class Charge:
    """Bytes on a meter, for as long as something refers to them, so shared data counts once."""

    __slots__ = ("_meter", "size")

    def __init__(self, meter: Meter, size: int) -> None:
        self._meter, self.size = meter, size
        meter.used += size

    def __del__(self) -> None:
        self._meter.used -= self.size


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Chain(Generic[T]):
    """A list that shares its beginning with the list that it was made from."""

    before: "Chain[T] | None"
    items: tuple[T, ...]
    charge: Charge


def links_of(chain: Chain[T] | None) -> list[Chain[T]]:
    """From the first."""
    links = []
    while chain:
        links.append(chain)
        chain = chain.before
    return links[::-1]


def unchain(chain: Chain[T] | None) -> list[T]:
    return [item for link in links_of(chain) for item in link.items]


def extend(chain: Chain[T] | None, items: Iterable[T], meter: Meter, size: int = 0) -> Chain[T]:
    """`size` is what the items hold, if they don't count it themselves."""
    added = tuple(items)
    return Chain(chain, added, Charge(meter, 200 + 8 * len(added) + size))


def rechain(
    chain: Chain[T] | None, items: list[T], meter: Meter, size: Callable[[T], int] = lambda _: 0
) -> Chain[T]:
    """A chain of `items` that shares the longest beginning that it can with `chain`."""
    chain, length = beginning(chain, items)
    # The last item gets a link of its own: in a prompt it is the cue, which the next turn replaces.
    added = items[length:]
    for part in filter(None, (added[:-1], added[-1:])):
        chain = extend(chain, part, meter, sum(map(size, part)))
    return chain or extend(None, (), meter)


def beginning(chain: Chain[T] | None, items: Sequence[T]) -> tuple[Chain[T] | None, int]:
    """The links with which `items` begin, and how many items they hold."""
    shared, length = None, 0
    for link in links_of(chain):
        if tuple(items[length : length + len(link.items)]) != link.items:
            break
        shared, length = link, length + len(link.items)
    return shared, length
