"""Walks the types of the two SDKs and of stock vLLM, so that a new field or block fails here."""

import os
import typing

import pytest
from anthropic.types.beta import BetaContentBlockParam
from anthropic.types.beta import message_create_params as anthropic_params
from openai.types.chat import ChatCompletionContentPartParam, completion_create_params
from openai.types.responses import ResponseInputContentParam, ResponseInputItemParam, response_create_params
from support.reading import HELLO, anthropic, chat, responses
from typing_extensions import get_type_hints

from warmline.server.api import common, parity
from warmline.server.turn import RequestError

LAST = {"role": "user", "content": "Go on."}
ROUTES = {
    "chat": (parity.CHAT, chat, completion_create_params.CompletionCreateParamsStreaming),
    "responses": (parity.RESPONSES, responses, response_create_params.ResponseCreateParamsStreaming),
    "messages": (parity.MESSAGES, anthropic, anthropic_params.MessageCreateParamsStreaming),
}


def examples(kind, depth=0):
    """A value for each way of a type, with its required fields."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return list(inner)
    if origin is typing.Union:
        return [one for way in inner if way is not type(None) for one in examples(way, depth)]
    if origin in (os.PathLike, typing.IO):  # the SDK sends a file as text
        return []
    if origin in (typing.Annotated, typing.Required):
        return examples(inner[0], depth)
    if origin:
        return [{}] if origin is dict else [examples(inner[0], depth)[:1]]
    if not hasattr(kind, "__total__"):
        return [{object: {}, int: 1, float: 1.0, bool: True}.get(kind, "Words")]
    hints = get_type_hints(kind, include_extras=True) if depth < 6 else {}
    needed = {
        key: own for key, own in hints.items() if typing.get_origin(own) is typing.Required or key == "type"
    }
    ways = {key: examples(own, depth + 1) for key, own in needed.items()}
    first = {key: own[0] for key, own in ways.items()}
    return [first, *(first | {key: one} for key, own in ways.items() for one in own[1:] if depth < 2)]


def named(kind):
    return pytest.mark.parametrize(
        "given",
        [
            *(one for one in examples(kind) if isinstance(one, dict)),
            {"type": "hologram", "content": {"rays": [1]}},
        ],
        ids=lambda one: str(one.get("type")),
    )


@pytest.mark.parametrize("route", ROUTES)
def test_every_field_of_the_sdks_has_been_decided(route):
    fields, _, shape = ROUTES[route]
    assert get_type_hints(shape).keys() <= fields.known


@pytest.mark.slow
def test_every_field_of_stock_vllm_has_been_decided():
    from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

    shapes = ChatCompletionRequest, ResponsesRequest, AnthropicMessagesRequest
    assert [
        shape.model_fields.keys() - fields.known
        for shape, (fields, *_) in zip(shapes, ROUTES.values(), strict=True)
    ] == [set()] * 3


@pytest.mark.parametrize("route", ROUTES)
def test_a_field_that_is_not_honoured_is_listed_or_refused_by_name(route):
    fields, read, _ = ROUTES[route]
    for field in [*fields.ignored.split(), "brand_new"]:
        assert [(one.kind, one.where) for one in read(HELLO, **{field: "x"}).changes] == [
            ("field_ignored", field)
        ]
        assert not read(HELLO, **{field: None}).changes
    for field in fields.refused.split():
        with pytest.raises(RequestError, match=field):
            read(HELLO, **{field: "x"})


@named(ResponseInputItemParam)
def test_any_item_of_responses_is_served(given):
    if given.get("type") in ("item_reference", "compaction", "compaction_trigger"):
        return  # these name what only this server could have made
    turn = responses(HELLO, given, LAST)
    assert turn.messages[-1].text.endswith("Go on.")
    assert turn.changes or len(turn.messages) > 2 or given["type"] in ("reasoning", "additional_tools")


@named(BetaContentBlockParam)
def test_any_block_of_messages_is_served(given):
    role = "system" if given["type"] in ("tool_addition", "tool_removal") else "user"
    turn = anthropic(HELLO, {"role": role, "content": [given]}, LAST)
    assert turn.messages[-1].text == "Go on."
    assert (
        turn.changes
        or len(turn.messages) > 2
        or given["type"] in ("redacted_thinking", "compaction", "tool_removal")
    )


@named(ChatCompletionContentPartParam | ResponseInputContentParam)
def test_any_part_is_served(given):
    for turn in (read({"role": "user", "content": [given]}) for read in (chat, responses)):
        (message,) = turn.messages
        assert (
            message.media or (message.text == "Words" and not turn.changes) or (message.text and turn.changes)
        )


def test_what_has_words_keeps_them():
    said = {"type": "agent_message", "author": "/root", "content": [{"type": "input_text", "text": "Count."}]}
    assert responses(said).messages[0].text == "[agent_message]\nauthor: /root\nCount."
    page = {"type": "web_search_result", "url": "u", "title": "A title", "encrypted_content": "secret"}
    text = (
        anthropic({"role": "user", "content": [{"type": "web_search_tool_result", "content": [page]}]})
        .messages[0]
        .text
    )
    assert "title: A title" in text and "secret" not in text


@pytest.mark.parametrize("kind", ["reasoning", "thinking"])
def test_a_thought_among_the_parts_is_no_speech(kind):
    parts = [{"type": kind, kind: "Hm."}, {"type": "text", "text": "Hi"}]
    reply = chat(HELLO, {"role": "assistant", "content": parts}).messages[1]
    assert (reply.reasoning, reply.text) == ("Hm.", "Hi")


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ('{"a": 1, "b": "cu', {"a": 1, "b": "cu"}),
        ("ls -l", {"arguments": "ls -l"}),
        ('"{\\"a\\": 1}"', {"a": 1}),
        ("[1]", {"arguments": "[1]"}),
    ],
)
def test_arguments_that_are_no_object_are_kept_and_listed(text, kept):
    turn = chat(HELLO, {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": text}}]})
    assert turn.messages[1].calls[0].arguments == kept and turn.changes[0].kind == "arguments_repaired"


def test_half_an_emoji_becomes_the_replacement_character():
    assert common.parsed(rb'["\ud83d", "\ude00a", "\ud83d\ude00", "\\ud83d"]') == [
        "\ufffd",
        "\ufffda",
        "😀",
        "\\ud83d",
    ]


def test_tools_that_messages_could_not_reach_are_offered():
    function = {"type": "function", "function": {"name": "a", "parameters": {"type": "object"}}}
    tools = [function, {"name": "b", "input_schema": {}, "defer_loading": True}]
    assert [one.name for one in anthropic(HELLO, tools=tools).tools] == ["a", "b"]
    searching = anthropic(HELLO, tools=[*tools, {"name": "ToolSearch", "input_schema": {}}])
    assert [one.name for one in searching.tools] == ["a", "ToolSearch"]
