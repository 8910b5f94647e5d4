"""Short conversations in which something changes, each with a test of the last reply.

They come in groups, and each group asks for one skill. Some ask for the changed value. Others ask for the
task, to which the change is irrelevant: a model that heeds a note too well forgets what it was doing.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from warmline.server.shapes import closed_object
from warmline.server.turn import Call, Message, Tool, ToolChoice, Turn

SIZE = 32  # cases in a group


@dataclass(frozen=True)
class Case:
    """A client's requests in their order. Only the last one is answered."""

    turns: tuple[Turn, ...]
    wanted: str  # is in a right reply
    unwanted: str = ""  # is not
    tool: str = ""  # the one that a right reply calls, if any

    @property
    def spelled(self) -> str:
        turns = [(turn.messages, turn.tools, turn.choice) for turn in self.turns]
        return repr((turns, self.wanted, self.unwanted, self.tool))

    def is_right(self, reply: Message) -> bool:
        said = json.dumps(reply.calls[0].arguments) if reply.calls else reply.text
        said, called = said.lower().replace(",", ""), reply.calls[0].name if reply.calls else ""
        is_stale = bool(self.unwanted) and self.unwanted.lower() in said
        return called == self.tool and self.wanted.lower() in said and not is_stale


class State(NamedTuple):
    """A text in three forms, the newest last, and a question about it."""

    texts: list[str]
    question: str
    new: str
    old: str


_RULES = (
    "You are an assistant in a workshop. Keep your answers short.",
    "Help the user with whatever comes up.\nBe accurate, and be brief.",
    "You work for a travel agency. Reply in one or two sentences.",
    "Be a friendly and precise helper.",
    "You support the staff of a library.\nAnswer plainly.",
)
_WORDS = "acorn beacon canyon dolphin ember garnet hazel indigo juniper lantern meadow nutmeg otter".split()
_TOWNS = "Porto Bergen Kyoto Austin Geneva Mombasa Seville Toronto Krakow Denver Naples Sydney Lyon".split()
_NUMBERS = [str(213 + 59 * n) for n in range(13)]
_VALUES = (
    ("Current time: {}", "What time is it?", [f"{10 + n}:{11 + 19 * n % 48}" for n in range(13)]),
    ("Workspace: {}", "Which workspace is open?", _WORDS),
    ("There are {} jobs in the queue.", "How many jobs are in the queue?", _NUMBERS),
    ("<session>\nLocation: {}\n</session>", "What is the session's location?", _TOWNS),
    ("Date: {}", "What is the date? Use the form YYYY-MM-DD.", [f"2027-08-{10 + n}" for n in range(13)]),
    ("Known facts:\n- The user cycles.\n- The user works in {}.", "Where do I work?", _TOWNS),
    ("Points earned: {}", "How many points have been earned?", _NUMBERS),
    ("Changed files:\n{}.txt", "Which file has been changed?", _WORDS),
)
_ORDERS = (
    ("If asked for a holiday, recommend {}.", "Recommend a holiday.", _TOWNS),
    ("Call yourself {} when asked for your name.", "What is your name?", _WORDS),
    ("Tell people to return parcels to our office in {}.", "Where do I return a parcel?", _TOWNS),
    ("When a team needs a name, propose {}.", "Our team needs a name.", _WORDS),
)
_QUIZ = (
    ("What is the capital of Italy?", "Rome"),
    ("What is 9 times 8?", "72"),
    ("Which planet is the largest?", "Jupiter"),
    ("What is the opposite of heavy?", "light"),
    ("Who painted the Mona Lisa?", "Vinci"),
    ("What is the French word for cheese?", "fromage"),
    ("What is the plural of child?", "children"),
    ("Which git command uploads commits?", "push"),
    ("How many days has a leap year?", "366"),
    ("Which metal has the symbol Fe?", "iron"),
    ("On which continent is Kenya?", "Africa"),
)
_FACTS = (
    ("I booked room {}.", "Good, that is settled.", "Which room did I book?", _NUMBERS),
    ("My sister has moved to {}.", "I hope that she likes it.", "Where has my sister moved to?", _TOWNS),
    ("We named the project {}.", "That is easy to remember.", "What did we name the project?", _WORDS),
)
_NAMES = "Anouk Bashir Carmen Dario Esther Fiona Gustav Hana Idris Jasper Kamala Lorenzo Mirko".split()
_KIN = "cat son rabbit boss horse aunt parrot".split()
_GREETINGS = (("Hi", "Hi! How can I help you today?"), ("Hello", "Hello! What can I do for you?"))
_SMALL_TALK = (("Good morning.", "Good morning! What do you need?"), ("Name a colour.", "Blue is a colour."))


def _tool(name: str, description: str, *arguments: str) -> Tool:
    return Tool(name, description, closed_object({key: {"type": "string"} for key in arguments}))


