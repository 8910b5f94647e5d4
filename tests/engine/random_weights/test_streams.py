"""Calls as they are written, signs of life, and requests that once ended a session."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor
from secrets import token_hex

import anthropic
import openai
import pytest
from support.grammars import closed
from support.http import PATHS, PROTOCOLS, body, one_call, send, window_of
from support.sdks import STRICT

pytestmark = pytest.mark.slow


def writer(size, **more):
    return [
        {
            "name": "write",
            "parameters": closed(text={"type": "string", "minLength": size, "maxLength": size} | more)
            | {"required": ["text"]},
        }
    ]


def events_of(client, protocol, request):
    with client.stream("POST", PATHS[protocol], json=request | {"stream": True}) as response:
        return [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]


def pieces_of(protocol, events):
    if protocol == "chat":
        calls = (
            call
            for one in events
            for choice in one["choices"]
            for call in choice["delta"].get("tool_calls", ())
        )
        return [call["function"]["arguments"] for call in calls]
    if protocol == "responses":
        return [one["delta"] for one in events if one["type"] == "response.function_call_arguments.delta"]
    return [one["delta"]["partial_json"] for one in events if "partial_json" in one.get("delta", ())]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_pieces_add_up_to_the_unstreamed_call(client, protocol):
    request = body(protocol, token_hex(8), writer(150), tokens=900, temperature=0) | one_call(protocol)
    send(client, protocol, request)  # so that both runs begin from the cache
    pieces = pieces_of(protocol, events_of(client, protocol, request))
    ((_, arguments),) = send(client, protocol, request).calls
    assert len(pieces) > 5 and "".join(pieces) == json.dumps(arguments, ensure_ascii=False)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_call_that_is_cut_off_is_reported_as_its_vendor_does(client, protocol):
    request = body(protocol, "Go.", writer(5000), tokens=90) | one_call(protocol)
    events, whole = events_of(client, protocol, request), client.post(PATHS[protocol], json=request).json()
    assert (text := "".join(pieces_of(protocol, events))).startswith('{"text": "') and not text.endswith('"}')
    if protocol == "chat":
        (choice,) = whole["choices"]
        assert choice["finish_reason"] == events[-1]["choices"][0]["finish_reason"] == "length"
        assert choice["message"]["tool_calls"][0]["function"]["arguments"].startswith('{"text": "')
    elif protocol == "responses":
        assert whole["output"][0]["status"] == events[-1]["response"]["output"][0]["status"] == "incomplete"
    else:
        assert whole["stop_reason"] == events[-2]["delta"]["stop_reason"] == "max_tokens"
        assert (whole["content"][0]["type"], whole["content"][0]["input"]) == ("tool_use", {})


def test_langchain_with_a_short_timeout_receives_a_long_call(client):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="tiny", base_url=f"{client.base_url}/v1", api_key="one", stream_chunk_timeout=3)

    async def written(size):
        bound = model.bind_tools(
            writer(size, pattern="^[0-9]*$"), tool_choice="required", parallel_tool_calls=False
        )
        first, *rest = [chunk async for chunk in bound.astream("Go.")]
        return (first + rest).tool_calls[0]["args"]["text"]

    async def until_long():
        """The size that takes half a minute depends on the machine."""
        size, began = 300, time.monotonic()
        while len(await written(size)) == size:
            if (seconds := time.monotonic() - began) > 30:
                return True
            size, began = int(size * min(33 / seconds, 8)) + 100, time.monotonic()

    assert asyncio.run(until_long())


def test_a_request_that_waits_sends_events_that_the_sdks_take(client, relay, monkeypatch):
    """Its backend is slow to begin."""
    sdk = openai.OpenAI(base_url=f"{client.base_url}/v1", **STRICT)
    claude = anthropic.Anthropic(base_url=str(client.base_url), **STRICT)

    def chat():
        with sdk.chat.completions.stream(
            model="strong", messages=[{"role": "user", "content": "Hi"}], max_tokens=2
        ) as stream:
            empty = [
                one
                for one in stream
                if one.type == "chunk" and one.chunk.choices and one.chunk.choices[0].delta.content is None
            ]
            return (
                len(empty) > 1 and stream.current_completion_snapshot.choices[0].message.role == "assistant"
            )

    def responses():
        with sdk.responses.stream(model="strong", input="Hi", max_output_tokens=2) as stream:
            return [one.type for one in stream].count("response.in_progress") > 1

    def messages():
        request = body("messages", "Hi", tokens=2, model="strong")
        reply = claude.messages.create(
            model="strong", messages=request["messages"], max_tokens=2, stream=True
        )
        return [*reply][-1].type == "message_stop" and events_of(client, "messages", request)[0][
            "type"
        ] == "ping"

    monkeypatch.setattr(relay, "delay", 3)
    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(lambda check: check(), (chat, responses, messages)))


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_text_but_not_a_call(client, stream):
    def reply(request):
        if not stream:
            choice = client.post(PATHS["chat"], json=request).json()["choices"][0]
            return choice["message"]["content"], choice["finish_reason"], choice["stop_reason"]
        choices = [choice for one in events_of(client, "chat", request) for choice in one["choices"]]
        return (
            "".join(one["delta"].get("content") or "" for one in choices),
            choices[-1]["finish_reason"],
            choices[-1]["stop_reason"],
        )

    assert (
        reply(body("chat", "Go.", writer(3), tokens=200, stop=['"text"']) | one_call("chat"))[1]
        == "tool_calls"
    )
    (word,) = client.post("/tokenize", json={"prompt": " the"}).json()["tokens"]
    forced = body(
        "chat", "Go.", writer(3), tokens=30_000, stop="he t", logit_bias={str(word): 100}, temperature=0
    )
    assert reply(forced) == (" t", "stop", "he t")


@pytest.mark.parametrize("stream", [False, True])
def test_a_custom_tool_gets_bare_text_in_both_of_openais_protocols(client, stream):
    ending = {str(token): 8 for token in client.post("/tokenize", json={"prompt": '"'}).json()["tokens"]}
    given = {"logit_bias": ending, "seed": 0, "parallel_tool_calls": False, "tool_choice": "required"}
    chat = (
        body("chat", "Go.", tokens=3000)
        | given
        | {"tools": [{"type": "custom", "custom": {"name": "patch"}}]}
    )
    other = body("responses", "Go.", tokens=3000) | given | {"tools": [{"type": "custom", "name": "patch"}]}
    if stream:
        calls = [
            call
            for one in events_of(client, "chat", chat)
            for choice in one["choices"]
            for call in choice["delta"].get("tool_calls", ())
        ]
        events = events_of(client, "responses", other)
        (item,) = events[-1]["response"]["output"]
        assert item["input"] == "".join(one["delta"] for one in events if one["type"].endswith("input.delta"))
    else:
        calls = client.post(PATHS["chat"], json=chat).json()["choices"][0]["message"]["tool_calls"]
        (item,) = client.post(PATHS["responses"], json=other).json()["output"]
    assert (calls[0].get("type"), item["type"]) == (None if stream else "custom", "custom_tool_call")
    assert not "".join(call["custom"]["input"] for call in calls).startswith('{"input')


REPORTS = (
    "image-on-text-model codex-agent-message reasoning-part tool-choice-none-object lone-surrogate".split()
)


@pytest.mark.parametrize("name", [*REPORTS, "duplicate-tools", "max-tokens-over-window"])
def test_a_reported_request_is_served(client, data, name):
    for line in (data / "reports" / f"{name}.jsonl").read_text().splitlines():
        request = json.loads(line)
        given = request["body"] | {"model": "tiny", "stop": [" ", "e"]}
        reply = client.post(
            request["path"], content=json.dumps(given), headers={"content-type": "application/json"}
        )
        assert reply.is_success, reply.text
        window = window_of(client, reply.json()["warmline"]["conversation"])
        assert {
            "image-on-text-model": "[image left out",
            "lone-surrogate": "cut \ufffd",
            "codex-agent-message": "Count the",
        }.get(name, "") in window
        assert "SECRETPLAN" not in window


@pytest.mark.parametrize(
    "field", [{"min_tokens": 150}, {"allowed_token_ids": [5]}, {"top_k": 2**70}], ids=str
)
def test_sampling_that_no_reply_can_meet_is_a_400(client, field):
    reply = client.post(
        PATHS["chat"],
        json=body("chat", "Go.", writer(1), tokens=200)
        | one_call("chat")
        | field
        | {"request_id": "unmeetable"},
    )
    assert reply.status_code == 400 and next(iter(field)) in reply.text


def test_what_stock_vllm_serves_in_chat(client):
    chosen = body("chat", "Go.", writer(1), tokens=50.0, structured_outputs={"choice": ["yes", "no"]})
    chosen["messages"].insert(0, {"role": "narrator", "content": "Once."})
    assert send(client, "chat", chosen | {"prompt_cache_retention": "in-memory"}).text in ("yes", "no")


def test_a_request_brings_its_own_state_machine(client):
    tools = [{"name": name, "parameters": closed()} for name in ("read", "write")]
    states = {"a": {"allow": ["read"], "next": [{"on": "success", "to": "b"}]}, "b": {"deny": ["read"]}}
    request = body(
        "chat", "Go.", tools, tokens=99, warmline={"tools": {"machine": {"start": "a", "states": states}}}
    )
    for wanted in ("read", "write"):
        message = client.post(PATHS["chat"], json=request | one_call("chat")).json()["choices"][0]["message"]
        request["messages"] += [
            message,
            {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "ok"},
        ]
        assert message["tool_calls"][0]["function"]["name"] == wanted
    del states["b"]
    assert (
        "machine.states.a.next[0].to" in client.post(PATHS["chat"], json=request).json()["error"]["message"]
    )


def test_the_rest_of_the_responses_api(client):
    sdk = openai.OpenAI(base_url=f"{client.base_url}/v1", **STRICT)
    given = [{"role": "user", "content": f"Text {n}"} for n in range(3)]
    made = sdk.responses.create(
        model="tiny",
        input=given,
        max_output_tokens=3,
        include=["message.output_text.logprobs"],
        top_logprobs=2,
    )
    assert [len(one.top_logprobs) for one in made.output[0].content[0].logprobs] == [2] * 3
    assert sdk.responses.input_tokens.count(model="tiny", input=given).input_tokens == made.usage.input_tokens
    assert [one.content[0].text for one in sdk.responses.input_items.list(made.id, limit=2)] == [
        "Text 2",
        "Text 1",
        "Text 0",
    ]
    events = list(sdk.responses.retrieve(made.id, stream=True))
    assert events[-1].response.output_text == made.output_text == events[4].delta

    long = [
        {"role": ("user", "assistant")[n % 2], "content": f"Part {n}." + " word" * 15_000 * (n < 3)}
        for n in range(5)
    ]
    with pytest.raises(openai.BadRequestError):
        sdk.responses.create(model="tiny", input=long)
    short = client.post(
        PATHS["responses"], json={"input": long, "truncation": "auto", "max_output_tokens": 1}
    ).json()
    assert "history_truncated" in str(short["warmline"]) and "Part 0" not in window_of(
        client, short["warmline"]["conversation"]
    )


def test_a_thread_goes_on_and_an_unknown_one_gets_the_sdks_own_error(client):
    claude, task = anthropic.Anthropic(base_url=str(client.base_url), **STRICT).beta.messages, token_hex(8)

    def ask(text, thread, **more):
        return claude.create(
            model="tiny", max_tokens=2, messages=[{"role": "user", "content": text}], thread=thread, **more
        )

    first = ask(task, {"type": "create"}, system="Be brief.")
    second = ask("And then?", following := {"type": "continue", "previous_message_id": first.id})
    window = window_of(client, name := second.warmline["conversation"])
    assert window.index("Be brief.") < window.index(task) < window.index("And then?")
    other = client.post(
        PATHS["messages"],
        json=body("messages", "Hi", thread=following),
        headers={"authorization": "Bearer two"},
    )
    assert other.status_code == client.get(f"/v1/responses/{first.id}").status_code == 404
    client.delete(f"/v1/warmline/conversations/{name}")
    with pytest.raises(anthropic.NotFoundError) as lost:
        ask("And then?", following)
    assert lost.value.body["error"]["details"] == {"error_code": "thread_not_found"}
