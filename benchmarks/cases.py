"""Two requests of a conversation with an event between them, and what a right reply to the second is."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from warmline.benchmarks.bfcl import Question
from warmline.benchmarks.workloads import Json

CALL_EVENTS = ("no event", "clock", "line added", "tool added", "tool removed")

_ROLE = "You are a helpful assistant."
GREETING = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello! How can I help?"}]
STATUS: Json = {
    "type": "function",
    "function": {
        "name": "check_status",
        "description": "Check that the service is up.",
        "parameters": {"type": "object", "properties": {}},
    },
}


@dataclass(frozen=True)
class Case:
    """Two requests, and a test of the reply to the second."""

    task: str
    first: Json
    second: Json
    is_right: Callable[[Json], bool]  # of the reply's message
    same_conversation: bool = True
    volatile: str = ""  # a pattern for the text that changes, if it is to be measured floating too


def make_cases(questions: Sequence[Question]) -> Iterator[Case]:
    """Each question is asked once, and some also lend their tools to the other tasks."""
    tools = list(
        {question.tools[0]["function"]["name"]: question.tools[0] for question in questions}.values()
    )
    for number, question in enumerate(questions):
        yield _call(question, CALL_EVENTS[number % 5], in_a_loop=number % 2 == 1)
        if number % 5 == 0:
            yield _finish(question)
        if number % 10 == 0:
            yield _moved(tools[:10], number // 10)


def request(system: str, tools: Sequence[Json], *history: Json, **more: object) -> Json:
    more |= {"tools": list(tools)} if tools else {}
    return {"messages": [{"role": "system", "content": system}, *history], **more}


def user(text: str) -> Json:
    return {"role": "user", "content": text}


def step(name: str, arguments: Json, result: str) -> list[Json]:
    call = {
        "id": "call00001",
        "type": "function",
        "function": {"name": name, "arguments": json.dumps(arguments)},
    }
    return [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call00001", "content": result},
    ]


def _calls_right(question: Question) -> Callable[[Json], bool]:
    def is_right(message: Json) -> bool:
        calls = [call["function"] for call in message.get("tool_calls") or ()]
        try:
            return len(calls) == 1 and question.is_answered_by(
                calls[0]["name"], json.loads(calls[0]["arguments"])
            )
        except ValueError:
            return False

    return is_right


def _call(question: Question, event: str, in_a_loop: bool) -> Case:
    before = after = f"{_ROLE}\nCurrent time: 10:14:03"
    old = new = [STATUS, *question.tools]
    wanted = [tool for tool in old if tool["function"]["name"] == question.name]
    if event == "clock":
        after = f"{_ROLE}\nCurrent time: 10:15:41"
    elif event == "line added":
        after += "\nThe team's style guide is in docs/style.md."
    elif event == "tool added":
        old = [tool for tool in old if tool not in wanted]
    elif event == "tool removed":
        gone = next((tool for tool in question.tools if tool not in wanted), STATUS)
        new = [tool for tool in old if tool is not gone]
    history = [*GREETING, user(question.text)]
    if in_a_loop:
        history = [user(f"First check that the service is up. Then: {question.text}")]
        history += step("check_status", {}, "The service is up.")
    second = request(after, new, *history, max_tokens=160)
    return Case(f"call: {event}", request(before, old, history[0]), second, _calls_right(question))


def _finish(question: Question) -> Case:
    """A note in the middle of a loop must not make the model call again, or forget the result."""
    history = [user(question.text), *step(question.name, question.example, '{"answer": 7391}')]
    return Case(
        "report a result: clock",
        request(f"{_ROLE}\nCurrent time: 10:14:03", question.tools, history[0]),
        request(f"{_ROLE}\nCurrent time: 10:15:41", question.tools, *history, max_tokens=80),
        lambda message: (
            "7391" in (message["content"] or "").replace(",", "") and not message.get("tool_calls")
        ),
    )


def _moved(tools: Sequence[Json], number: int) -> Case:
    """A new conversation in another project, with tools enough that the varying part is worth moving."""
    rules = f"{_ROLE} Answer in a sentence or two, and look things up with a tool where you don't know them."
    first, second = (f"{rules}\n\nWorking folder: /srv/project{at}" for at in (number, 100 + number))
    return Case(
        "use a moved value",
        request(first, tools, GREETING[0]),
        request(second, tools, user("What is the working folder?"), tool_choice="none", max_tokens=30),
        lambda message: f"project{100 + number}" in (message["content"] or ""),
        same_conversation=False,
    )
