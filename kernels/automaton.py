"""A grammar as a DFA that is built as it is used, with one packed row of allowed tokens for each state."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmline.kernels.grammar import LexemeNode, LiteralNode, Node, Progress
from warmline.kernels.lexeme import DEAD, MAX_STATES
from warmline.kernels.vocabulary import Row, Suffixes, Tokens, Vocabulary

MAX_STACKS = 4096  # an ambiguous schema can double its readings at each level; past this the rest are dropped


@dataclass(eq=False, slots=True)
class Stack:
    """One reading of the text so far: the node being matched, and what must follow it."""

    node: Node
    progress: Any
    below: "Stack"
    ready: "tuple[Stack, ...] | None" = None  # the stacks that take a byte, once this one is expanded


_END = Stack(Node(), None, None)  # type: ignore[arg-type]
_END.ready = (_END,)


@dataclass(eq=False, slots=True)
class State:
    """A state of the DFA: all readings of the text so far."""

    stacks: tuple[Stack, ...]
    accepting: bool
    after: "dict[int, State | None]" = field(default_factory=dict)
    row: Row | None = None


class Automaton:
    """A DFA over bytes. Every method only adds to caches, so grammars share their common states."""

    def __init__(self) -> None:
        self._stacks: dict[tuple[Node, Any, Stack], Stack] = {}
        self._states: dict[frozenset[Stack], State] = {}

    def start(self, node: Node) -> State:
        return self._state(self._ready(self._push(node, node.start, _END)))

    def step(self, state: State, text: bytes) -> State | None:
        """The state after `text`, or None if the grammar refuses it."""
        for byte in text:
            if byte not in state.after:
                stacks = list(self._advance(state.stacks, byte))
                state.after[byte] = self._state(stacks) if stacks else None
            if (following := state.after[byte]) is None:
                return None
            state = following
        return state

    def alike_bytes(self, state: State) -> tuple[list[int], NDArray[np.intp]]:
        """An example of each kind of byte that the state treats alike, and each byte's kind."""
        marks, pending = np.zeros(256, np.int64), list(state.stacks)
        for stack in pending:
            special: list[int] = []
            if isinstance(stack.node, LiteralNode):
                special = [stack.node.text[stack.progress]]
            elif isinstance(stack.node, LexemeNode):
                by_target = marks * (MAX_STATES + 1) + stack.node.lexeme.edges[stack.progress.state] + 1
                marks = np.unique(by_target, return_inverse=True)[1]
                special = [text[0] for text in stack.progress.banned]
                pending += self._ready(stack.below) if _may_end(stack) else ()
            for byte in special:
                marks[byte] = 256 + byte
        _, examples, kinds = np.unique(marks, return_index=True, return_inverse=True)
        return examples.tolist(), kinds

    def _push(self, node: Node, progress: Any, below: Stack) -> Stack:
        key = (node, progress, below)
        return self._stacks.get(key) or self._stacks.setdefault(key, Stack(*key))

    def _state(self, stacks: Iterable[Stack]) -> State:
        unique = tuple(dict.fromkeys(stacks))[:MAX_STACKS]
        key = frozenset(unique)
        return self._states.get(key) or self._states.setdefault(key, State(unique, self._accepts(unique)))

    def _ready(self, stack: Stack) -> tuple[Stack, ...]:
        if stack.ready is None:
            ready, seen, pending = [], {stack}, [stack]
            for current in pending:
                if current is _END or isinstance(current.node, LiteralNode | LexemeNode):
                    ready.append(current)
                    continue
                for items in current.node.expand(current.progress):
                    top = current.below
                    for node, progress in reversed(items):
                        top = self._push(node, progress, top)
                    if top not in seen and len(pending) < 16 * MAX_STACKS:
                        seen.add(top)
                        pending.append(top)
            stack.ready = tuple(ready)
        return stack.ready

    def _accepts(self, stacks: Iterable[Stack]) -> bool:
        return any(
            stack is _END or (_may_end(stack) and self._accepts(self._ready(stack.below))) for stack in stacks
        )

    def _advance(self, stacks: Iterable[Stack], byte: int) -> Iterable[Stack]:
        for stack in stacks:
            node = stack.node
            if isinstance(node, LiteralNode):
                if node.text[stack.progress] == byte:
                    yield from self._past_byte(stack, node)
            elif isinstance(node, LexemeNode):
                state, least, most, banned = stack.progress
                if (target := int(node.lexeme.edges[state, byte])) == DEAD:
                    if _may_end(stack) and bytes([byte]) not in banned:
                        yield from self._advance(self._ready(stack.below), byte)
                    continue
                if node.lexeme.final[state]:
                    if most == 0:
                        continue
                    least, most = max(least - 1, 0), most and most - 1
                banned = frozenset(text[1:] for text in banned if text[0] == byte)
                yield self._push(node, Progress(target, least, most, banned), stack.below)

    def _past_byte(self, stack: Stack, literal: LiteralNode) -> tuple[Stack, ...]:
        if stack.progress + 1 < len(literal.text):
            return (self._push(literal, stack.progress + 1, stack.below),)
        return self._ready(stack.below)


