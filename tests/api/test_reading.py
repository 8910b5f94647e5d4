"""What clients send, as one `Turn`."""

import pytest
from support.reading import HELLO, anthropic, chat, responses

from warmline.server.api.responses_tools import ResponsesTool, Toolbox
from warmline.server.turn import Breakpoint, Call, RequestError

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}


def identities(turn):
    return [message.identity for message in turn.messages]


def test_one_history_is_the_same_in_all_three_protocols_however_it_is_spelled():
    call = {
        "id": "c1",
        "type": "function",
        "function": {"name": "read", "arguments": '{ "path" : "caf\\u00e9" }'},
    }
    result = {"role": "tool", "tool_call_id": "c1", "content": [{"type": "text", "text": "Text"}]}
    turns = [
        chat(HELLO, {"role": "assistant", "content": text, key: thought, "tool_calls": [call]}, result)
        for key, thought, text in (("reasoning", "\nHm.\n", None), ("reasoning_content", "Hm.", "\n"))
    ]
    blocks = [
        {"type": "thinking", "thinking": "Hm."},
        {"type": "tool_use", "id": "c1", "name": "read", "input": {"path": "café"}},
    ]
    returned = {
        "type": "tool_result",
        "tool_use_id": "c1",
        "content": "Text",
        "cache_control": {"type": "ephemeral"},
    }
    turns.append(
        anthropic(HELLO, {"role": "assistant", "content": blocks}, {"role": "user", "content": [returned]})
    )
    turns.append(
        responses(
            HELLO,
            {
                "type": "reasoning",
                "id": "rs_1",
                "summary": [],
                "content": [{"type": "reasoning_text", "text": "Hm."}],
            },
            {"type": "function_call", "call_id": "c1", "name": "read", "arguments": '{"path":"café"}'},
            {"type": "function_call_output", "call_id": "c1", "output": "Text"},
        )
    )
    assert all(identities(turn) == identities(turns[0]) for turn in turns) and len(turns[0].messages) == 3


def test_every_kind_of_responses_tool_is_accepted_and_its_call_comes_back_in_kind():
    function = {"type": "function", "name": "read", "parameters": SCHEMA}
    tools = [
        {"type": "namespace", "name": "fs", "tools": [function]},
        {
            "type": "custom",
            "name": "patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "x"'},
        },
        {"type": "tool_search", "execution": "client", "parameters": SCHEMA},
        {"type": "web_search"},
    ]
    added = {"type": "additional_tools", "role": "developer", "tools": [function]}
    turn = responses(
        HELLO, {"role": "assistant", "content": [{"type": "output_text", "text": "Hi"}]}, added, tools=tools
    )
    assert [(tool.name, tool.deferred) for tool in turn.tools] == [
        ("fs__read", False),
        ("patch", False),
        ("tool_search", False),
        ("read", True),
    ]
    assert {change.kind for change in turn.changes} == {"hosted_tool_ignored", "custom_grammar_not_enforced"}
    toolbox = Toolbox([ResponsesTool(**tool) for tool in tools])
    assert toolbox.item(Call("1", "fs__read", {})).items() >= {"name": "read", "namespace": "fs"}.items()
    assert (
        toolbox.item(Call("1", "patch", {"input": "x"})).items()
        >= {"type": "custom_tool_call", "input": "x"}.items()
    )


def test_anthropics_additions_and_removals_leave_the_head_alone():
    tools = [
        {"name": "read", "input_schema": SCHEMA},
        {"name": "write", "input_schema": SCHEMA, "defer_loading": True},
    ]
    changes = [
        {"type": f"tool_{way}", "tool": {"type": "tool_reference", "name": name}}
        for way, name in (("addition", "write"), ("removal", "read"))
    ]
    turn = anthropic(HELLO, {"role": "system", "content": changes}, tools=tools)
    assert [tool.name for tool in turn.tools if not tool.deferred] == ["read"]
    assert turn.choice.names == ("write",) and '"write"' in turn.messages[-1].text


def test_each_vendors_breakpoints_and_their_times():
    def text(**mark):
        return {"role": "user", "content": [{"type": "text", "text": "Hi", **mark}]}

    hour = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    turn = anthropic(
        text(**hour),
        HELLO,
        tools=[{"name": "read", "input_schema": SCHEMA, **hour}],
        cache_control={"type": "ephemeral"},
    )
    assert turn.breakpoints == (Breakpoint(-1, 3600), Breakpoint(0, 3600), Breakpoint(1, 300))
    marked = text(prompt_cache_breakpoint={"mode": "explicit"})
    assert chat(marked, HELLO, prompt_cache_options={"mode": "explicit"}).breakpoints == (
        Breakpoint(0, 1800),
    )
    assert chat(HELLO, prompt_cache_retention="24h").breakpoints == (Breakpoint(0, 86400),)
    with pytest.raises(RequestError, match="maximum of 4"):
        anthropic(*[text(**hour)] * 5)


def test_sub_agents_of_one_session_are_different_conversations():
    session = {"x-claude-code-session-id": "s"}
    assert (
        chat(HELLO, headers=session).conversation
        != chat(HELLO, headers=session | {"x-claude-code-agent-id": "a"}).conversation
    )


def test_an_image_is_kept_for_vllm_to_render():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    assert chat({"role": "user", "content": [image]}).messages[0].media == (image,)
