"""Forks on the real engine and its real cache."""

from secrets import token_hex

import jsonschema
import pytest
from support.grammars import closed
from support.http import PROTOCOLS, kept, one_call
from support.reducing import source
from support.sdks import Step, request

pytestmark = pytest.mark.slow

TOOLS = [{"name": "read_file", "parameters": closed()}]
SCHEMA = closed(safe={"type": "boolean"}, reason={"type": "string", "maxLength": 30}) | {
    "required": ["safe", "reason"]
}


def fork(client, conversation, tasks, **fields):
    return client.post(f"/v1/warmline/conversations/{conversation}/fork", json={"tasks": tasks, **fields})


def cached(result):
    return result["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_twelve_shared_forks_start_cached_and_fit_the_schema(client, sdks, protocol):
    goal, steps = f"Review {token_hex(4)}", [Step("a", "read_file", {}, source(0, 3800))]
    parent = sdks.send(protocol, request(protocol, goal, steps, TOOLS, tokens=400) | one_call(protocol))
    tasks = [f"Is function number {number} safe?" for number in range(12)]
    results = fork(client, parent.report["conversation"], tasks, schema=SCHEMA).json()["results"]
    shares = [cached(result) / result["usage"]["prompt_tokens"] for result in results]
    print(f"{parent.prompt} tokens in the parent; forks are {min(shares):.1%} cached or more")
    assert 3900 < parent.prompt < 4100 and len(results) == 12 and min(shares) >= 0.95
    for result in results:
        jsonschema.validate(result["output"], SCHEMA)

    steps.append(Step(*parent.calls[0], "Done."))
    after = sdks.send(protocol, request(protocol, goal, steps, TOOLS))
    assert after.prompt - after.prefilled >= kept(parent.prompt) and after.prompt < parent.prompt + 100
    assert after.report["conversation"] == parent.report["conversation"]


def test_a_fresh_fork_gets_only_the_instructions_and_a_failure_stays_its_own(client, sdks):
    made = request("chat", source(1, 2000), [], TOOLS, prompt_cache_key="agent/one")
    made["messages"].insert(0, {"role": "system", "content": source(2, 300)})
    sdks.send("chat", made)
    sdks.send("chat", request("chat", "Make a title.", [], [], prompt_cache_key="agent/one"))
    tasks = ["Count.", source(3, 41_000), "Sum."]
    good, bad, other = fork(client, "agent/one", tasks, context="fresh", max_tokens=5).json()["results"]
    assert (
        300 < good["usage"]["prompt_tokens"] < 350
        and cached(good) >= 288
        and good["output"]
        and other["output"]
    )
    assert bad["output"] is None and bad["error"]["code"] == "context_length_exceeded"
    (cut,) = fork(client, "agent/one", ["Count."], schema=SCHEMA, max_tokens=2).json()["results"]
    assert "max_tokens" in cut["error"]["message"] and cut["usage"]["prompt_tokens"] > 2300


@pytest.mark.parametrize(
    ("fields", "key", "status", "cause"),
    [
        ({}, "two", 404, "no turn"),
        ({"tasks": []}, "one", 400, "tasks"),
        ({"tasks": ["x"] * 65}, "one", 400, "at most 64"),
        ({"context": "mine"}, "one", 400, "context"),
        ({"schema": {"type": "thing"}}, "one", 400, "schema.type"),
        ({"max_token": 1}, "one", 400, "max_token: unknown key"),
    ],
)
def test_a_bad_fork_is_refused(client, sdks, fields, key, status, cause):
    conversation = sdks.send("chat", request("chat", "Hi", [], [])).report["conversation"]
    response = client.post(
        f"/v1/warmline/conversations/{conversation}/fork",
        json={"tasks": ["Count."]} | fields,
        headers={"authorization": f"Bearer {key}"},
    )
    assert response.status_code == status and cause in response.json()["error"]["message"]


def test_the_model_forks_by_itself_and_the_client_sees_none_of_it(sdks, tokenizer):
    bias = {str(token): 50 for token in tokenizer.convert_tokens_to_ids(["fork", '"]'])}
    fresh = [
        token for text, token in tokenizer.vocab.items() if "fresh".startswith(text.lstrip('Ġ":') or "-")
    ]
    bias |= dict.fromkeys(map(str, fresh), -100)  # so the fork is a shared one
    own = {"fork_tool": True, "context": {"enabled": False, "max_steps": 1, "read_tokens": 100}}
    fields = {"warmline": own, "logit_bias": bias, "temperature": 0, "parallel_tool_calls": False}
    goal = source(token_hex(4), 2000)
    first = sdks.send("chat", request("chat", goal, [], TOOLS, "required", 900, **fields))
    start, *forks, end = first.report["iterations"]
    assert forks and all(run["kind"] == "fork" for run in forks) and first.calls[0][1] == "read_file"
    assert all(run["cached"] >= kept(start["prompt"]) for run in (*forks, end))
    second = sdks.send("chat", request("chat", goal, [Step(*first.calls[0], "Done.")], TOOLS, **fields))
    assert second.prompt - second.prefilled >= kept(end["prompt"])
