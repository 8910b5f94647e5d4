"""Each of Warmline's hooks in vLLM, on the code path that a GPU takes."""

import json
from concurrent.futures import ThreadPoolExecutor
from secrets import token_hex

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.grammars import closed
from support.http import PATHS, body, eventually, forget_all, gauge, kept, send, steered, written

from warmline.benchmarks.inputs import read_recording

pytestmark = pytest.mark.slow

ONES = closed(ones={"type": "array", "items": {"const": 1}, "minItems": 24, "maxItems": 24}) | {
    "required": ["ones"]
}
BARE = [{"name": name, "parameters": closed()} for name in ("read", "write")]
STRICT = [{"name": name, "parameters": ONES, "strict": True} for name in ("read", "write")]


def text(tokens):
    return token_hex(4) + " word" * tokens


def calling(name, words, tools=BARE, **more):
    mask = {"tools": {"allow": [name], "mode": "required"}, "prefix": "stable"}
    fields = {"parallel_tool_calls": False, "temperature": 0, "return_token_ids": True}
    return body("chat", words, tools, tokens=150, warmline=mask, **fields, **more)


def step(client, request):
    """Sends it, and adds the call and a result to its history."""
    reply = client.post(PATHS["chat"], json=request).raise_for_status().json()
    message = reply["choices"][0]["message"]
    (call,) = message["tool_calls"]
    request["messages"] += [message, {"role": "tool", "tool_call_id": call["id"], "content": "Done"}]
    return reply | {
        "name": call["function"]["name"],
        "cached": reply["usage"]["prompt_tokens_details"]["cached_tokens"],
    }


def on_device(client):
    return gauge(client, "warmline_masked_runs_total", where="device")


def until_its_table_is_ready(client, request):
    """Requests take the usual path meanwhile."""
    before = on_device(client)
    eventually(lambda: send(client, "chat", request | {"max_tokens": 1}) and on_device(client) > before)


def test_the_self_test_and_the_measuring_leave_no_trace(plain):
    counted = [
        sample
        for family in text_string_to_metric_families(plain.first_metrics)
        for sample in family.samples
        if family.type in ("counter", "histogram") or family.name.endswith(("leases", "usage_perc"))
        if family.name.startswith(("vllm", "warmline")) and not sample.name.endswith("_created")
    ]
    assert len(counted) > 100 and [sample for sample in counted if sample.value] == []
    assert plain.first_overview["turns"] == 0 and plain.first_overview["pool"]["leased"] == 0
    assert not any(one["on"] for one in plain.first_overview["rewrites"]["verdicts"].values())


def test_a_tool_loop_is_planned_and_masked(plain):
    request, before = calling("read", text(500), system="It is 10:00."), 0
    for minute, name in enumerate(("read", "write", "read")):
        request["messages"][0]["content"], request["warmline"]["tools"]["allow"] = (
            f"It is 10:0{minute}.",
            [name],
        )
        reply = step(plain, request)
        seen = plain.post("/detokenize", json={"tokens": reply["prompt_token_ids"]}).json()["prompt"]
        assert reply["name"] == name and reply["cached"] >= kept(before)
        assert seen.count(" word") == 500 and seen.index("10:00") <= seen.index(f"10:0{minute}")
        before = reply["usage"]["prompt_tokens"]


def test_a_client_cannot_send_tokens_of_its_own(plain):
    own = {"kv_transfer_params": {"prompt_token_ids": [5, 6, 7]}, "max_tokens": 1, "model": "tiny"}
    request = {"messages": [{"role": "user", "content": text(50)}]} | own
    for more in ({}, {"add_special_tokens": True}):  # planned, and rendered by vLLM
        assert send(plain, "chat", request | more).prompt > 50
    if "version 0.32" not in plain.log.read_text():  # which has no switch for its own routes
        assert plain.post("/invocations", json=request).json()["usage"]["prompt_tokens"] > 50


def test_by_default_it_speculates_only_where_that_refuses_no_request(plain):
    log = plain.log.read_text()
    assert ('"suffix_decoding_corpus_tokens": 0' in log) == ("version 0.32" not in log)
    request = body("chat", text(50), tokens=12, min_p=0.1, logit_bias={"500": 100}, return_token_ids=True)
    reply = plain.post(PATHS["chat"], json=request).raise_for_status().json()
    assert reply["choices"][0]["token_ids"] == [500] * 12 and reply["usage"]["completion_tokens"] == 12
    (turn,) = plain.get(f"/v1/warmline/conversations/{reply['warmline']['conversation']}").json()["turns"]
    assert (turn["tokens_a_step"] > 1.5) == ("version 0.32" not in log)


