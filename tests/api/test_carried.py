"""Field by field through the SDKs' types: what a message carries reaches the prompt, or is listed."""

import os
import typing

import pytest
from anthropic.types.beta import BetaMessageParam
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam
from support.agent import template
from support.reading import HELLO, anthropic, chat, responses
from typing_extensions import get_type_hints

from warmline.server.rendering.dropped import dropped
from warmline.server.rendering.probe import Prober, probe
from warmline.server.rendering.results import paired
from warmline.server.rendering.roles import in_place
from warmline.server.rendering.template import Template
from warmline.server.turn import RequestError

LAST = {"role": "user", "content": "Go on."}
PROTOCOLS = {
    "chat": (chat, ChatCompletionMessageParam),
    "responses": (responses, ResponseInputItemParam),
    "messages": (anthropic, BetaMessageParam),
}
# The fields that carry nothing for the model: they name a part, or speak to the server.
SILENT = {
    *"type role id call_id tool_call_id tool_use_id signature".split(),
    *"cache_control prompt_cache_breakpoint logprobs execution defer_loading eager_input_streaming".split(),
}
# The fields that the server takes and lists. A new field of an SDK belongs here, or in the prompt.
LISTED = {
    "chat": "name",
    "responses": """allowed_callers annotations async caller description encrypted_content name namespace
        output_schema phase reasoning status summary""",
    "messages": """allowed_callers caller citations data encrypted_content input_examples reasoning
        tool_changes toolset_name transformations""",
}


def variants(kind, depth=0):
    """Each field of a type, with two values of the type that differ only there."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Annotated, typing.Required, typing.NotRequired):
        yield from variants(inner[0], depth)
    elif origin is typing.Union:
        for way in inner:
            yield from variants(way, depth)
    elif origin in (typing.Literal, dict, os.PathLike, typing.IO):
        return
    elif origin:
        yield from ((field, [plain], [one]) for field, plain, one in variants(inner[0], depth))
    elif hasattr(kind, "__total__") and depth < 4:
        plain = sample(kind, "Plain")
        for key, own in get_type_hints(kind, include_extras=True).items():
            if key not in SILENT:
                if (marked := sample(own, "Marked")) != plain.get(key):
                    yield key, plain, plain | {key: marked}
                for field, before, after in variants(own, depth + 1):
                    yield field, plain | {key: before}, plain | {key: after}


def sample(kind, word, depth=0):
    """A value with its required fields. A marked one differs from a plain one wherever it can."""
    origin, inner, is_marked = typing.get_origin(kind), typing.get_args(kind), word == "Marked"
    if origin is typing.Literal:
        telling = [one for one in inner if one not in ("completed", "auto", "direct")]
        return (telling or inner)[-1] if is_marked else "completed" if "completed" in inner else inner[0]
    if origin is typing.Union:
        ways = [way for way in inner if way is not type(None)]
        return sample(
            ways[-1] if is_marked and all(hasattr(way, "__total__") for way in ways) else ways[0], word, depth
        )
    if origin in (typing.Annotated, typing.Required, typing.NotRequired):
        return sample(inner[0], word, depth)
    if origin is dict or kind is object:
        return {"key": word}
    if origin:
        return [sample(inner[0], word, depth)]
    if not hasattr(kind, "__total__"):
        return {int: 1 + is_marked, float: 1.0 + is_marked, bool: is_marked}.get(kind, word)
    hints = get_type_hints(kind, include_extras=True) if depth < 6 else {}
    needed = [key for key, own in hints.items() if typing.get_origin(own) is typing.Required]
    needed += [key for key in ("type", "call_id") if key in hints]
    return {key: sample(hints[key], word, depth + 1) for key in needed or list(hints)[:1]}


@pytest.fixture(scope="module")
def shown(tokenizer):
    """What the default model sees of a turn, and the places that its reply lists."""
    render, traits = Prober(Template(tokenizer)), probe(Template(tokenizer))

    def shown(turn):
        turn = paired(turn)
        prompt = (
            render(*in_place(turn.messages, traits), tools=turn.tools),
            [one.media for one in turn.messages],
        )
        return (prompt, turn.choice.names, turn.tools), {*turn.changes, *dropped(turn, traits, False)}

    return shown


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_what_a_message_carries_is_shown_or_listed(protocol, shown):
    (read, kind), listed, lost, tried = PROTOCOLS[protocol], set(), [], 0
    given = {"tools": [{"name": "Plain", "input_schema": {}}]} if protocol == "messages" else {}
    for field, plain, marked in variants(kind):
        try:
            (before, _), (after, changes) = (
                shown(read(HELLO, one, LAST, **given)) for one in (plain, marked)
            )
        except RequestError:  # which names the cause
            continue
        tried += 1
        named = {
            one.where.rpartition(".")[2]
            for one in changes
            if one.kind in ("field_ignored", "dropped_by_template")
        }
        is_replaced = any(one.kind.startswith(("content_replaced", "hosted_")) for one in changes)
        if before == after and not is_replaced:
            listed |= named
            lost += [] if named else [(field, marked)]
    assert tried > 20 and lost == []
    assert listed == set(LISTED[protocol].split())


def test_a_search_result_and_a_document_show_their_labels():
    text = [{"type": "text", "text": "Words."}]
    found = {"type": "search_result", "title": "A title", "source": "a.org", "content": text}
    paper = {
        "type": "document",
        "title": "Paper",
        "context": "Old",
        "source": {"type": "text", "data": "More."},
    }
    (message,) = anthropic({"role": "user", "content": [found, paper]}).messages
    assert message.text == "Title: A title\nSource: a.org\nWords.\nTitle: Paper\nContext: Old\nMore."


def test_a_field_on_every_message_is_listed_once():
    said = {"role": "assistant", "content": "Hm.", "phase": "commentary"}
    assert [one.where for one in responses(*[HELLO, said] * 50).changes] == ["input[99].phase"]


def test_reasoning_is_listed_only_where_the_template_drops_it():
    traits = probe(template("thinking"))
    call = {"id": "c", "function": {"name": "f"}}
    loop = (
        HELLO,
        {"role": "assistant", "reasoning": "Hm.", "tool_calls": [call]},
        {"role": "tool", "content": "1"},
    )
    assert not dropped(chat(*loop), traits, False) and not dropped(chat(*loop, LAST), traits, True)
    assert [one.where for one in dropped(chat(*loop, LAST), traits, False)] == ["messages[1].reasoning"]


@pytest.mark.parametrize(
    ("read", "tool", "choice"),
    [
        (chat, {"type": "web_search"}, {"type": "web_search"}),
        (chat, {"type": "web_search"}, {"type": "function", "function": {"name": "web_search"}}),
        (responses, {"type": "web_search"}, {"type": "web_search"}),
        (responses, {"type": "web_search"}, {"type": "function", "name": "web_search"}),
        (
            anthropic,
            {"type": "web_search_20250305", "name": "web_search"},
            {"type": "tool", "name": "web_search"},
        ),
    ],
)
def test_a_choice_of_a_hosted_tool_is_refused_for_what_it_is(read, tool, choice):
    with pytest.raises(RequestError, match="'web_search', a hosted tool"):
        read(HELLO, tools=[tool], tool_choice=choice)
