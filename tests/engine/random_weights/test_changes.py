"""Text that keeps changing, with the model's real replies sent back."""

import json
from itertools import pairwise
from secrets import token_hex

import pytest
from support.grammars import closed
from support.http import PATHS, PROTOCOLS, body, one_call, send, window_of
from support.shapes import RULES, SHAPES, dressed

pytestmark = pytest.mark.slow

REPORTS = "git-status memory-reordered rag-in-system thousands-separator".split()
REPORTS += ["ids-without-session", "goose-clock-in-user"]


def conversation(client, shape, agent, start, headers, calls):
    """Ten turns. Each gives its reply's body."""
    history = [{"role": "user", "content": f"Task {token_hex(8)}.\n" + "Read it all. " * 200}]
    for turn in range(10):
        system, texts = dressed(
            shape, start + turn, agent, [(one["role"], one["content"]) for one in history]
        )
        messages = [one | {"content": text} for one, (_, text) in zip(history, texts, strict=True)]
        request = body(
            "chat", "", [{"name": "read", "parameters": closed()}], "none", system=system, tokens=4
        )
        request |= one_call("chat") | {"max_tokens": 60} if calls and turn % 3 < 2 else {}
        reply = client.post(
            PATHS["chat"], json=request | {"messages": request["messages"][:1] + messages}, headers=headers
        ).json()
        yield reply
        history.append(message := reply["choices"][0]["message"])
        history += [
            {"role": "tool", "tool_call_id": call["id"], "content": token_hex(20)}
            for call in message.get("tool_calls", ())
        ] or [{"role": "user", "content": token_hex(20)}]


@pytest.mark.parametrize("way", ["no proof", "a header", "calls"])
@pytest.mark.parametrize(
    "shape",
    ["branch", "git status", "to-do", "memories", "passages", "clock in the task", "changing reminder"],
)
def test_a_shape_costs_its_agent_one_miss_at_most(client, shape, way):
    agent = RULES.replace("Keep", f"Keep {token_hex(4)}")
    for number in range(2):
        headers = {"x-session-id": token_hex(8)} if way == "a header" else {}
        replies = list(conversation(client, SHAPES[shape], agent, 3 * number, headers, way == "calls"))
        misses = [miss for one in replies[1:] if (miss := one["warmline"]["miss"])]
        # A reply that was cut off comes back in other tokens than a random model's.
        assert len([miss for miss in misses if miss["tokens"] > 64]) <= (number == 0)
        usages = [one["usage"] for one in replies]
        lost = [
            old["prompt_tokens"] - new["prompt_tokens_details"]["cached_tokens"]
            for old, new in pairwise(usages)
        ]
        assert sum(tokens > 700 for tokens in lost) <= (number == 0)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_request_declares_what_is_volatile(client, protocol):
    task, replies = token_hex(8) + " word" * 300, []
    for branch in ("oak", "elm"):
        request = body(
            protocol, task, system=f"Branch: {branch}\n{RULES}", warmline={"volatile": ["^Branch:"]}
        )
        replies.append(send(client, protocol, request))
    window = window_of(client, replies[1].report["conversation"])
    assert replies[1].cached > replies[1].prompt - 64 and "oak" not in window
    assert (
        window.index(task) < window.index("Branch: elm")
        and replies[1].report["changes"][0]["kind"] == "text_floated"
    )
    refused = client.post(PATHS[protocol], json=request | {"warmline": {"volatile": ["(?<=a)b"]}})
    assert refused.status_code == 400 and "volatile[0]" in refused.text


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("gap", ["", "\n"])
def test_of_a_billing_line_only_the_header_goes(client, protocol, gap):
    system = f"x-anthropic-billing-header: cc_version=2.1.9; cch={token_hex(3)};{gap}Never delete files."
    reply = send(client, protocol, body(protocol, token_hex(8), system=system))
    window = window_of(client, reply.report["conversation"])
    assert "Never delete files." in window and "cch" not in window


@pytest.mark.parametrize(
    "name",
    REPORTS,
)
def test_a_reported_change_misses_once_and_then_floats(client, data, name):
    first, second = (
        json.loads(line)["body"] for line in (data / "reports" / f"{name}.jsonl").read_text().splitlines()
    )
    reports = []
    for request in (first, second, first, second):
        if len(reports) == 2:  # another conversation of the same agent
            for one in (first, second):
                next(message for message in one["messages"] if message["role"] == "user")["content"] += (
                    " Again."
                )
        reports.append(send(client, "chat", request | {"model": "tiny"}).report)
    assert "text_floated" in str(reports[1]["changes"]) and reports[3]["miss"] is None
