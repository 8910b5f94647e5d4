"""A prefix cache like stock vLLM's, of hashes alone: whole blocks, and the least recently used goes first."""

import sys
from array import array
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from numpy.typing import NDArray

Blocks = NDArray[np.uint64]

_MAX_NODES = 100_000


def blocks_of(tokens: "array[int]", block: int, salt: int) -> Blocks:
    """A hash for each whole block, which stands for the salt and all tokens up to its end."""
    count = len(tokens) // block
    own = np.asarray(tokens)[: count * block].reshape(count, block) @ _weights(block)
    own += np.arange(count, dtype=np.uint64) + np.uint64(salt)
    return np.cumsum((own ^ own >> np.uint64(29)) * own, dtype=np.uint64)


@cache
def _weights(block: int) -> Blocks:
    return np.random.default_rng().integers(1 << 64, size=block, dtype=np.uint64)


@dataclass(eq=False, slots=True)
class _Node:
    """Blocks that follow its parent's. Prompts part only between nodes."""

    blocks: Blocks
    siblings: "dict[int, _Node]"  # its parent's children, by their first blocks
    children: "dict[int, _Node]" = field(default_factory=dict)


class ShadowCache:
    """A radix tree, so a prompt costs a step for each place where others part from it."""

    def __init__(self, capacity: int = sys.maxsize) -> None:
        """It is in blocks."""
        self._room = capacity
        self._roots: dict[int, _Node] = {}
        self._by_use: OrderedDict[_Node, None] = OrderedDict()  # a child always comes before its parent

    def serve(self, blocks: Blocks) -> int:
        """How many of the first blocks were there. Afterwards all are, and the oldest have made room."""
        path, children, found = list[_Node](), self._roots, 0
        while found < len(blocks) and (node := children.get(blocks.item(found))):
            own = node.blocks
            if found + len(own) > len(blocks) or own.item(-1) != blocks.item(found + len(own) - 1):
                node = self._split(
                    node, int(np.count_nonzero(own[: len(blocks) - found] == blocks[found:][: len(own)]))
                )
            path.append(node)
            children, found = node.children, found + len(node.blocks)
        if found < len(blocks) and path and not children:
            path[-1].blocks = np.concatenate([path[-1].blocks, blocks[found:]])
        elif found < len(blocks):
            path.append(children.setdefault(blocks.item(found), _Node(blocks[found:].copy(), children)))
        for node in reversed(path):
            self._by_use[node] = None
            self._by_use.move_to_end(node)
        self._room -= len(blocks) - found
        self._evict()
        return found

    def _split(self, node: _Node, length: int) -> _Node:
        """Returns the first part. The second keeps the node's age."""
        first = node.siblings[node.blocks.item(0)] = _Node(node.blocks[:length].copy(), node.siblings)
        node.blocks, node.siblings = node.blocks[length:].copy(), first.children
        first.children[node.blocks.item(0)] = node
        return first

    def _evict(self) -> None:
        """From a prompt's tail, as vLLM does."""
        while self._room < 0 or len(self._by_use) > _MAX_NODES:
            oldest = next(iter(self._by_use))
            if 0 < -self._room < len(oldest.blocks):
                oldest.blocks, self._room = oldest.blocks[: self._room].copy(), 0
            else:
                del self._by_use[oldest], oldest.siblings[oldest.blocks.item(0)]
                self._room += len(oldest.blocks)
