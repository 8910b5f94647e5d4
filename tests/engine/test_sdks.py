"""The official SDKs run a tool loop against a model that really calls tools, while the clock ticks."""

import json

import anthropic
import openai
import pytest
from support.http import kept
from support.models import GRANITE
from support.sdks import Sdks, Step, request

pytestmark = pytest.mark.slow

TASK = "Look up the user with the email ana@example.com, then get the balance of that user id."
TOOLS = [
    {
        "name": name,
        "description": description,
        "parameters": {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]},
    }
    for name, description, key in [
        ("find_user", "Find a user's id from an email address.", "email"),
        ("get_balance", "Get the account balance of a user id.", "user_id"),
    ]
]
RESULTS = {"find_user": '{"user_id": "u_73"}', "get_balance": '{"balance": 125}'}
CALLS = [("find_user", {"email": "ana@example.com"}), ("get_balance", {"user_id": "u_73"})]


@pytest.fixture(scope="module")
def client(start):
    with start() as client:
        yield client


@pytest.fixture(scope="module")
def url(client):
    return str(client.base_url)


def instructions(step):
    return f"You are a bank's assistant. Call one tool at a time.\nCurrent time: 10:0{step}"


def chat(url, stream):
    sdk, messages = openai.OpenAI(base_url=f"{url}/v1", api_key="-"), [{"role": "user", "content": TASK}]
    for step in range(4):
        request = {
            "model": sdk.models.list().data[0].id,
            "messages": [{"role": "system", "content": instructions(step)}, *messages],
            "tools": [{"type": "function", "function": tool} for tool in TOOLS],
            "temperature": 0,
            "parallel_tool_calls": False,
        }
        if stream:
            with sdk.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
                reply = events.get_final_completion()
        else:
            reply = sdk.chat.completions.create(**request)
        message, usage = reply.choices[0].message, reply.usage
        calls = [
            (call.id, call.function.name, json.loads(call.function.arguments))
            for call in message.tool_calls or ()
        ]
        yield message.content, calls, usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens
        messages += [
            message,
            *({"role": "tool", "tool_call_id": id, "content": RESULTS[name]} for id, name, _ in calls),
        ]


def responses(url, stream):
    sdk, items = openai.OpenAI(base_url=f"{url}/v1", api_key="-"), [{"role": "user", "content": TASK}]
    for step in range(4):
        request = {
            "model": sdk.models.list().data[0].id,
            "instructions": instructions(step),
            "input": items,
            "tools": [{"type": "function"} | tool for tool in TOOLS],
            "temperature": 0,
            "parallel_tool_calls": False,
        }
        if stream:
            with sdk.responses.stream(**request) as events:
                reply = events.get_final_response()
        else:
            reply = sdk.responses.create(**request)
        calls = [
            (item.call_id, item.name, json.loads(item.arguments))
            for item in reply.output
            if item.type == "function_call"
        ]
        yield (
            reply.output_text,
            calls,
            reply.usage.input_tokens,
            reply.usage.input_tokens_details.cached_tokens,
        )
        items += reply.output
        items += [
            {"type": "function_call_output", "call_id": id, "output": RESULTS[name]} for id, name, _ in calls
        ]


def messages(url, stream):
    sdk, history = anthropic.Anthropic(base_url=url, api_key="-"), [{"role": "user", "content": TASK}]
    for step in range(4):
        request = {
            "model": sdk.models.list().data[0].id,
            "system": instructions(step),
            "messages": history,
            "tools": [
                {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]}
                for t in TOOLS
            ],
            "max_tokens": 200,
            "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
            "extra_body": {"temperature": 0},
        }
        if stream:
            with sdk.messages.stream(**request) as events:
                reply = events.get_final_message()
        else:
            reply = sdk.messages.create(**request)
        calls, usage = [(b.id, b.name, b.input) for b in reply.content if b.type == "tool_use"], reply.usage
        prompt = usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens
        yield (
            "".join(b.text for b in reply.content if b.type == "text"),
            calls,
            prompt,
            usage.cache_read_input_tokens,
        )
        results = [
            {"type": "tool_result", "tool_use_id": id, "content": RESULTS[name]} for id, name, _ in calls
        ]
        history += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]


@pytest.mark.parametrize("loop", [chat, responses, messages])
@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_finishes_with_its_history_cached(url, loop, stream):
    made, before, answer = [], 0, ""
    for text, calls, prompt, cached in loop(url, stream):
        assert cached >= kept(before)
        made, before = made + [call[1:] for call in calls], prompt
        if not calls:
            answer = text
            break
    assert made == CALLS and "125" in answer


def test_the_model_reads_back_what_was_offloaded_and_the_client_sees_only_its_answer(client):
    notes = [f"note {number}: nothing to report" for number in range(40)]
    notes[20] = "The access code is 48213."
    steps = [Step("one", "find_user", {"email": "ana@example.com"}, "\n".join(notes))]
    context = {"warmline": {"context": {"result_tokens": 100}}, "temperature": 0}
    made = request("chat", "Look up the user ana@example.com.", steps, TOOLS[:1], tokens=120, **context)
    made["messages"].append({"role": "user", "content": "Search the hidden text for the access code."})
    reply = Sdks(client, GRANITE).send("chat", made, stream=True)
    assert "48213" in reply.text and not reply.calls and len(reply.report["iterations"]) > 1
