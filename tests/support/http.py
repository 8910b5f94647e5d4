"""One request in each of the three protocols, and its reply in one shape."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

PROTOCOLS = ["chat", "responses", "messages"]
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}


@dataclass
class Reply:
    text: str
    calls: list
    cached: int
    prompt: int
    report: dict


def body(protocol, text, tools=(), mode=None, system=None, tokens=8, **more):
    """`tools` are dicts with `name`, `parameters` and perhaps `strict`."""
    messages = [{"role": "user", "content": text}]
    if protocol == "messages":
        own = [
            {"input_schema" if key == "parameters" else key: value for key, value in t.items()} for t in tools
        ]
        choice = mode and {"type": mode.replace("required", "any")}
        return {
            "messages": messages,
            "system": system,
            "tools": own,
            "tool_choice": choice,
            "max_tokens": tokens,
        } | more
    if protocol == "responses":
        own = [{"type": "function"} | tool for tool in tools]
        return {
            "input": text,
            "instructions": system,
            "tools": own,
            "tool_choice": mode,
            "max_output_tokens": tokens,
        } | more
    own = [{"type": "function", "function": tool} for tool in tools]
    messages = [{"role": "system", "content": system}, *messages] if system else messages
    return {"messages": messages, "tools": own, "tool_choice": mode, "max_tokens": tokens} | more


def send(client, protocol, request, **options):
    """The last call of a reply that was cut off is left out, as a client would not run it."""
    response = client.post(PATHS[protocol], json=request, **options)
    assert response.is_success, response.text
    reply = response.json()
    usage = reply["usage"]
    if protocol == "chat":
        message = reply["choices"][0]["message"]
        text, calls = message["content"] or "", [call["function"] for call in message.get("tool_calls", ())]
        counts = usage["prompt_tokens_details"]["cached_tokens"], usage["prompt_tokens"]
        is_cut = reply["choices"][0]["finish_reason"] == "length"
    elif protocol == "responses":
        text = "".join(item["content"][0]["text"] for item in reply["output"] if item["type"] == "message")
        calls = [item for item in reply["output"] if item["type"] == "function_call"]
        counts = usage["input_tokens_details"]["cached_tokens"], usage["input_tokens"]
        is_cut = reply["status"] == "incomplete"
    else:
        text = "".join(block.get("text", "") for block in reply["content"])
        calls = [
            block | {"arguments": json.dumps(block["input"])}
            for block in reply["content"]
            if "input" in block
        ]
        counts = usage["cache_read_input_tokens"], sum(usage.values()) - usage["output_tokens"]
        is_cut = reply["stop_reason"] == "max_tokens"
    whole = calls[:-1] if is_cut else calls
    return Reply(
        text, [(call["name"], json.loads(call["arguments"])) for call in whole], *counts, reply["warmline"]
    )


def written(response):
    """A stream's events as they come, without the heartbeats that a busy machine puts among them."""
    is_heartbeat = False
    for line in response.iter_lines():
        if line.startswith("data: {") and not is_heartbeat:
            yield json.loads(line[6:])
        is_heartbeat = line == ": keep-alive" or (is_heartbeat and not line.startswith("data"))


def one_call(protocol):
    """The fields that demand exactly one."""
    if protocol == "messages":
        return {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
    return {"tool_choice": "required", "parallel_tool_calls": False}


def steered(client, conversation, message, ask):
    """What `ask` returns, when `message` is sent as soon as its reply runs."""
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(ask)
        route = f"/v1/warmline/conversations/{conversation}/steer"
        while not (reply.done() or client.post(route, json={"message": message}).is_success):
            time.sleep(0.05)
        return reply.result()


def kept(prompt):
    """The least that the next turn finds cached of a prompt this long, in blocks of 32.

    A note can go before the newest call, where the earlier prompt ended in 2 tokens that name the role.
    """
    return (prompt - 2) // 32 * 32


def as_tenant(key):
    return {"headers": {"authorization": f"Bearer {key}"}}


def gauge(client, name, **labels):
    """The sum of a series on /metrics."""
    options = as_tenant("operator") if "tenant" in labels else {}
    families = text_string_to_metric_families(client.get("/metrics", **options).text)
    samples = (sample for family in families for sample in family.samples if sample.name == name)
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def eventually(check):
    """For what the engine's process does a moment after a request has returned."""
    for _ in range(600):
        if result := check():
            return result
        time.sleep(0.1)
    raise AssertionError("it never happened")


def window_of(client, conversation):
    window = client.get(f"/v1/warmline/conversations/{conversation}").json()["window"]
    return "".join(segment["text"] for segment in window["segments"])


def forget_all(client):
    """So that no conversation's lease keeps the next requests from starting together."""
    for known in client.get("/v1/warmline/conversations", params={"limit": 100_000}).json()["conversations"]:
        client.delete(f"/v1/warmline/conversations/{known['id']}")
