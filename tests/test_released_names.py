"""A program that was written against a release keeps working."""

import inspect
from importlib import import_module
from pathlib import Path

import pytest

from warmline.kernels.aliases import NAMES, WORDS

LINES = (Path(__file__).parent / "released.txt").read_text().splitlines()[1:]


def found(module, name):
    """None if it is gone."""
    owner, _, member = name.partition(".")
    thing = getattr(import_module(f"warmline.{module}"), owner, None)
    if member and hasattr(thing, member):
        member = words_of(thing).get(member, member)
    thing = getattr(thing, member, None) if member else thing
    return getattr(thing, "fn", thing)  # a Triton kernel's function


def words_of(thing):
    return WORDS.get(thing.__module__.removeprefix("warmline."), {})


def fits(function, old):
    """Whether the arguments are still there, in their order, and any new ones are optional."""
    words, function = words_of(function), function.__init__ if inspect.isclass(function) else function
    taken = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    taken = [one for one in taken if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
    return [one.name for one in taken[: len(old)]] == [words.get(word, word) for word in old] and all(
        one.default is not one.empty for one in taken[len(old) :]
    )


@pytest.mark.slow
def test_every_name_is_at_its_place_with_its_arguments():
    broken = []
    for line in LINES:
        module, _, names = line.partition(": ")
        for entry in names.split():
            name, _, arguments = entry.rstrip(")").partition("(")
            thing = found(module, name)
            if thing is None or (arguments and not fits(thing, arguments.split(","))):
                broken.append(f"{module}.{entry}")
    assert not broken, broken
    for module, names in NAMES.items():  # no old name has been given to something else
        assert not names.keys() & vars(import_module(f"warmline.{module}")).keys()


def test_old_names_are_the_same_things():
    from warmline.scheduler.lineup import Lane, Lineup, Ticket
    from warmline.server import steering, turn
    from warmline.server.serving import steering as moved

    assert steering is moved and turn.Refusal is turn.RequestError and not hasattr(turn, "Nothing")
    lineup, ticket = Lineup(1), Ticket(None, "", 5, 0, Lane.COLD, 0, turn=3)
    lineup.add(ticket=ticket)
    ticket.turn += 1
    assert lineup.first(0).fair_start == 4


def test_a_grammar_may_still_be_written_as_lists():
    from warmline.kernels.automaton import Automaton
    from warmline.kernels.grammar import build, piece

    grammar = piece(["seq", "a", ["repeat", ["rule", "r"], ",", 1, 2]], {"r": ["regex", "[0-9]"]})
    automaton = Automaton()
    start = automaton.start(build(grammar))
    assert automaton.step(start, b"a1,2").accepting and automaton.step(start, b"a1,2,") is None
