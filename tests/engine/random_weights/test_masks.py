"""Random logits are the hardest test of a mask."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from jsonschema import Draft202012Validator
from support.grammars import closed
from support.http import PATHS, PROTOCOLS, body, forget_all, send

pytestmark = pytest.mark.slow

SCHEMAS = {
    "read": closed(path={"type": "string", "maxLength": 4}) | {"required": ["path"]},
    "read_all": closed(),
    "fs.write-file": closed(mode={"enum": ["a", "w"]}, size={"type": "integer", "minimum": 3, "maximum": 40}),
    "mcp__web__open": closed(
        ids={"type": "array", "items": {"type": "string", "pattern": "^[a-c]$"}, "maxItems": 2}
    ),
}
TOOLS = [{"name": name, "parameters": schema, "strict": True} for name, schema in SCHEMAS.items()]


def test_a_thousand_seeded_requests_make_no_disallowed_or_invalid_call(client, tokenizer):
    eager = {str(tokenizer.convert_tokens_to_ids("<tool_call>")): 11, str(tokenizer.eos_token_id): 11.5}

    def check(seed):
        draw, protocol = random.Random(seed), PROTOCOLS[seed % 3]
        allowed, mode = (
            draw.sample(list(SCHEMAS), draw.randint(1, 3)),
            draw.choice(["auto", "required", "none"]),
        )
        request = body(protocol, "Hi", TOOLS, mode, tokens=110, seed=seed, logit_bias=eager)
        reply = send(client, protocol, request | {"warmline": {"tools": {"allow": allowed}}})
        assert "<tool_call>" not in reply.text and (mode != "required" or not reply.text.strip())
        for name, arguments in reply.calls:
            assert name in allowed and mode != "none"
            Draft202012Validator(SCHEMAS[name]).validate(arguments)
        return len(reply.calls)

    with ThreadPoolExecutor(32) as pool:
        assert sum(pool.map(check, range(1000))) > 400


def once(protocol, choice, **more):
    return body(
        protocol, "Hi", TOOLS, tokens=300, tool_choice=choice, parallel_tool_calls=False, seed=1, **more
    )


@pytest.mark.parametrize(
    ("protocol", "choice"),
    [
        ("chat", {"type": "function", "function": {"name": "read"}}),
        (
            "chat",
            {
                "type": "allowed_tools",
                "allowed_tools": {
                    "mode": "required",
                    "tools": [{"type": "function", "function": {"name": "read"}}],
                },
            },
        ),
        ("responses", {"type": "function", "name": "read"}),
        (
            "responses",
            {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "read"}]},
        ),
        ("messages", {"type": "tool", "name": "read"}),
    ],
)
def test_each_vendors_way_to_narrow_keeps_the_prefix(client, protocol, choice):
    free = send(client, protocol, body(protocol, "Hi", TOOLS))
    narrowed = send(client, protocol, once(protocol, choice))
    assert [name for name, _ in narrowed.calls] == ["read"] and narrowed.cached >= free.prompt - 48


def test_every_one_of_n_choices_is_masked(client):
    reply = client.post(
        PATHS["chat"], json=once("chat", "required", n=3, warmline={"tools": {"allow": ["read"]}})
    ).json()
    assert [choice["message"]["tool_calls"][0]["function"]["name"] for choice in reply["choices"]] == [
        "read"
    ] * 3


def test_a_call_that_max_tokens_cuts_is_no_call(client):
    (choice,) = client.post(PATHS["chat"], json=body("chat", "Hi", TOOLS, "required", tokens=6)).json()[
        "choices"
    ]
    assert choice["finish_reason"] == "length" and "tool_calls" not in choice["message"]


def test_a_prefill_goes_on_inside_its_call(client):
    request = body(
        "messages", "Hi", TOOLS, tokens=300, tool_choice={"type": "auto", "disable_parallel_tool_use": True}
    )
    request["messages"].append({"role": "assistant", "content": '<tool_call>\n{"name": "fs.'})
    assert [name for name, _ in send(client, "messages", request).calls] == ["fs.write-file"]


def test_a_machine_moves_with_the_history(client):
    request = once("chat", None, warmline={"tools": {"machine": "read_first", "mode": "required"}})
    names = []
    for result in ("Error: no such file", "The text", "Done"):
        message = client.post(PATHS["chat"], json=request).json()["choices"][0]["message"]
        (call,) = message["tool_calls"]
        request["messages"] += [message, {"role": "tool", "tool_call_id": call["id"], "content": result}]
        names.append(call["function"]["name"])
    assert names[:2] == ["read", "read"] and names[2] != "read"


def test_masks_hold_through_preemption(client):
    def preemptions():
        lines = client.get("/metrics").text.splitlines()
        return float(next(line for line in lines if line.startswith("vllm:num_preemptions_total")).split()[1])

    def call(seed):
        tool = {"name": "long", "parameters": schema, "strict": True}
        request = body("chat", f"{seed}" + " word" * 400, [tool], "required", tokens=900, seed=seed)
        return send(client, "chat", request | {"parallel_tool_calls": False}).calls

    schema = closed(digits={"type": "array", "items": {"const": 1}, "minItems": 70, "maxItems": 70}) | {
        "required": ["digits"]
    }
    forget_all(client)
    before = preemptions()
    with ThreadPoolExecutor(70) as pool:  # their prompts fit in the pool, and their replies don't
        assert list(pool.map(call, range(70))) == [[("long", {"digits": [1] * 70})]] * 70
    assert preemptions() > before