def test_leases_outlast_a_flood_on_the_gpu_and_other_blocks_in_ram(plain):
    agent, marked, unmarked = calling("read", text(1000)), text(1000), text(1000)
    first = step(plain, agent)
    heads = [[{"type": "text", "text": marked, "cache_control": {"type": "ephemeral"}}], unmarked]
    for system in heads:
        send(plain, "messages", body("messages", "Hello", system=system, tokens=1))
    for _ in range(5):
        send(plain, "chat", body("chat", text(plain.pool // 4), tokens=1))
    assert step(plain, agent)["cached"] >= kept(first["usage"]["prompt_tokens"])
    replies = [send(plain, "messages", body("messages", "Bye", system=one, tokens=1)) for one in heads]
    leased, other = (reply.report["cached_in"] for reply in replies)
    assert leased["gpu"] >= 992 and other["gpu"] == 0 and other["ram"] >= 992


def test_a_steered_reply_goes_on_from_its_blocks(plain):
    key = token_hex(4)
    request = body("chat", text(500), tokens=60, min_tokens=60, stream=True, prompt_cache_key=key, seed=1)
    with plain.stream("POST", PATHS["chat"], json=request) as response:
        chunks = written(response)
        for _ in range(35):
            next(chunks)
        route = f"/v1/warmline/conversations/{key}/steer"
        plain.post(route, json={"message": "Stop."}).raise_for_status()
        first, second = list(chunks)[-1]["warmline"]["iterations"]
    assert 33 < first["output"] < 60 and second["cached"] >= first["prompt"] + first["output"] - 33


def test_an_unstreamed_reply_is_steered_too(plain):
    key = token_hex(4)
    request = body("chat", text(100), tokens=25, min_tokens=25, prompt_cache_key=key, seed=1)
    reply = steered(plain, key, "Stop.", lambda: send(plain, "chat", request))
    assert len(reply.report["iterations"]) == 2


@pytest.mark.parametrize("prefix", ["stable", None])
def test_opencode_goes_through_a_new_day_and_a_new_tool(plain, data, prefix):
    """One recording has each event, so the second's tools go into the first's later turns."""
    nextday, mcp = (
        read_recording(data / "clients" / f"opencode.{name}.jsonl") for name in ("nextday", "mcp")
    )
    names = "warmline_masked_runs_total", "vllm:spec_decode_num_drafts_total"
    counts, before, misses = [gauge(plain, name) for name in names], 0, []
    for request, other in zip(nextday[1:], mcp[1:], strict=True):
        made = request.body | {"tools": other.body["tools"], "model": "tiny", "max_tokens": 4}
        made |= {"temperature": 0, "logit_bias": {"500": 100}, "warmline": {"prefix": prefix}}
        headers = {"x-session-id": request.headers["x-session-id"]}
        lines = plain.post(PATHS["chat"], json=made, headers=headers).raise_for_status().text.split("\n")
        last = [json.loads(line[6:]) for line in lines if line.startswith("data: {")][-1]
        if last["usage"]["prompt_tokens_details"]["cached_tokens"] < kept(before):
            misses.append(last["warmline"]["miss"])
        before = last["usage"]["prompt_tokens"]
    masked, drafts = (gauge(plain, name) - old for name, old in zip(names, counts, strict=True))
    assert before > 8000 and masked == len(nextday) - 1
    assert drafts or "version 0.32" in plain.log.read_text()  # which doesn't speculate by default
    kinds = {change["kind"] for change in last["warmline"]["changes"]}
    if prefix:
        assert not misses and {"value_appended", "tool_appended"} <= kinds
    else:  # random weights prove no rewrite
        assert kinds == {"dropped_by_template"}  # the recording's reasoning
        assert [miss["saved_by"] for miss in misses] == [["loop_note", "tool_appended"]]


def preempted(client, request, room):
    """The calls of two such requests, whose prompts leave `room` tokens of the pool between them."""
    forget_all(client)
    empty = send(client, "chat", request("") | {"max_tokens": 1}).prompt
    forget_all(client)
    eventually(lambda: gauge(client, "warmline_leases") == 0)
    # A cache salt each, or they would share the head's blocks. A cold request must leave 1% of the pool.
    words = " word" * ((client.pool - room) // 2 - empty)
    requests = [request(words) | {"cache_salt": token_hex(4)} for _ in range(2)]
    before = gauge(client, "vllm:num_preemptions_total")
    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(lambda one: send(client, "chat", one), requests))
    assert gauge(client, "vllm:num_preemptions_total") > before
    return [reply.calls for reply in replies]


def test_a_mask_holds_through_preemption(speculating):
    ones = ONES | {"properties": {"ones": ONES["properties"]["ones"] | {"minItems": 70, "maxItems": 70}}}
    tools = [tool | {"parameters": ones} for tool in STRICT]
    calls = preempted(speculating, lambda words: calling("read", words, tools) | {"max_tokens": 300}, 132)
    assert calls == [[("read", {"ones": [1] * 70})]] * 2


def test_a_mask_holds_through_accepted_and_rejected_drafts(speculating):
    """vLLM 0.32 doesn't count a drafted token that the mask refuses, so it is their places that count."""
    names = [f"vllm:spec_decode_num_{kind}_total" for kind in ("accepted_tokens", "drafts")]
    places = 7 if "version 0.32" in speculating.log.read_text() else 3
    before = [gauge(speculating, name) for name in names]
    reply = send(speculating, "chat", calling("write", text(10), STRICT))
    accepted, drafts = (gauge(speculating, name) - old for name, old in zip(names, before, strict=True))
    assert reply.calls == [("write", {"ones": [1] * 24})] and 0 < accepted < places * drafts


@pytest.mark.parametrize(("allowed", "other"), [("read", "write"), ("write", "read")])
def test_the_triton_kernel_masks_on_the_device(speculating, allowed, other):
    """The prompt spells a call to the other tool, so that is what the drafts propose."""
    request = calling(allowed, f'{{"name": "{other}", "arguments": {{}}}}\n' * 3)
    until_its_table_is_ready(speculating, request)
    before = on_device(speculating)
    assert [step(speculating, request)["name"] for _ in range(2)] == [allowed] * 2
    assert on_device(speculating) == before + 2


def test_a_mask_on_the_device_holds_through_preemption(speculating):
    """Any arguments would do there, so it is the name that is long."""
    name = "zqj" * 40
    tools = [BARE[0] | {"name": name}]
    until_its_table_is_ready(speculating, calling(name, "", tools))
    before = on_device(speculating)
    calls = preempted(speculating, lambda words: calling(name, words, tools) | {"max_tokens": 300}, 132)
    assert calls == [[(name, {})]] * 2 and on_device(speculating) == before + 3
