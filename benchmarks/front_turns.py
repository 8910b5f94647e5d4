"""Turns whose cost in the HTTP process `warmline bench front` measures."""

import asyncio
import json
import re
import ssl
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from secrets import token_hex

import httpx
import psutil
from websockets.sync.client import connect

from warmline.benchmarks import workloads
from warmline.benchmarks.workloads import Json

CHAT = "/v1/chat/completions"
WAYS = ("previous_response_id", "conversation", "WebSocket")
_STEP, _RESULT = 300, 255  # tokens that a step adds, and those of its result
_TIMED, _STREAMED = 20, 1000
CROWD_HISTORY, CROWD_TURNS, CROWD_REPLY = 30_000, 3, 32


@dataclass(frozen=True)
class Server:
    """A running server, as two tenants see it."""

    client: httpx.Client
    other: httpx.Client
    process: psutil.Process

    def cpu_s(self, work: Callable[[], object]) -> float:
        before = sum(self.process.cpu_times()[:2])
        work()
        return sum(self.process.cpu_times()[:2]) - before


def warm_turn(server: Server, fields: Json) -> float:
    """The last turns of an agent with 30,000 tokens."""
    (steps,) = workloads.generated(1, 30_000 // _STEP + _TIMED // 2, 1000, _RESULT, token_hex(4))

    def send(chosen: Sequence[workloads.Step]) -> None:
        for step in chosen:
            body = step.body | fields | {"max_tokens": 1, "stream": True}
            server.client.post(CHAT, json=body, headers=step.headers).raise_for_status()

    send(steps[-_TIMED - 2 : -_TIMED])
    return server.cpu_s(lambda: send(steps[-_TIMED:])) / _TIMED


def streamed_token(server: Server, streams: int) -> float:
    """With tools, so that each server looks for calls in the text."""
    ((step,),), tokens = workloads.generated(1, 1, 0, 0, token_hex(4)), max(_STREAMED // streams, 250)
    body = step.body | {"max_tokens": tokens, "ignore_eos": True, "stream": True, "temperature": 0}
    body["logit_bias"] = {"1000": 100}  # a word, so that every token is written
    return server.cpu_s(partial(_at_once, server, [[(json.dumps(body), {})]] * streams)) / (tokens * streams)


def stateful_turn(server: Server, tokens: int, way: str) -> float:
    """Turns that send only one step. Their history is the same in every round, so it is prefilled once."""
    (steps,) = workloads.generated(1, tokens // _STEP + _TIMED // 2, 1000, _RESULT, "stateful")
    (system, *messages), tools = steps[-1].body["messages"], steps[-1].body["tools"]
    items, first = [*map(_as_item, messages)], len(messages) - 2 * (_TIMED + 2)
    body: Json = {"instructions": system["content"], "max_output_tokens": 1, "stream": True}
    body["tools"] = [{"type": "function"} | tool["function"] for tool in tools]
    if way == "conversation":
        body[way] = server.client.post("/v1/conversations", json={}).raise_for_status().json()["id"]
    with _responding(server.client, way) as respond:

        def send(starts: Sequence[int], size: int = 2) -> None:
            for at in starts:
                response_id = respond(body | {"input": items[at : at + size]})
                body.update({} if way == "conversation" else {"previous_response_id": response_id})

        send([0], first)
        send([first, first + 2])
        return server.cpu_s(lambda: send(range(first + 4, len(items), 2))) / _TIMED


def _as_item(message: Json) -> Json:
    if calls := message.get("tool_calls"):
        return {"type": "function_call", "call_id": calls[0]["id"]} | dict(calls[0]["function"])
    if message["role"] == "tool":
        return {
            "type": "function_call_output",
            "call_id": message["tool_call_id"],
            "output": message["content"],
        }
    return message


@contextmanager
def _responding(client: httpx.Client, way: str) -> Iterator[Callable[[Json], str]]:
    """A function that takes a request, and gives its response's id."""

    def id_in(text: str) -> str:
        if not ("usage" in text and (found := re.search(r"resp_\w+", text))):
            raise RuntimeError(f"a response failed: {text[:300]}")
        return found[0]

    if way != "WebSocket":
        yield lambda body: id_in(client.post("/v1/responses", json=body).text)
        return
    url, key = client.base_url.copy_with(scheme="ws", path="/v1/responses"), client.headers["authorization"]
    with connect(str(url), additional_headers={"authorization": key}, proxy=None) as socket:

        def respond(body: Json) -> str:
            socket.send(json.dumps(body | {"type": "response.create", "store": False}))
            ends = ("response.completed", "response.incomplete", "response.failed", "error")
            return id_in(next(str(one) for one in socket if json.loads(one)["type"] in ends))

        yield respond


def crowd_turn(server: Server, agents: int) -> float:
    """Streamed turns of many agents. They share all but their last steps, or no CPU could prefill them."""
    (steps,) = workloads.generated(1, CROWD_HISTORY // _STEP, 1000, _RESULT, "crowd")
    own = workloads.generated(agents, CROWD_TURNS + 2, 0, _RESULT, token_hex(4))
    fields = {"max_tokens": CROWD_REPLY, "ignore_eos": True, "stream": True, "temperature": 0}
    shared = steps[-1].body["messages"]
    bodies = [
        [
            (json.dumps(one.body | fields | {"messages": shared + one.body["messages"][2:]}), one.headers)
            for one in turns[1:]
        ]
        for turns in own
    ]

    _at_once(server, [own[:1] for own in bodies])
    return server.cpu_s(partial(_at_once, server, [own[1:] for own in bodies])) / (agents * CROWD_TURNS)


def _at_once(server: Server, agents: Sequence[Sequence[tuple[str, dict[str, str]]]]) -> None:
    """Each agent has a connection, and sends its bodies with their headers one after another."""
    headers, context = (
        {**server.client.headers, "content-type": "application/json"},
        ssl.create_default_context(),
    )

    async def agent(requests: Sequence[tuple[str, dict[str, str]]]) -> None:
        async with httpx.AsyncClient(
            headers=headers, timeout=3600, trust_env=False, verify=context
        ) as client:
            for content, named in requests:
                (
                    await client.post(server.client.base_url.join(CHAT), content=content, headers=named)
                ).raise_for_status()

    async def all_agents() -> None:
        await asyncio.gather(*map(agent, agents))

    asyncio.run(all_agents())
