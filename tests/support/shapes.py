"""What real clients keep changing, as each turn's text."""

import random
from typing import NamedTuple

WORDS = (
    "apple birch cedar delta ember fjord grove heron ivory jade kelp lotus maple nectar olive pine".split()
)
RULES = "\n".join(f"Keep the {word} module tidy, and test what you change in it." for word in WORDS)


class Shape(NamedTuple):
    place: str  # "system", "first" or "newest": the instructions, or that user message
    text: object  # of a turn's number
    is_first: bool = False  # it comes before the message's own text


def _drawn(turn, most):
    draw = random.Random(turn)
    return draw.sample(WORDS, draw.randint(1, most))


def _status(turn):
    files = "\n".join(f"{'M?'[len(word) % 2]} {word}.py" for word in sorted(_drawn(turn, 3)))
    commits = "\n".join(f"a1b{n}c Fix the {WORDS[n % 16]}" for n in range(turn // 3 + 2, turn // 3 - 1, -1))
    return f"Status:\n{files if turn % 4 else '(clean)'}\nLatest commits:\n{commits}"


def _memories(turn):
    memories = [f"- Likes {word}" for word in WORDS[:5]]
    random.Random(turn).shuffle(memories)
    return "\n".join(["Memories:", *memories])


def _passages(turn):
    return "\n\n".join(f"The {word} is rare. Few have seen a {word}." for word in _drawn(turn, 3))


SHAPES = {
    "branch": Shape("system", lambda turn: f"Current branch: {WORDS[turn // 2 % 16]}"),
    "branch in prose": Shape("system", lambda turn: f"You are on the {WORDS[turn % 16]} branch."),
    "git status": Shape("system", _status),
    "to-do": Shape(
        "system",
        lambda turn: "\n".join(
            f"- [{' x'[at < turn % 12]}] Tidy {word}" for at, word in enumerate(WORDS[:12])
        ),
    ),
    "memories": Shape("system", _memories),
    "passages": Shape("system", lambda turn: f"<context>\n{_passages(turn)}\n</context>", is_first=True),
    "passages with no tags": Shape("system", lambda turn: f"## Sources\n\n{_passages(turn)}"),
    "separator": Shape("system", lambda turn: f"Memory: {946 + 33 * turn:,}/2,200 chars"),
    "plural": Shape("system", lambda turn: f"You have {turn % 3} step{'s' * (turn % 3 != 1)} left."),
    "message id": Shape("system", lambda turn: f'Metadata:\n"message_id": "{100 + turn}"', is_first=True),
    "clock in the task": Shape("first", lambda turn: f"<current-time>10:{10 + turn}</current-time>", True),
    "stamp in the task": Shape("first", lambda turn: f"[2026-07-26 10:{10 + turn}]", True),
    "status in the task": Shape("first", lambda turn: f"<git>\n{_status(turn)}\n</git>"),
    "reminder": Shape(
        "newest", lambda turn: "<environment_details>\nActive file: a.py\n</environment_details>"
    ),
    "changing reminder": Shape("newest", lambda turn: f"<reminder>\nOpen: {WORDS[turn % 16]}\n</reminder>"),
}


def dressed(shape, turn, system, messages, gap="\n\n"):
    """The instructions and the (role, text) pairs, with the state in its place."""

    def with_state(text):
        return gap.join([shape.text(turn), text][:: 1 if shape.is_first else -1])

    if shape.place == "system":
        return with_state(system), messages
    asked = [at for at, (role, _) in enumerate(messages) if role == "user"]
    place = asked[0 if shape.place == "first" else -1]
    return system, [
        (role, with_state(text) if at == place else text) for at, (role, text) in enumerate(messages)
    ]
