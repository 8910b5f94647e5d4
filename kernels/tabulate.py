"""Builds every state of a finite grammar at once."""

from collections.abc import Collection

import numpy as np

from warmline.kernels.automaton import State, TokenAutomaton
from warmline.kernels.table import Table

MAX_STATES = 1 << 16


def tabulate(automaton: TokenAutomaton, start: State, stops: Collection[int]) -> Table:
    """A refused byte leads to a state that can only stop. Raises ValueError if the grammar is too large."""
    states: list[State | None] = [start, None]
    number = {start: 0, None: 1}
    stop_row = automaton.vocabulary.pack([list(stops)])
    edges, row_of, rows = [], [], [stop_row]
    row_numbers: dict[tuple[int, bool], int] = {}
    for state in states:
        if state is None:
            edges.append(np.ones(256, np.int32))
            row_of.append(0)
            continue
        examples, kinds = automaton.alike_bytes(state)
        targets = [automaton.step(state, bytes([byte])) for byte in examples]
        for target in targets:
            if number.setdefault(target, len(states)) == len(states):
                states.append(target)
        if len(states) > MAX_STATES:
            raise ValueError(f"the grammar needs more than {MAX_STATES} states")
        edges.append(np.array([number[target] for target in targets], np.int32)[kinds])
        row = automaton.row(state)  # equal rows are one object
        row_of.append(row_numbers.setdefault((id(row), state.accepting), len(rows)))
        if row_of[-1] == len(rows):
            rows.append(row | stop_row if state.accepting else row)
    return Table(np.stack(edges), np.array(row_of, np.int32), np.stack(rows))
