"""Requests that are within every limit, and as hard on the HTTP process as we could make them."""

import json
import random
from collections.abc import Callable
from functools import partial

import httpx

from warmline.benchmarks.workloads import Json

Sender = Callable[[], object]

_WORDS = "value index order total count result return import class while token".split()


def _text(draw: random.Random, characters: int) -> str:
    return "\n".join(" ".join(draw.choices(_WORDS, k=10)) for _ in range(characters // 62))


def _sender(client: httpx.Client, body: Json) -> Sender:
    """The body is encoded beforehand, so that this process stays free to time others."""
    content, headers = json.dumps(body | {"max_tokens": 1}), {"content-type": "application/json"}
    return partial(client.post, "/v1/chat/completions", content=content.encode(), headers=headers)


def _history(draw: random.Random, steps: int, characters: int) -> list[Json]:
    messages: list[Json] = [{"role": "user", "content": f"Task {draw.random()}"}]
    for number in range(steps):
        call = {"id": f"c{number}", "type": "function", "function": {"name": "read", "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": call["id"], "content": _text(draw, characters)}
        messages += [{"role": "assistant", "tool_calls": [call]}, result]
    return messages


def _long(client: httpx.Client, draw: random.Random) -> Sender:
    return _sender(client, {"messages": _history(draw, 100, 50_000), "warmline": {"context": {}}})


def _many(client: httpx.Client, draw: random.Random) -> Sender:
    return _sender(client, {"messages": _history(draw, 9999, 62)})


def tool_with_pattern(draw: random.Random, number: int) -> Json:
    key = {"type": "string", "pattern": f"^[a-z]{{2,8}}-{draw.getrandbits(32)}$"}
    return {"type": "function", "function": {"name": f"t{number}", "parameters": {"properties": {"k": key}}}}


def _patterns(client: httpx.Client, draw: random.Random) -> Sender:
    tools = [tool_with_pattern(draw, number) for number in range(300)]
    return _sender(client, {"messages": _history(draw, 0, 0), "tools": tools})


def _search(client: httpx.Client, draw: random.Random) -> Sender:
    """Indexing is the heaviest work on the store's thread that a client can ask for by itself."""
    bodies = [_text(draw, 900_000).encode() for _ in range(4)]
    return lambda: [
        client.put(f"/v1/warmline/workspaces/heavy/files/{number}.txt", content=body).raise_for_status()
        for number, body in enumerate(bodies)
    ]


REQUESTS: dict[str, Callable[[httpx.Client, random.Random], Sender]] = {
    "5 MB history, reduced": _long,
    "20,000 messages": _many,
    "300 tools with patterns": _patterns,
    "4 MB of workspace files": _search,
}