def _may_end(stack: Stack) -> bool:
    node, progress = stack.node, stack.progress
    return isinstance(node, LexemeNode) and bool(node.lexeme.final[progress.state]) and not progress.least


class TokenAutomaton(Automaton):
    """An automaton that also knows each state's row of allowed tokens. Equal rows are stored once."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self._rows: dict[int, Row] = {}

    @property
    def nbytes(self) -> int:
        """Roughly the memory held."""
        return 250 * len(self._stacks) + 600 * len(self._states) + 4 * self.vocabulary.words * len(self._rows)

    def advance(self, state: State, token: int) -> State | None:
        text = self.vocabulary.tokens[token]
        return self.step(state, text) if text else None

    def row(self, state: State) -> Row:
        """The tokens that `advance` takes in this state. Stop tokens are the caller's business."""
        if state.row is None:
            # Far from its length limits, a string allows the same tokens at every position.
            twin = self._state(map(self._within_reach, state.stacks))
            if twin.row is None:
                allowed: list[Tokens] = []
                self._collect(self.vocabulary.root, twin.stacks, allowed)
                row = self.vocabulary.pack(allowed)
                known = self._rows.setdefault(hash(row.tobytes()), row)
                twin.row = known if known is row or (known == row).all() else row
            state.row = twin.row
        return state.row

    def explore(self, start: State) -> None:
        """Makes a row for each place in each node that `start` leads to, whatever lies below it."""
        states, seen = [start], set[tuple[Node, Any]]()
        for state in states:
            self.row(state)
            for byte in self.alike_bytes(state)[0]:
                following = self.step(state, bytes([byte]))
                places = {(one.node, one.progress) for one in following.stacks} if following else set()
                if following and not places <= seen:
                    seen |= places
                    states.append(following)

    def _within_reach(self, stack: Stack) -> Stack:
        if not isinstance(stack.node, LexemeNode):
            return stack
        state, least, most, banned = stack.progress
        reach = self.vocabulary.longest
        near = Progress(state, min(least, reach + 1), None if most is None or most >= reach else most, banned)
        return self._push(stack.node, near, stack.below)

    def _collect(self, tokens: Suffixes, stacks: Iterable[Stack], allowed: list[Tokens]) -> None:
        """Walk the trie and the grammar together. A lexeme is crossed in one cached jump."""
        for stack in stacks:
            node = stack.node
            if isinstance(node, LiteralNode):
                if node.text[stack.progress] in tokens.first_bytes:
                    inside, beyond = tokens.along(node.text[stack.progress :])
                    allowed.append(inside)
                    if beyond:
                        self._collect(beyond, self._ready(stack.below), allowed)
            elif isinstance(node, LexemeNode):
                passage = tokens.through(node.lexeme, *stack.progress)
                allowed.append(passage.inside)
                for rest in filter(None, (passage.beyond, passage.skipping)):
                    self._collect(rest, self._ready(stack.below), allowed)
