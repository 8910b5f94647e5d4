import asyncio
import json
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from warmline.benchmarks import replay, workloads
from warmline.benchmarks.bfcl import Question
from warmline.benchmarks.quality import sign_test
from warmline.benchmarks.replay import Sample
from warmline.benchmarks.report import summarise
from warmline.server import cli
from warmline.server.api.chat import Chat


def test_tau_runs_become_one_request_for_each_reply(tmp_path):
    roles = ["system", "user", "assistant", "user", "assistant"]
    (tmp_path / "runs.JSON").write_text("\ufeff" + json.dumps([{"traj": [{"role": role} for role in roles]}]))
    (tmp_path / "tools.json").write_text("[]")
    assert [[len(step.body["messages"]) for step in steps] for steps in workloads.replayed(tmp_path)] == [
        [2, 4]
    ]


def test_a_runs_calls_get_the_ids_that_stock_vllm_needs(tmp_path):
    calling = {"role": "assistant", "tool_calls": [{}, {"id": "own"}]}
    run = [{"role": "user"}, calling, {"role": "tool"}, {"role": "tool"}, {"role": "assistant"}]
    (tmp_path / "runs.jsonl").write_text(json.dumps({"traj": run}))
    (tmp_path / "tools.json").write_text("[]")
    _, calls, *results = workloads.replayed(tmp_path)[0][-1].body["messages"]
    assert [call["id"] for call in calls["tool_calls"]] == [one["tool_call_id"] for one in results]


def test_a_heartbeat_is_no_first_token(monkeypatch):
    clock = SimpleNamespace(perf_counter=lambda: len(sent))
    monkeypatch.setattr(replay, "time", clock)
    sent, deltas = [], [{}, {}, {"content": "a"}, {"content": "b"}]

    async def stream():
        for delta in deltas:
            sent.append({"choices": [{"delta": delta}], "usage": {"prompt_tokens": 1}})
            yield f"data: {json.dumps(sent[-1])}\n\n".encode()

    transport = httpx.MockTransport(lambda _: httpx.Response(200, content=stream()))
    client = httpx.AsyncClient(transport=transport, base_url="http://server")
    assert asyncio.run(replay.timed(client, workloads.Step({}), {}, 0, 0)).first_token_s == 3


def test_a_recordings_keys_are_not_sent_on(tmp_path):
    headers = {"Authorization": "Bearer secret", "X-Session-Id": "s"}
    (tmp_path / "r.jsonl").write_text(
        json.dumps({"path": "/v1/messages?beta=true", "headers": headers, "body": {}})
    )
    assert workloads.replayed(tmp_path) == [[workloads.Step({}, "/v1/messages", {"x-session-id": "s"})]]


def test_a_generated_history_has_the_size_asked_for(tokenizer):
    body = workloads.generated(1, 1, 4000, 50, "seed")[0][0].body
    assert (
        3900
        < len(tokenizer.apply_chat_template(body["messages"], tools=body["tools"], return_dict=False))
        < 4200
    )


def test_figures_leave_out_errors_and_time_later_turns_apart():
    samples = [
        Sample(0, 0, 9.0, 100, 0, 5),
        Sample(0, 1, 1.0, 100, 80, 5),
        Sample(0, 2, error="400"),
    ]
    figures = summarise(samples, 10)
    assert (figures.hit_rate, figures.prefill_tokens, figures.errors, figures.turns_per_minute) == (
        0.4,
        120,
        1,
        12,
    )
    assert (figures.first_turn_ttft_p50_s, figures.ttft_p50_s) == (9, 1)


def test_a_call_is_judged_as_bfcl_does():
    question = Question("", [], "f", {"city": ["New York"], "unit": ["", "km"]})
    assert question.is_answered_by("f", {"city": "new york"})
    for arguments in (
        {},
        {"city": "Rome"},
        {"city": "New York", "unit": "mi"},
        {"city": "New York", "more": 1},
    ):
        assert not question.is_answered_by("f", arguments)
    assert sign_test(0, 6) == 2 / 64 and sign_test(3, 3) == 1


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("bench --replay missing.jsonl", "no such file"),
        ("simulate .", "no .json or .jsonl file"),
        ("serve --config missing.toml", "missing.toml"),
    ],
)
def test_a_command_names_the_file_that_it_cannot_use(command, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=cause):
        cli.main(command.split())


def simulated(folder, capsys, agents, blocks, flags):
    turns = [
        {"in": 64 * size, "out": 100, "hash_ids": list(range(size)), "stop": "tool_use", "think_time": 1}
        for size in blocks
    ]
    for number in range(agents):
        (folder / f"{number}.json").write_text(json.dumps({"requests": turns}))
    cli.main(["simulate", str(folder), "--conversations", str(agents), "--json", *flags.split()])
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
def test_every_baseline_runs_and_none_prefills_less_than_an_unlimited_cache(tmp_path, capsys):
    results = simulated(tmp_path, capsys, 3, (60, 65), "--kv-tokens 9000 --cpu-tokens 20000")
    assert {"best_cap", "small_steps", "small_chunks+cpu", "longest_prefix", "cache_aware"} < results.keys()
    assert min(one["prefill_tokens"] for one in results.values()) == results["unlimited"]["prefill_tokens"]


@pytest.mark.slow
def test_simulated_agents_that_overflow_the_cache_finish_sooner(tmp_path, capsys):
    flags = "--kv-tokens 200000 --cpu-tokens 900000 --policies stock warmline unlimited"
    results = simulated(tmp_path, capsys, 12, range(600, 700, 5), flags)
    assert results["unlimited"]["prefill_tokens"] == 12 * 695 * 64
    # A preempted request recomputes its newest tokens, which the tier doesn't have yet.
    assert results["stock+cpu"]["prefill_tokens"] == pytest.approx(12 * 695 * 64, rel=0.01)
    assert results["warmline+cpu"]["loaded_tokens"] > 0
    assert results["stock"]["makespan_s"] > 1.6 * results["warmline"]["makespan_s"] > 0
    assert results["warmline"]["ttft_p50_s"] <= results["warmline"]["ttft_max_s"] < 330


@pytest.mark.parametrize("release", ["first", "second"])
def test_a_recording_of_format_1_opens_whole(release):
    """Never rewrite the samples."""
    conversations = workloads.replayed(Path(__file__).with_name(f"recording-1-{release}.jsonl"))
    assert [[step.path.removeprefix("/v1/") for step in steps] for steps in conversations] == [
        ["responses", "responses"],
        ["messages"],
        ["chat/completions"],
    ]


@pytest.mark.parametrize("wants_usage", [False, True])
def test_the_servers_own_heartbeat_is_not_timed_as_a_token(wants_usage):
    chat = Chat({"messages": [{"role": "user"}], "stream_options": {"include_usage": wants_usage}}, {})
    assert replay._says_nothing(json.loads(chat.heartbeat().removeprefix("data: ")))
