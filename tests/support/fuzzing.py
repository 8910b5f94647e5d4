"""Valid inputs that use every field, and seeded damage to them. FUZZ=100 runs a hundred times as many."""

import json
import os
import random
from copy import deepcopy

SCALE = int(os.environ.get("FUZZ", 1))

_TEXTS = [
    "",
    " ",
    "\0",
    "\r\n",
    "é你😀",
    "\u2028",
    "\ufdd0\ufdd1",
    "<|end_of_text|>",
    "</tool_call>",
    "{{7*7}}",
]
_TEXTS += ["../..", "*", "[", "(", "#", "#/$defs/a", "@a.md", "stored:0123456789abcdef", "a" * 3000, "1"]
_ODD = [*_TEXTS, None, True, False, 0, -1, 1, 2, 0.5, 1e308, 2**31, 2**63, 2**64, -(2**63) - 1, 10**400]
_ODD += [[], {}, [[]], [None], [{}], [""], [1], {"": ""}, {"type": {}}]

SCHEMA = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "minLength": 1, "maxLength": 9, "format": "date"},
        "line": {"type": ["integer", "null"], "minimum": 1, "exclusiveMaximum": 9, "multipleOf": 2},
        "mode": {"anyOf": [{"enum": ["a", 1]}, {"const": 2}, {"$ref": "#/$defs/a"}], "nullable": True},
        "tags": {
            "type": "array",
            "prefixItems": [{}],
            "items": {"type": "number"},
            "minItems": 1,
            "maxItems": 3,
        },
    },
    "$defs": {"a": {"allOf": [{"type": "string"}, {"pattern": "^a+$"}]}},
    "required": ["path"],
    "additionalProperties": False,
}
_MARK = {"cache_control": {"type": "ephemeral", "ttl": "5m"}}
_OURS = {
    "prefix": "stable",
    "tools": {"allow": ["re*"], "deny": [], "mode": "auto"},
    "context": {"window": 3000, "compact_at": 0.5, "result_tokens": 100, "max_steps": 1, "vary": True},
    "workspace": "fuzzed",
    "fork_tool": False,
}
_SHARED = {"stream": False, "warmline": _OURS, "chat_template_kwargs": {"documents": None}, "temperature": 1}
_SHARED |= {"top_p": 1, "top_k": 5, "min_p": 0, "seed": 1, "priority": 0, "cache_salt": "s", "min_tokens": 0}
_SHARED |= {"logit_bias": {"5": 1}, "stop": ["zz"], "vllm_xargs": {"a": 1}, "repetition_penalty": 1.1}
_OPENAI = {"prompt_cache_key": "fuzz", "prompt_cache_options": {"ttl": "30m", "prewarm": False}}
_FUNCTION = {"name": "read", "description": "Reads.", "parameters": SCHEMA, "strict": False}
_TODO = {"todos": [{"content": "Read @a.md", "status": "pending"}]}
_RESULT = "A line of the result.\n" * 30

