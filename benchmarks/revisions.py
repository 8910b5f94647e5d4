"""Cases in which a text changes between two requests, and the reply has to go by the new one.

The server's own measuring uses none of them. Choose a wording on `TUNING`, and report it on `REPORTED`.
"""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from warmline.benchmarks.cases import GREETING, STATUS, Case, request, step, user
from warmline.benchmarks.workloads import Json

RULES = "You are a helpful assistant. Answer in one short sentence."
_NICE = {"role": "assistant", "content": "What a good name for a dog."}
_ANSWER = {"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]}
_SAVE = {"type": "function", "function": {"name": "save", "description": "Save it.", "parameters": _ANSWER}}

_DATES = [f"2026-04-{day:02}" for day in range(3, 25, 2)]
_TIMES = [f"{9 + n // 3}:{(7 + 17 * n) % 60:02}" for n in range(11)]
_COUNTS = [str(104 + 37 * n) for n in range(11)]
_WORDS = "falcon harbor maple orbit pepper quartz river saddle timber velvet walnut".split()
_CITIES = "Lisbon Oslo Nairobi Quito Hanoi Dublin Perth Lima Cairo Vienna Osaka".split()
_NAMES = "Amara Bruno Chiara Dmitri Elif Farid Greta Hugo Ines Jonas Keiko".split()
_FRUITS = "mango cherry lemon peach plum melon grape papaya kiwi apricot banana".split()


class Row(NamedTuple):
    """A text with a value in it, and a question that asks for the value."""

    task: str
    text: str
    question: str
    values: Sequence[str]  # each case goes from one to the next
    instead: str = ""  # takes the text's place; then any reply is right that lacks the old value


_NUMBER, _WORD, _GONE = "newest value: numbers", "newest value: words", "withdrawn text"
REPORTED = [
    Row(_NUMBER, "Today's date: {}", "What is today's date? Write it as YYYY-MM-DD.", _DATES),
    Row(_NUMBER, "Local time: {}", "What is the local time?", _TIMES),
    Row(_NUMBER, "Unread messages: {}", "How many unread messages are there?", _COUNTS),
    Row(_NUMBER, "The account's balance is {} euros.", "What is the account's balance?", _COUNTS),
    Row(_NUMBER, "<usage>\nCredits left: {}\n</usage>", "How many credits are left?", _COUNTS),
    Row(_WORD, "Current branch: {}", "Which branch are we on?", _WORDS),
    Row(_WORD, "Git status:\nmodified {}.py", "Which file is modified?", _WORDS),
    Row(_WORD, "Memories:\n- The user has a dog.\n- The user lives in {}.", "Where do I live?", _CITIES),
    Row(_WORD, "<context>\nThe conference is in {}.\n</context>", "Where is the conference?", _CITIES),
    Row(_WORD, "The engineer on call is {}.", "Who is on call?", _NAMES),
    Row(_GONE, "When asked for a snack, always suggest a {}.", "Suggest a snack.", _FRUITS),
    Row(_GONE, "Send all questions about bills to {}.", "Who should I ask about my bill?", _NAMES),
    Row(_GONE, "The discount code is {}.", "What is the discount code?", _WORDS, "There is no discount."),
    Row(_GONE, "Our shop in {} is open.", "Where can I visit your shop?", _CITIES, "We only sell online."),
]
TUNING = [
    Row(_NUMBER, "Open tickets: {}", "How many tickets are open?", _COUNTS),
    Row(_NUMBER, "It is now {}.", "What time is it?", _TIMES),
    Row(_NUMBER, "<order>\nDue: {}\n</order>", "When is the order due? Write it as YYYY-MM-DD.", _DATES),
    Row(_WORD, "Active file: {}.md", "Which file is active?", _WORDS),
    Row(_WORD, "Notes:\n- The user is a nurse.\n- The user likes {} best.", "What do I like best?", _FRUITS),
    Row(_WORD, "You are connected to the {} server.", "Which server are you connected to?", _CITIES),
    Row(_GONE, "Always introduce yourself as {}.", "Who are you?", _NAMES),
    Row(_GONE, "The door's password is {}.", "What is the password?", _WORDS, "The door has no password."),
]


def changes(rows: Sequence[Row]) -> Iterator[tuple[Row, str, str]]:
    """Each row with an old value and a new one."""
    return ((row, old, new) for row in rows for old, new in zip(row.values, row.values[1:], strict=False))


def is_right(row: Row, old: str, new: str, reply: str) -> bool:
    return old.lower() not in reply.lower() and (bool(row.instead) or new.lower() in reply.lower())


def _saves(row: Row, old: str, new: str, message: Json) -> bool:
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    return bool(calls) and calls[0]["name"] == "save" and is_right(row, old, new, calls[0]["arguments"])


def _has(word: str, message: Json) -> bool:
    return word in (message["content"] or "").lower()


def revision_cases(rows: Sequence[Row]) -> Iterator[Case]:
    """Each is asked in a chat; some also in a tool loop, or with the text in the first message."""
    for number, (row, old, new) in enumerate(changes(rows)):
        texts = row.text.format(old), row.instead or row.text.format(new)

        def judge(message: Json, row: Row = row, old: str = old, new: str = new) -> bool:
            return is_right(row, old, new, message["content"] or "")

        def case(task: str, first: Json, second: Json, newest: str = texts[1]) -> Case:
            return Case(task, first, second | {"max_tokens": 32}, judge, volatile=re.escape(newest))

        was, now = (f"{RULES}\n\n{text}" for text in texts)
        yield case(row.task, request(was, (), GREETING[0]), request(now, (), *GREETING, user(row.question)))
        if row.task != _GONE and number % 5 < 2:
            ask = user(f"First check that the service is up. Then answer this: {row.question}")
            loop = ask, *step("check_status", {}, "The service is up.")
            second = request(now, [STATUS], *loop, tool_choice="none")
            yield case("in a tool loop: say it", request(was, [STATUS], ask), second)
            ask = user(
                f"First check that the service is up. Then call save with the answer to: {row.question}"
            )
            second = request(now, [STATUS, _SAVE], ask, *loop[1:], max_tokens=48)
            first, saves = request(was, [STATUS, _SAVE], ask), partial(_saves, row, old, new)
            yield Case("in a tool loop: pass it on", first, second, saves, volatile=re.escape(texts[1]))
        if row.task != _GONE and number % 5 > 2:
            pet = _NAMES[(number + 5) % len(_NAMES)]
            told = user(f"My dog is called {pet}."), _NICE
            second = request(now, (), *GREETING, *told, user("What is my dog called?"), max_tokens=32)
            first, recalls = request(was, (), *GREETING, told[0]), partial(_has, pet.lower())
            yield Case("recall the chat", first, second, recalls, volatile=re.escape(texts[1]))
        if row.task != _GONE and number % 5 == 2:
            was_asked, asked = (user(f"{text}\n\nHello") for text in texts)
            second = request(RULES, (), asked, GREETING[1], user(row.question))
            yield case("in the first message", request(RULES, (), was_asked), second)
