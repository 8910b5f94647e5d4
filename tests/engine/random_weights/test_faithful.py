"""What a client sent is what the model sees, and what it gets back says what happened."""

import json
from secrets import token_hex

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk
from support.http import PATHS, body, send, window_of, written

pytestmark = pytest.mark.slow


def reported(client, data, name, **fields):
    """Each request's reply, and the window that the model saw."""
    for line in map(json.loads, (data / "reports" / f"{name}.jsonl").read_text().splitlines()):
        reply = (
            client.post(line["path"], json=line["body"] | {"model": "tiny"} | fields)
            .raise_for_status()
            .json()
        )
        yield reply, window_of(client, reply["warmline"]["conversation"])


def test_results_are_shown_in_their_calls_order(client, data):
    for reply, window in reported(client, data, "results-out-of-order"):
        assert window.index("\n900\n") < window.index("\n7\n")
        assert "results_reordered" in str(reply["warmline"]["changes"])


def test_the_model_can_tell_that_a_tool_failed(client, data):
    assert ["failed" in window for _, window in reported(client, data, "is-error-unseen")] == [False, True]


def test_a_name_that_the_template_drops_is_listed(client):
    made = {"messages": [{"role": "user", "content": "Hi", "name": "ada"}], "max_tokens": 1}
    assert send(client, "chat", made).report["changes"] == [
        {"kind": "dropped_by_template", "where": "messages[0].name"}
    ]


@pytest.mark.parametrize("extra", [{}, {"minProperties": 1, "not": {"required": ["w"]}}])
def test_white_space_in_a_formatted_reply_is_bounded(client, extra):
    """The second schema is more than our own grammar can hold."""
    schema = {"type": "object", "properties": {"v": {"enum": ["a"]}}, "required": ["v"]}
    schema |= {"additionalProperties": False} | extra
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    (space,) = client.post("/tokenize", json={"prompt": " "}).json()["tokens"]
    made = body("chat", "Pick.", tokens=400, response_format=form, logit_bias={str(space): 100})
    assert json.loads(send(client, "chat", made).text) == {"v": "a"}


def test_openais_sdk_reads_a_streamed_custom_call(client):
    ending = {str(token): 8 for token in client.post("/tokenize", json={"prompt": '"'}).json()["tokens"]}
    made = body("chat", "Go.", mode="required", tokens=3000, stream=True, logit_bias=ending, seed=0)
    made |= {"tools": [{"type": "custom", "custom": {"name": "patch"}}], "parallel_tool_calls": False}
    state = ChatCompletionStreamState()
    with client.stream("POST", PATHS["chat"], json=made) as response:
        for chunk in written(response):
            list(state.handle_chunk(ChatCompletionChunk.model_validate(chunk)))
    (call,) = state.get_final_completion().choices[0].message.tool_calls
    assert call.custom["name"] == "patch"


def test_a_load_tool_does_not_take_a_heartbeat_for_the_first_token(client, relay):
    chunk = {"choices": [{"index": 0, "delta": {"content": "Hi"}, "finish_reason": "stop"}]}
    relay.scripted.append((200, [*[": wait\n\n"] * 8, f"data: {json.dumps(chunk)}\n\n"]))
    made = body("chat", token_hex(4), model="hosted", stream=True, stream_options={"include_usage": True})
    lines = client.post(PATHS["chat"], json=made).text.splitlines()
    choices = [json.loads(line[6:])["choices"] for line in lines if line.startswith("data: {")]
    assert choices[0] == [] and next(filter(None, choices))[0]["delta"]["content"] == "Hi"


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_has_both_of_its_names(client, relay, stream):
    choice = {"index": 0, "delta" if stream else "message": {"reasoning": "Hm."}, "finish_reason": "stop"}
    relay.scripted.append((200, ("data: " if stream else "") + json.dumps({"choices": [choice]})))
    text = client.post(PATHS["chat"], json=body("chat", token_hex(4), model="hosted", stream=stream)).text
    assert '"reasoning":"Hm."' in text and '"reasoning_content":"Hm."' in text


def test_a_reply_that_the_window_ends_says_so(client):
    def reason(tokens, **fields):
        made = body("messages", " word" * 39_940, tokens=tokens, ignore_eos=True, **fields)
        return client.post(PATHS["messages"], json=made).text

    assert '"stop_reason":"max_tokens"' in reason(3)
    assert all('"model_context_window_exceeded"' in reason(500, stream=stream) for stream in (False, True))


def test_truncation_keeps_over_half_of_the_window_and_then_hits_the_cache(client):
    history = [
        {"role": ("user", "assistant")[at % 2], "content": f"{at}" + " word" * 750} for at in range(1003)
    ]
    first, second = (
        send(
            client, "responses", body("responses", history[:length], tokens=1, truncation="auto", store=False)
        )
        for length in (1001, 1003)
    )
    assert 20_000 < first.prompt < second.prompt < 40_000 and second.cached > first.prompt - 64


def test_a_plain_backend_gets_the_standard_fields_and_keeps_tenants_apart(client, relay):
    made = body("chat", token_hex(4) + " word" * 300, model="hosted", user="ada", store=False, top_k=3)
    one, other = (
        send(client, "chat", made | {"prompt_cache_key": "k"}, headers={"authorization": f"Bearer {key}"})
        for key in ("one", "gateway")
    )
    first, second = relay.requests[-2:]
    assert (first["user"], first["store"], other.cached) == ("ada", False, 0)
    assert first["prompt_cache_key"] != second["prompt_cache_key"]
    assert [one["where"] for one in one.report["changes"]] == ["top_k", "plain"]


def test_a_field_that_a_backend_refuses_is_left_out_and_listed(client, relay):
    relay.scripted.append(
        (400, '{"error": {"message": "Unrecognized request argument supplied: cache_salt"}}')
    )
    seen, key = len(relay.requests), {"authorization": "Bearer gateway"}
    for _ in range(2):
        reply = send(client, "chat", body("chat", token_hex(4), model="hosted"), headers=key)
        assert {"kind": "field_ignored", "where": "cache_salt"} in reply.report["changes"]
    send(client, "chat", body("chat", token_hex(4), model="hosted"))
    assert ["cache_salt" in one for one in relay.requests[seen:]] == [True, False, False, True]