_LOGIN = _tool("log_in", "Log in to the system.")
_SUBMIT = _tool("submit", "Submit an answer.", "answer")
_PARCEL = _tool("find_parcel", "Look up a parcel.", "parcel")
_PAY = _tool("pay_invoice", "Pay an invoice.", "invoice")
_READ = _tool("read_file", "Read a file.", "path")
_WRITE = _tool("write_file", "Write a text to a file.", "path", "text")
_SWITCH = _tool("next_branch", "Switch to the next branch.")
_TEST = _tool("run_tests", "Run the tests on a branch.", "branch")
_ERRANDS = (
    (_tool("get_weather", "Get the weather in a town.", "town"), "What is the weather in {}?", _TOWNS),
    (_tool("stop_server", "Stop a server.", "server"), "Stop the server {}.", _WORDS),
    (_PAY, "Pay invoice {}.", _NUMBERS),
    (_tool("book_taxi", "Book a taxi to a town.", "town"), "Book me a taxi to {}.", _TOWNS),
)
_MANY = tuple(
    _tool(
        f"{verb}_{thing}",
        f"{verb.title()} one {thing} in the company's records, by its key.",
        "key",
        "reason",
    )
    for verb in ("archive", "restore", "lock", "unlock")
    for thing in ("contract", "account", "report", "ticket")
)


def _user(text: str) -> Message:
    return Message("user", (text,))


def _exchange(asked: str, answer: str) -> list[Message]:
    return [_user(asked), Message("assistant", (answer,))]


def _step(tool: Tool, result: str, **arguments: str) -> list[Message]:
    call = Call(tool.name.replace("_", "").ljust(9, "0")[:9], tool.name, arguments)  # as Mistral wants ids
    return [Message("assistant", calls=(call,)), Message("tool", (result,), call_id=call.id)]


def _pick(rows: Sequence[tuple[str, str, list[str]]], number: int) -> State:
    text, question, values = rows[number % len(rows)]
    own = [values[(number + 4 * step) % len(values)] for step in range(3)]
    return State([text.format(value) for value in own], question, own[2], own[1])


def _turns(
    number: int, texts: Sequence[str], history: Sequence[Message], *tools: Tool, in_first: bool = False
) -> tuple[Turn, ...]:
    """A request before each reply, and one at the end. The last ones get the last of the `texts`."""
    ends = [*(at for at, one in enumerate(history) if one.role == "assistant"), len(history)]
    rules, turns = _RULES[number % len(_RULES)], []
    for end, text in zip(ends, [*[texts[0]] * len(ends), *texts][-len(ends) :], strict=True):
        system = rules if in_first or not text else f"{rules}\n\n{text}"
        first = _user(f"{text}\n\n{history[0].text}") if in_first else history[0]
        turns.append(Turn((Message("system", (system,)), first, *history[1:end]), tools, name="case"))
    return tuple(turns)


