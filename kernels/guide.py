"""One sequence's way through a grammar."""

from collections.abc import Collection, Sequence

from warmline.kernels.automaton import State, TokenAutomaton
from warmline.kernels.grammar import build
from warmline.kernels.syntax import Grammar
from warmline.kernels.table import Table
from warmline.kernels.tabulate import tabulate
from warmline.kernels.vocabulary import Row, Vocabulary

MAX_CACHE_BYTES = 256 << 20


class Guide:
    """One sequence's place in a grammar, with the way there for rolling back."""

    def __init__(self, automaton: TokenAutomaton, start: State, stops: Collection[int]) -> None:
        self._automaton = automaton
        self._path = [start]
        self._stops = frozenset(stops)
        self._stop_row = automaton.vocabulary.pack([list(stops)])

    def fill(self, row: Row) -> None:
        """Write the allowed tokens into `row`."""
        state = self._path[-1]
        row[:] = self._automaton.row(state)
        if state.accepting:
            row |= self._stop_row

    def follow(self, tokens: Sequence[int]) -> list[State]:
        """The states after each of `tokens`, up to the first that is refused. Changes nothing."""
        state, states = self._path[-1], []
        for token in tokens:
            # A stop leaves the state as it is: under `ignore_eos` the mask must go on.
            stopped = state.accepting and token in self._stops
            if (following := state if stopped else self._automaton.advance(state, token)) is None:
                break
            states.append(state := following)
        return states

    def accept(self, tokens: Sequence[int]) -> bool:
        """Take all of `tokens`, or none."""
        states = self.follow(tokens)
        if len(states) < len(tokens):
            return False
        self._path += states
        return True

    def rollback(self, count: int) -> None:
        del self._path[max(len(self._path) - count, 1) :]

    def reset(self) -> None:
        del self._path[1:]


class Guides:
    """A maker of guides that share one automaton. It begins a new one when that has grown too large."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._automaton = TokenAutomaton(vocabulary)

    def start(self, grammar: Grammar, stops: Collection[int], prefill: str = "") -> Guide:
        automaton, state = self._enter(grammar, prefill)
        automaton.row(state)
        return Guide(automaton, state, stops)

    def warm_up(self, grammar: Grammar) -> None:
        """Walks the vocabulary through a small grammar's lexemes, so that no later step has to."""
        automaton, state = self._enter(grammar, "")
        automaton.explore(state)

    def table(self, grammar: Grammar, stops: Collection[int], prefill: str = "") -> Table:
        return tabulate(*self._enter(grammar, prefill), stops)

    def _enter(self, grammar: Grammar, prefill: str) -> tuple[TokenAutomaton, State]:
        if self._automaton.nbytes > MAX_CACHE_BYTES:
            self._automaton = TokenAutomaton(self._automaton.vocabulary)
        automaton = self._automaton
        state = automaton.step(automaton.start(build(grammar)), prefill.encode())
        if state is None:
            raise ValueError("the grammar refuses the prefill")
        return automaton, state