REQUESTS = {
    "/v1/chat/completions": _SHARED
    | _OPENAI
    | {
        "messages": [
            {"role": "system", "content": [{"type": "text", "text": "It is 09:00.", **_MARK}]},
            {"role": "user", "content": "Read @a.md", "name": "ana"},
            {
                "role": "assistant",
                "content": "Yes.",
                "reasoning": "Hm.",
                "tool_calls": [
                    {
                        "id": "c1",
                        "type": "function",
                        "function": {"name": "read", "arguments": json.dumps(_TODO)},
                    }
                ],
            },
            {"role": "tool", "tool_call_id": "c1", "content": _RESULT},
            {"role": "developer", "content": "Be brief."},
        ],
        "tools": [{"type": "function", "function": _FUNCTION}],
        "tool_choice": {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto", "tools": [{"type": "function", "function": {"name": "read"}}]},
        },
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "a", "schema": {"type": "object"}},
        },
        "max_tokens": 4,
        "n": 1,
        "logprobs": True,
        "top_logprobs": 1,
        "prompt_logprobs": None,
        "stream_options": None,
        "parallel_tool_calls": True,
        "reasoning_effort": "low",
        "echo": False,
        "continue_final_message": False,
        "truncate_prompt_tokens": None,
        "stop_token_ids": [9],
        "bad_words": ["no"],
        "allowed_token_ids": None,
        "request_id": "r",
        "use_beam_search": False,
    },
    "/v1/responses": _SHARED
    | _OPENAI
    | {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Read @a.md"}]},
            {
                "type": "reasoning",
                "summary": [{"type": "summary_text", "text": "Hm."}],
                "encrypted_content": "warmline:SG0u",
            },
            {
                "type": "function_call",
                "call_id": "c1",
                "name": "read",
                "arguments": "{}",
                "status": "completed",
            },
            {"type": "function_call_output", "call_id": "c1", "output": _RESULT},
            {"type": "custom_tool_call", "call_id": "c2", "name": "patch", "namespace": "re", "input": "x"},
            {"type": "custom_tool_call_output", "call_id": "c2", "output": "ok"},
            {"type": "additional_tools", "tools": [{"type": "function", "name": "rest", "parameters": {}}]},
        ],
        "tools": [
            {"type": "function", **_FUNCTION},
            {"type": "web_search"},
            {"type": "tool_search", "execution": "client"},
            {
                "type": "namespace",
                "name": "re",
                "tools": [
                    {
                        "type": "custom",
                        "name": "patch",
                        "format": {"syntax": "lark", "definition": "start: /a/"},
                    }
                ],
            },
        ],
        "tool_choice": "auto",
        "text": {"format": {"type": "text"}},
        "reasoning": {"effort": "low"},
        "context_management": [{"type": "compaction", "compact_threshold": 90_000}],
        "max_output_tokens": 4,
        "include": ["reasoning.encrypted_content"],
        "store": True,
        "metadata": {},
    },
    "/v1/messages": _SHARED
    | {
        "system": [{"type": "text", "text": "Be brief.", **_MARK}],
        "messages": [
            {
                "role": "user",
                "content": [{"type": "document", "source": {"type": "text", "data": "A text."}}],
            },
            {
                "role": "assistant",
                "content": [
                    {"type": "compaction", "content": "So far, nothing.", "encrypted_content": None},
                    {"type": "thinking", "thinking": "Hm."},
                    {"type": "tool_use", "id": "c1", "name": "read", "input": _TODO},
                ],
            },
            {
                "role": "user",
                "content": [
                    {
                        "type": "tool_result",
                        "tool_use_id": "c1",
                        "is_error": False,
                        "content": [
                            {"type": "text", "text": _RESULT},
                            {"type": "tool_reference", "tool_name": "rest"},
                        ],
                    }
                ],
            },
            {
                "role": "system",
                "content": [{"type": "tool_removal", "tool": {"type": "tool_reference", "name": "rest"}}],
            },
        ],
        "tools": [
            {"name": "read", "input_schema": SCHEMA},
            {"name": "rest", "input_schema": {}, "defer_loading": True},
        ],
        "tool_choice": {"type": "auto", "disable_parallel_tool_use": False},
        "stop_sequences": ["zz"],
        "thinking": {"type": "enabled", "budget_tokens": 2},
        "diagnostics": {"previous_message_id": "m"},
        "context_management": {
            "edits": [
                {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}},
                {
                    "type": "clear_tool_uses_20250919",
                    "trigger": {"type": "tool_uses", "value": 0},
                    "keep": {"type": "tool_uses", "value": 0},
                    "clear_tool_inputs": True,
                    "exclude_tools": [],
                },
            ]
        },
        "output_config": {"effort": "low"},
        "max_tokens": 4,
    },
}


def _places(value):
    """Each container in a value, with each of its keys."""
    for key in (
        list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    ):
        yield value, key
        yield from _places(value[key])


def damaged(valid, rounds):
    """Copies in which up to three parts are odd, gone, doubled or taken from elsewhere."""
    draw = random.Random(f"{SCALE} {valid}")
    for _ in range(rounds * SCALE):
        copy = json.loads(json.dumps(valid))
        for _ in range(draw.choice([1, 1, 2, 3])):
            if not (places := list(_places(copy))):
                break
            (holder, key), (other, its) = draw.choices(places, k=2)
            value, kind = deepcopy(draw.choice([other[its], *draw.choices(_ODD, k=4)])), draw.randrange(8)
            if kind == 0:
                del holder[key]
            elif kind == 1 and isinstance(holder, list):
                holder.insert(draw.randrange(len(holder)), deepcopy(holder[key]))
            else:
                holder[its if kind == 1 and isinstance(its, str) else key] = value
        yield copy


def garbled(text, rounds):
    """Copies in which up to four stretches are odd, gone or taken from elsewhere."""
    draw = random.Random(f"{SCALE} {text}")
    for _ in range(rounds * SCALE):
        copy = text
        for _ in range(draw.randint(1, 4)):
            at, other = (draw.randint(0, len(copy)) for _ in range(2))
            piece = draw.choice(["", copy[other : other + draw.randint(1, 30)], draw.choice(_TEXTS)])
            copy = copy[:at] + piece + copy[at + draw.choice([0, 1, 8]) :]
        yield copy
