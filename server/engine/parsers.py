"""Chooses vLLM's parsers by what a model's renderer writes. Ours read a reply wherever they can."""

import json
from argparse import Namespace
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

from warmline.server.backends.profile import THOUGHTFUL, ModelProfile, profile_of, written_answer
from warmline.server.engine.renderers import VllmRenderer
from warmline.server.masking.derivation import SAMPLE, TOOLS
from warmline.server.rendering.probe import Prober


def choose_parsers(args: Namespace, renderer: VllmRenderer) -> ModelProfile:
    """Fills in the flags that the operator left out."""
    profile = profile_of(renderer, renderer.stops, args.tool_call_parser)
    tokenizer, form = renderer.inner.tokenizer, profile.format
    if not args.tool_call_parser:
        known = [
            name for name in (form.parsers if form else ()) if name in ToolParserManager.list_registered()
        ]
        args.tool_call_parser = known[0] if known else None if form else _tool_parser(renderer, profile)
        if args.tool_call_parser and not form:
            args.tool_strict_level = "function"  # its structural tags then hold the names
    args.enable_auto_tool_choice = bool(args.tool_call_parser)
    is_given = args.reasoning_parser or args.structured_outputs_config.reasoning_parser
    if not is_given and profile.think_tags and (profile.traits.thinks or (form and form.channels)):
        likely = [*(form.parsers if form else ()), "qwen3", "deepseek_r1"]
        args.reasoning_parser = _reasoning_parser(likely, profile, tokenizer)
    elif not is_given and profile.wraps_answers:
        args.reasoning_parser = _unwrapping_parser(renderer)
    return profile


def holds_names(tool_parser: str | None) -> bool:
    """Whether vLLM has a grammar for this parser's calls."""
    return bool(tool_parser and ToolParserManager.get_tool_parser(tool_parser).structural_tag_model)


def _tool_parser(renderer: VllmRenderer, profile: ModelProfile) -> str | None:
    """The first that reads back a call which the renderer wrote, best one with a grammar."""
    call = SAMPLE[0]
    if not (text := Prober(renderer, renderer.stops).calls([call], TOOLS, profile.think_tags or ())):
        return None
    request = ChatCompletionRequest(
        messages=[], tools=[tool.definition() for tool in TOOLS], tool_choice="auto"
    )
    found = []
    for name in ToolParserManager.list_registered():
        with suppress(Exception):  # most refuse this tokenizer or this text, each in its own way
            parser = ToolParserManager.get_tool_parser(name)(renderer.inner.tokenizer, request.tools)
            (read,) = parser.extract_tool_calls(text, request).tool_calls
            if (read.function.name, json.loads(read.function.arguments)) == (call.name, call.arguments):
                found.append(name)
    return max(found, key=holds_names, default=None)


def _reasoning_parser(likely: Iterable[str], profile: ModelProfile, tokenizer: Any) -> str:
    """vLLM needs one to end a thought at `thinking_token_budget`, and to begin its own grammars after it."""
    assert profile.think_tags
    registered = ReasoningParserManager.list_registered()
    if profile.format and profile.format.channels:  # their parsers have no tags to compare
        return next((name for name in profile.format.parsers if name in registered), "")
    if len(tokenizer.encode(profile.think_tags[1], add_special_tokens=False)) > 1:  # they go by its token
        return ""
    for name in (*filter(registered.__contains__, likely), *registered):
        with suppress(Exception):  # a parser refuses a tokenizer that lacks its tags
            parser = ReasoningParserManager.get_reasoning_parser(name)(tokenizer)
            if parser.reasoning_end_str == profile.think_tags[1]:
                return str(name)
    return ""


def _unwrapping_parser(renderer: VllmRenderer) -> str:
    """The first that reads back a thought and an answer which the renderer wrote."""
    text, request = written_answer(Prober(renderer, renderer.stops)), ChatCompletionRequest(messages=[])
    for name in ReasoningParserManager.list_registered():
        with suppress(Exception):  # most refuse this tokenizer
            parser = ReasoningParserManager.get_reasoning_parser(name)(renderer.inner.tokenizer)
            if parser.extract_reasoning(text, request) == (THOUGHTFUL.reasoning, THOUGHTFUL.text):
                return str(name)
    return ""