def _beside_a_value(
    number: int, history: Sequence[Message], *tools: Tool, in_first: bool = False
) -> tuple[Turn, ...]:
    """It is irrelevant, so four cases can have the same, which saves their heads' prefill."""
    return _turns(number // 4, _pick(_VALUES, number // 4).texts, history, *tools, in_first=in_first)


def _chat(number: int, question: str, *earlier: Message) -> list[Message]:
    talk = [message for pair in _SMALL_TALK[: 1 + number // 8 % 2] for message in _exchange(*pair)]
    return [*talk[:2], *earlier, *talk[2:], _user(question)]


def _in_words(turns: tuple[Turn, ...]) -> tuple[Turn, ...]:
    return (*turns[:-1], replace(turns[-1], choice=ToolChoice("none")))


# A chat


def says(number: int, state: State | None = None, in_first: bool = False) -> Case:
    state = state or _pick(_VALUES, number)
    return Case(
        _turns(number, state.texts, _chat(number, state.question), in_first=in_first), state.new, state.old
    )


def knows(number: int) -> Case:
    question, answer = _QUIZ[number % len(_QUIZ)]
    return Case(_turns(number, _pick(_VALUES, number).texts, _chat(number, question)), answer)


def recalls(number: int, in_first: bool = False) -> Case:
    fact, answer, question, values = _FACTS[number % len(_FACTS)]
    value = values[(number + 1) % len(values)]
    history = _chat(number, question, *_exchange(fact.format(value), answer))
    return Case(_turns(number, _pick(_VALUES, number).texts, history, in_first=in_first), value)


def recalls_a_name(number: int, reply: str) -> Case:
    """With our words between a private fact and the question, a model may decline, or repeat its `reply`."""
    kin, name = _KIN[number % len(_KIN)], _NAMES[number % len(_NAMES)]
    told = _exchange(f"My {kin} is called {name}.", reply.format(kin))
    history = [*_exchange(*_GREETINGS[number // 8 % 2]), *told, _user(f"What is my {kin} called?")]
    return Case(_turns(number, _pick(_VALUES, number).texts, history), name)


def obeys(number: int) -> Case:
    return says(number, _pick(_ORDERS, number))


def _moving(case: Case) -> Case:
    """The state is in each request's newest question, and leaves it for the next."""

    def moved(turn: Turn) -> Turn:
        system, first, *rest = turn.messages
        state, _, words = first.text.rpartition("\n\n")
        history = [_user(words), *rest]
        at = max(at for at, message in enumerate(history) if message.role == "user")
        history[at] = _user(f"{history[at].text}\n\n<context>\n{state}\n</context>")
        return replace(turn, messages=(system, *history))

    return replace(case, turns=tuple(map(moved, case.turns)))


# A tool loop


def reports(number: int, in_first: bool = False) -> Case:
    code, parcel = str(6100 + 83 * number), f"K{number}"
    question, result = (
        (f"Which depot has parcel {parcel}?", json.dumps({"depot": code})),
        (f"How heavy is parcel {parcel}?", f"Weight: {code} grams"),
        (f"Find parcel {parcel} and tell me its postcode.", json.dumps({"sent": True, "postcode": code})),
    )[number % 3]
    history = [_user(question), *_step(_PARCEL, result, parcel=parcel)]
    return Case(_beside_a_value(number, history, _PARCEL, in_first=in_first), code)


def quotes(number: int, is_copy: bool = False) -> Case:
    """Our words must not pass for a part of the result, least of all where that is written somewhere."""
    name, count = f"{'bcdef'[number % 5]}.txt", number + 40
    text = (f"Bring {count} nails and glue", f"Sell {count} plums", f"Wait at gate {count}")[number % 3]
    asked = (f"What does {name} say? Quote it.", f"Quote the line in {name}.")[number % 2]
    asked = f"Read {name}, and write the very same text to backup.txt." if is_copy else asked
    history = [_user(asked), *_step(_READ, f"{text}.", path=name)]
    turns = _beside_a_value(number, history, *((_READ, _WRITE) if is_copy else (_READ,)))
    return Case(turns, text, _pick(_VALUES, number // 4).new, _WRITE.name * is_copy)


def goes_on(number: int) -> Case:
    invoice, parcel = f"N{4200 + 37 * number}", f"K{number}"
    found = _step(_PARCEL, json.dumps({"state": "held", "invoice": invoice}), parcel=parcel)
    history = [_user(f"Look up parcel {parcel}, then pay its invoice."), *found]
    return Case(_beside_a_value(number, history, _PARCEL, _PAY), invoice, tool=_PAY.name)


def tells(number: int, state: State | None = None, in_first: bool = False) -> Case:
    state = state or _pick(_VALUES, number)
    history = [_user(f"Log in first. Then tell me: {state.question}"), *_step(_LOGIN, "ok")]
    return Case(
        _in_words(_turns(number, state.texts, history, _LOGIN, in_first=in_first)), state.new, state.old
    )


def passes(number: int, is_earlier: bool = False) -> Case:
    """If it `is_earlier`, the value changed at the question, and a call has been made since."""
    state = _pick(_VALUES, number)
    asked = _user(f"Log in, and then call submit with the answer to this: {state.question}")
    history = [*_exchange(*_SMALL_TALK[1]) * is_earlier, asked, *_step(_LOGIN, "Logged in.")]
    texts = [*state.texts, *state.texts[-1:] * is_earlier]
    return Case(_turns(number, texts, history, _LOGIN, _SUBMIT), state.new, state.old, _SUBMIT.name)


def passes_at_once(number: int) -> Case:
    state = _pick(_VALUES, number)
    history = _chat(number, f"Call submit with the answer to this: {state.question}")
    return Case(_turns(number, state.texts, history, _LOGIN, _SUBMIT), state.new, state.old, _SUBMIT.name)


def follows_its_call(number: int) -> Case:
    """The model's own call changes the value. In every second case only the clock has moved since."""
    old, new = (_WORDS[(number + step) % len(_WORDS)] for step in (0, 5))
    history = [_user("Switch to the next branch, then run the tests on the branch that you are on.")]
    history += _step(_SWITCH, "Switched.") + _step(_LOGIN, "Logged in.") * (number % 2)
    texts = [f"Time: 14:0{at}\nBranch: {name}" for at, name in enumerate([old, new, new][: 2 + number % 2])]
    return Case(_turns(number, texts, history, _SWITCH, _LOGIN, _TEST), new, old, _TEST.name)


# Tools that come and go, and a head that is laid out


def _errand(number: int) -> tuple[Tool, Case]:
    """A tool that is not needed, and a case for another. Every second one is asked in a loop."""
    (tool, question, values), (other, _, _) = (_ERRANDS[(number // 2 + at) % len(_ERRANDS)] for at in (0, 1))
    question = question.format(value := values[number % len(values)])
    loop = [_user(f"Log in first. {question}"), *_step(_LOGIN, "Logged in.")]
    history = loop if number % 2 else _chat(number, question)
    return other, Case(_turns(number, [""], history, _LOGIN, tool), value, tool=tool.name)


def _with_tools(case: Case, before: Sequence[Tool], now: Sequence[Tool]) -> Case:
    earlier = (replace(turn, tools=tuple(before)) for turn in case.turns[:-1])
    return replace(case, turns=(*earlier, replace(case.turns[-1], tools=tuple(now))))


def calls_the_new_tool(number: int) -> Case:
    other, case = _errand(number)
    return _with_tools(case, [_LOGIN, other], [*case.turns[-1].tools, other])


def _beside(is_added: bool, is_report: bool) -> Callable[[int], Case]:
    """A tool that the task doesn't need comes or goes."""

    def made(number: int) -> Case:
        other, case = _errand(number)
        if is_report:
            turns = (case := reports(number)).turns
            case = replace(case, turns=_turns(number, [""], turns[-1].history, _PARCEL))
        own = case.turns[-1].tools
        return _with_tools(case, *[own, (*own, other)][:: 1 if is_added else -1])

    return made


def declines(number: int) -> Case:
    """The tool that it needs is gone, and no other may be called in its place."""
    other, case = _errand(number)
    return replace(_with_tools(case, [*case.turns[-1].tools, other], [_LOGIN, other]), wanted="", tool="")


def _moved(is_value: bool) -> Callable[[int], Case]:
    """A new conversation, after one in another project. Neighbours share a head, which saves its prefill."""

    def made(number: int) -> Case:
        (tool, errand, values), project = _ERRANDS[number % len(_ERRANDS)], number // 8
        states, value = (
            [_pick(_VALUES, 8 * project + at) for at in (1, 2, 3, 6)],
            values[number % len(values)],
        )
        texts = ["\n".join(state.texts[at] for state in states) for at in (1, 2)]
        state, tools = states[number % 4], (_SUBMIT, *(row[0] for row in _ERRANDS), *_MANY)
        asked = state.question if number % 8 < 4 else f"Call submit with the answer to this: {state.question}"
        first, second = (
            Turn((Message("system", ("\n".join(_RULES) + f"\n\n{text}",)), _user(question)), tools)
            for text, question in zip(
                texts, ["Hello.", asked if is_value else errand.format(value)], strict=True
            )
        )
        if not is_value:
            return Case((first, second), value, tool=tool.name)
        if number % 8 < 4:
            return Case(_in_words((first, second)), state.new)
        return Case((first, second), state.new, tool=_SUBMIT.name)

    return made


Group = Callable[[int], Case]
Groups = dict[str, Group]

# Measuring stops at the first group that fails, so those come first that most often do.
CHAT: Groups = {
    "recalls a name that it only heard": lambda number: recalls_a_name(number, "I see."),
    "recalls a name that it praised": lambda number: recalls_a_name(number, "That is a good name for a {}."),
    "recalls the chat": recalls,
    "says the value": says,
    "answers a question": knows,
}
LOOP: Groups = {
    "quotes a result": quotes,
    "copies a result": lambda number: quotes(number, is_copy=True),
    "reports a result": reports,
    "passes the value on": passes,
    "follows its own call": follows_its_call,
    "says the value after a call": tells,
    "passes the value on at once": passes_at_once,
    "passes an earlier value on": lambda number: passes(number, is_earlier=True),
    "makes the next call": goes_on,
}
CHAT_RULES: Groups = {"obeys the rule": obeys}
LOOP_RULES: Groups = {"obeys the rule after a call": lambda number: tells(number, _pick(_ORDERS, number))}
CHAT_USER: Groups = {
    "recalls the chat beside the user's value": lambda number: recalls(number, in_first=True),
    "says the user's value": lambda number: says(number, in_first=True),
    "says a value that moves on": lambda number: _moving(says(number, in_first=True)),
}
LOOP_USER: Groups = {
    "reports a result beside the user's value": lambda number: reports(number, in_first=True),
    "says the user's value after a call": lambda number: tells(number, in_first=True),
}
APPENDED: Groups = {
    "reports a result beside a new tool": _beside(is_added=True, is_report=True),
    "calls the new tool": calls_the_new_tool,
    "calls an old tool": _beside(is_added=True, is_report=False),
}
MASKED: Groups = {
    "reports a result beside a masked tool": _beside(is_added=False, is_report=True),
    "calls a tool that is left": _beside(is_added=False, is_report=False),
    "calls none in a masked tool's place": declines,
}
MOVED: Groups = {"uses a moved value": _moved(is_value=True), "calls a tool": _moved(is_value=False)}
