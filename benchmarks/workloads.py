"""Conversations to replay. Their histories are fixed, so every server gets the same requests."""

import json
import random
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pydantic import BaseModel

from warmline.benchmarks.inputs import files_in, read_json, read_lines, read_recording

Json = dict[str, Any]

_WORDS = (  # one token each, in the tokenizers that we know
    "the order was placed on time and sent from our main store with two more items still in stock but one "
    "price did not match so support will check each record before any refund is paid back to this customer"
).split()
_AREAS = ("order", "invoice", "ticket", "customer", "shipment", "refund")
_SENT_ON = re.compile(r"anthropic-(version|beta)|.*(session|thread|agent)-id")  # other headers may hold keys


@dataclass(frozen=True)
class Step:
    """One request of a workload."""

    body: Json
    path: str = "/v1/chat/completions"
    headers: dict[str, str] = field(default_factory=dict)


Conversation = list[Step]


def _named(name: str, body: Json) -> Step:
    """A fixed history can't hold the server's own call ids, so a header is its proof, as in opencode."""
    return Step(body | {"prompt_cache_key": name}, headers={"x-session-id": quote(name)})


def _clock(step: Step, turn: int) -> Step:
    """At the top of the instructions, in any protocol."""
    now, body = datetime(2026, 3, 2, 9, 0) + timedelta(seconds=47 * turn), step.body

    def timed(content: str | list[Json]) -> str | list[Json]:
        if isinstance(content, str):
            return f"Current time: {now:%Y-%m-%d %H:%M:%S}\n{content}"
        return [content[0] | {"text": timed(content[0]["text"])}, *content[1:]]

    if key := next(filter(body.get, ("system", "instructions")), None):
        return replace(step, body=body | {key: timed(body[key])})
    first, *rest = body[key := "input" if "input" in body else "messages"]
    return replace(step, body=body | {key: [first | {"content": timed(first["content"])}, *rest]})


def _tools(step: Step, turn: int) -> Step:
    """In turn: one tool fewer, another order, and one tool more."""
    tools = list(step.body["tools"])
    added = [_tool(f"report_{number}") for number in range(turn // 3)]
    if turn % 3 == 1:
        del tools[turn // 3 % len(tools)]
    elif turn % 3 == 2:
        tools.reverse()
    return replace(step, body=step.body | {"tools": [*added, *tools]})


def _chat(step: Step, turn: int) -> Step:
    """With a clock and no tools: each call becomes a reply, and each result a user's message."""
    roles = {"tool": "user"}
    messages = [
        {"role": roles.get(one["role"], one["role"]), "content": one.get("content") or "Tell me more."}
        for one in step.body["messages"]
    ]
    body = {key: value for key, value in step.body.items() if key not in ("tools", "tool_choice")}
    return _clock(replace(step, body=body | {"messages": messages}), turn)


EVENTS: dict[str, Callable[[Step, int], Step]] = {
    "clean": lambda step, _: step,
    "clock": _clock,
    "tools": _tools,
    "chat": _chat,
}


def disturbed(conversations: Iterable[Conversation], event: str) -> list[Conversation]:
    return [[EVENTS[event](step, turn) for turn, step in enumerate(steps)] for steps in conversations]


def generated(count: int, turns: int, history: int, result: int, seed: str) -> list[Conversation]:
    """Agents that start with about `history` tokens, and get a result of `result` tokens at each turn."""
    tools = [_tool(area) for area in _AREAS]
    conversations = []
    for number in range(count):
        name = f"{seed}-{number}"
        draw = random.Random(name)
        messages: list[Json] = [
            {
                "role": "system",
                "content": "You work at a shop's help desk. Look records up before you answer.",
            },
            {
                "role": "user",
                "content": f"Case {name}. Find out what happened.\n{_text(draw, history - 600)}",
            },
        ]
        steps = []
        for turn in range(turns):
            steps.append(_named(name, {"messages": list(messages), "tools": tools}))
            arguments = json.dumps({"id": draw.randrange(1000)})
            function = {"name": f"get_{draw.choice(_AREAS)}", "arguments": arguments}
            call = {"id": f"call{turn:05}", "type": "function", "function": function}
            messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": _text(draw, result)})
        conversations.append(steps)
    return conversations


def _text(draw: random.Random, tokens: int) -> str:
    return " ".join(draw.choices(_WORDS, k=max(tokens, 1)))


def _tool(area: str) -> Json:
    number = {"type": "integer", "description": f"The number of the {area}"}
    parameters = {"type": "object", "properties": {"id": number}, "required": ["id"]}
    function = {"name": f"get_{area}", "description": f"Look up one {area}.", "parameters": parameters}
    return {"type": "function", "function": function}


class _Message(BaseModel, extra="allow"):
    role: str
    tool_calls: list[Json] | None = None


class _Run(BaseModel):
    traj: list[_Message]


def replayed(path: Path) -> list[Conversation]:
    """A recording (.jsonl), runs (.json or .jsonl, beside a tools.json), or a folder of either."""
    conversations = []
    for file in files_in(path, ".jsonl", ".json"):
        if file.suffix.lower() != ".json" and not _holds_runs(file):
            conversations += _recorded(file)
        elif file.name.lower() != "tools.json":
            conversations += _runs(file)
    if not any(conversations):
        raise ValueError(f"{path}: there is no conversation in it")
    return [steps for steps in conversations if steps]


def _recorded(file: Path) -> list[Conversation]:
    """Lines that name no conversation are one. A recording's own keys are never sent on."""
    conversations: dict[tuple[str, str], Conversation] = {}
    for request in read_recording(file):
        if not request.path.endswith("count_tokens"):
            kept = {name: value for name, value in request.headers.items() if _SENT_ON.fullmatch(name)}
            steps = conversations.setdefault((request.tenant, request.conversation), [])
            steps.append(Step(request.body, request.path, kept))
    return list(conversations.values())


def _holds_runs(file: Path) -> bool:
    with suppress(ValueError), file.open(encoding="utf-8-sig") as lines:
        return bool(_Run.model_validate_json(next(filter(str.strip, lines), "")))
    return False


def _runs(file: Path) -> list[Conversation]:
    is_whole = file.suffix.lower() == ".json"
    runs = read_json(file, list[_Run]) if is_whole else [run for _, run in read_lines(file, _Run)]
    tools = read_json(file.with_name("tools.json"), list[Json])
    conversations = []
    for number, run in enumerate(runs):
        messages = _with_ids([message.model_dump(exclude_unset=True) for message in run.traj])
        ends = [index for index, message in enumerate(messages) if index and message["role"] == "assistant"]
        name = f"{file.stem}-{number}"
        conversations.append([_named(name, {"messages": messages[:end], "tools": tools}) for end in ends])
    return conversations


def _with_ids(messages: list[Json]) -> list[Json]:
    """Some published runs leave out the calls' ids, without which stock vLLM refuses them."""
    unanswered: list[str] = []
    for at, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            unanswered = [call.setdefault("id", f"call_{at}_{number}") for number, call in enumerate(calls)]
        elif message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))
    return messages
