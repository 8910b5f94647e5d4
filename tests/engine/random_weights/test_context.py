"""Context reduction on the real engine and its real cache."""

import re
from secrets import token_hex

import pytest
from support.grammars import closed
from support.http import PATHS, PROTOCOLS, one_call
from support.reducing import ERROR, TASK, source
from support.sdks import Step, request

from warmline.server.context.store import REFERENCE
from warmline.server.context.summary import SECTIONS

pytestmark = pytest.mark.slow

TOOLS = [{"name": "read_file", "parameters": closed()}]


def reads(count, tokens):
    return [
        Step(token_hex(6), "read_file", {"path": f"src/f{n}.py"}, source(n, tokens)) for n in range(count)
    ]


def task():
    return f"{TASK} ({token_hex(4)})"


def window(tokens, **more):
    return {"warmline": {"context": {"window": tokens, **more}}}


def seen(client, tokenizer, made):
    reply = client.post(PATHS["chat"], json=made | {"return_token_ids": True}).json()
    return tokenizer.decode(reply["prompt_token_ids"])


@pytest.mark.parametrize(("size", "tool_tokens"), [(25_000, 0), (40_000, 18_000)])
def test_thirty_files(client, sdks, tokenizer, size, tool_tokens):
    unused = [
        {"name": f"t{n}", "description": source(n, 850), "parameters": closed()}
        for n in range(tool_tokens // 900)
    ]
    steps, goal = [Step("first", "read_file", {"path": "src/missing.py"}, ERROR), *reads(30, 6000)], task()
    requests = [request("chat", goal, steps[:n], TOOLS + unused, **window(size)) for n in range(32)]
    replies = [sdks.send("chat", made) for made in requests]
    prefilled, peak = sum(reply.prefilled for reply in replies), max(reply.prompt for reply in replies)
    print(f"longest prompt {peak}; prefilled {prefilled / (30 * 6000):.2f}x the files")
    assert tool_tokens <= replies[0].prompt and peak <= size and prefilled <= 1.5 * 30 * 6000
    assert {reply.report["miss"]["cause"] for reply in replies[1:] if reply.report["miss"]} == {"reduced"}
    assert len({reply.report["conversation"] for reply in replies[1:]}) == 1
    text = seen(client, tokenizer, requests[-1])
    assert goal in text and ERROR in text and steps[-1].result in text
    assert ("tools_share" in replies[-1].report["context"]["warnings"]) == bool(tool_tokens)

    texts = [client.get(f"/v1/warmline/store/{reference}").text for reference in REFERENCE.findall(text)]
    texts += [
        client.get(f"/v1/warmline/store/{reference}").text for reference in REFERENCE.findall(str(texts))
    ]
    assert all(any(step.result in one for one in [text, *texts]) for step in steps)
    other = client.get(
        f"/v1/warmline/store/{REFERENCE.search(text)[0]}", headers={"authorization": "Bearer two"}
    )
    assert other.status_code == 404


def test_it_is_off_unless_asked_and_every_turn_has_its_figures(sdks):
    reply = sdks.send("chat", request("chat", task(), reads(6, 5000), TOOLS))
    context = reply.report["context"]
    assert not reply.kinds and context["tokens"] == reply.prompt and context["usage"] > 0.75
    assert context["composition"]["task_material"] == pytest.approx(30_000, rel=0.01)
    assert sum(context["composition"].values()) == context["window"] and 0.1 < context["staleness"] < 0.2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_servers_steps_are_hidden_from_the_client_and_stay_in_the_cache(
    sdks, tokenizer, protocol, stream
):
    bias = {str(token): 50 for token in tokenizer.convert_tokens_to_ids(["store", '"}'])}
    fields = window(4000, result_tokens=500, max_steps=2) | {"logit_bias": bias, "temperature": 0}
    steps, goal = reads(1, 2000), task()
    first = sdks.send(
        protocol,
        request(protocol, goal, steps, TOOLS, "required", 900, **fields) | one_call(protocol),
        stream,
    )
    runs = first.report["iterations"]
    assert [name for _, name, _ in first.calls] == ["read_file"] and len(runs) == 3
    assert runs[0]["prompt"] < runs[1]["prompt"] < runs[2]["prompt"] == first.prompt
    assert runs[1]["cached"] > runs[0]["prompt"] - 32

    steps.append(Step(*first.calls[0], "Done.", first.text))
    second = sdks.send(protocol, request(protocol, goal, steps, TOOLS, **fields), stream)
    assert "server_step" in second.kinds and second.report["miss"] is None
    assert second.prompt - second.prefilled >= (first.prompt - 2) // 32 * 32


def resident(client):
    return float(
        re.search(r"^process_resident_memory_bytes (\S+)", client.get("/metrics").text, re.MULTILINE)[1]
    )


def test_five_hundred_steps_in_all_protocols_keep_a_steady_window_and_memory(client, sdks):
    steps, goal, replies, memory = reads(500, 250), task(), [], []
    for number in range(1, 501):
        protocol = PROTOCOLS[number % 3]
        made = request(protocol, goal, steps[:number], TOOLS, **window(8000))
        replies.append(
            sdks.send(protocol, made | {"store": False} if protocol == "responses" else made, number % 2)
        )
        memory += [resident(client)] if number % 250 == 0 else []
    runs = [run for reply in replies for run in reply.report.get("iterations", ())]
    summaries = [run for run in runs if run["kind"] == "summary"]
    print(f"{len(summaries)} summaries, {(memory[1] - memory[0]) / 2**20:.1f} MB more")
    assert max(run["prompt"] for run in runs) <= 8000 and max(reply.prompt for reply in replies) <= 8000
    assert summaries and all(run["prompt"] - run["cached"] < 200 for run in summaries)
    assert not any("summary_failed" in reply.kinds for reply in replies)
    assert memory[1] - memory[0] < 16 << 20


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_clearing_is_applied_counted_and_reported(sdks, stream):
    edit = {"type": "clear_tool_uses_20250919", "trigger": {"type": "input_tokens", "value": 3000}}
    made = request("messages", task(), reads(8, 500), TOOLS, context_management={"edits": [edit]})
    count = sdks.anthropic.beta.messages.count_tokens(model="tiny", messages=[], extra_body=made)
    reply, report = sdks.message(made, stream)
    (applied,) = reply.context_management.applied_edits
    assert applied.cleared_tool_uses == 5 and 2000 < applied.cleared_input_tokens < 2500
    assert (
        count.input_tokens
        == report["context"]["tokens"]
        < 3000
        < count.context_management.original_input_tokens
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("pause", [False, True])
def test_anthropics_compaction_block_comes_back_with_or_without_what_it_stands_for(sdks, stream, pause):
    edit = {"type": "compact_20260112", "trigger": {"type": "input_tokens", "value": 3000}}
    edits = {"edits": [edit | {"pause_after_compaction": pause}]}
    goal = task()
    made = request("messages", goal, reads(8, 500), TOOLS, context_management=edits)
    reply, report = sdks.message(made, stream)
    block = reply.content[0]
    assert block.type == "compaction" and all(part in block.content for part in (goal, *SECTIONS.values()))
    assert (reply.stop_reason == "compaction") == pause == (reply.usage.output_tokens == 0)
    assert [one.type for one in reply.usage.iterations] == ["compaction", "message"][: 2 - pause]

    answer = [{"role": "assistant", "content": [one.to_dict() for one in reply.content]}]
    answer += [{"role": "user", "content": "Go on."}] * (not pause)
    whole, pruned = (
        sdks.send("messages", made | {"messages": [*before, *answer]}) for before in (made["messages"], [])
    )
    assert whole.prompt == pruned.prompt < 2500 and "iterations" not in whole.report
    assert pause or whole.prompt - whole.prefilled >= report["context"]["tokens"] - 34


@pytest.mark.parametrize("stream", [False, True])
def test_openais_compaction_item_comes_back_by_value_or_by_id(sdks, stream):
    asked = [{"type": "compaction", "compact_threshold": 3000}]
    made = request("responses", task(), reads(8, 500), TOOLS, context_management=asked)
    reply, more = sdks.response(made, stream), {"role": "user", "content": "Go on."}
    assert reply.output[0].type == "compaction" and reply.usage.input_tokens < 2500
    output = [item.to_dict() for item in reply.output]
    for rest in ({"input": [*output, more]}, {"input": [more], "previous_response_id": reply.id}):
        following = sdks.send("responses", made | rest)
        assert following.prefilled < 80 and 0 < following.prompt - reply.usage.input_tokens < 40


def test_the_compact_route_gives_the_next_input(sdks):
    made = request("responses", task(), reads(8, 500), TOOLS)
    made["input"].insert(0, {"role": "developer", "content": "Answer in French."})
    before = sdks.send("responses", made)
    lax = sdks.openai.with_options(_extra_kwargs={"_strict_response_validation": False})
    compacted = lax.responses.compact(model="tiny", input=made["input"], tools=made["tools"])
    assert [item.type for item in compacted.output] == ["message", "compaction"]
    assert compacted.object == "response.compaction" and compacted.usage.output_tokens > 30
    assert compacted.usage.input_tokens - compacted.usage.input_tokens_details.cached_tokens < 200
    after = sdks.send(
        "responses", made | {"input": [item.to_dict(warnings=False) for item in compacted.output]}
    )
    assert after.prompt < before.prompt / 2 and after.report["context"]["composition"]["instructions"] > 0
    assert "server_tools_added" in after.kinds


@pytest.mark.parametrize(
    ("protocol", "fields", "cause"),
    [
        ("chat", {"warmline": {"context": {"windw": 1}}}, "warmline.context.windw: unknown key"),
        ("chat", window(10), "warmline.context.window"),
        ("chat", window(1000) | {"messages": [{"role": "user", "content": source(0, 1500)}]}, "1000 tokens"),
        (
            "messages",
            {"context_management": {"edits": [{"type": "clear_all"}]}},
            "context_management.edits[0]",
        ),
        ("responses", {"context_management": [{"type": "trim"}]}, "context_management[0].type"),
        (
            "responses",
            {"input": [{"type": "compaction", "encrypted_content": "gAAAA"}]},
            "not made by Warmline",
        ),
        (
            "responses",
            {"input": [{"type": "compaction", "encrypted_content": "warmline.1:W3t9XQ=="}]},
            "damaged",
        ),
    ],
)
def test_a_bad_reduction_is_a_400_that_names_the_cause(client, protocol, fields, cause):
    response = client.post(PATHS[protocol], json=request(protocol, "Hi", [], TOOLS, stream=True) | fields)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]
