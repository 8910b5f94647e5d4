import json

import pytest
from support.agent import template
from support.models import GRANITE
from support.shapes import RULES, SHAPES, dressed

from warmline.benchmarks.inputs import read_recording
from warmline.benchmarks.planning import planned
from warmline.server import cli
from warmline.server.commands.causes import costs, totals
from warmline.server.config import Config
from warmline.server.measuring.verdicts import Score, Verdicts, judged, path_of, save


def line(system, *texts, session="s"):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    messages = [{"role": "system", "content": system}, *turns]
    return json.dumps(
        {"path": "/v1/chat/completions", "headers": {"X-Session-Id": session}, "body": {"messages": messages}}
    )


LINES = [
    line("It is 10:00.\nBe kind.", "word " * 200),
    line("It is 10:01.\nBe kind.", "word " * 200, "Yes.", "More."),
    line("It is 10:01.", "word " * 200, "Yes.", "More.", "Sure.", "Again."),
]


@pytest.fixture
def explain(tmp_path, capsys, monkeypatch, tokenizer):
    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", lambda _: tokenizer)  # loaded once

    def explain(text, *flags):
        (tmp_path / "r.jsonl").write_bytes(text.encode())
        cli.main(["explain", str(tmp_path / "r.jsonl"), "--model", GRANITE, "--prefix", "stable", *flags])
        return capsys.readouterr().out

    return explain


def test_the_report_opens_with_the_causes_ranked_by_cost(explain):
    lost, kept, _ = explain("\n".join(LINES)).split("\n\n")
    assert lost.startswith("1. system_changed at messages[0], in r.jsonl:3\n  - 'Be kind.'\n  Recomputed")
    assert " 0 on Warmline" not in lost and "Keep the instructions fixed" in lost
    assert (
        "- 'It is 10:00.'\n  + 'It is 10:01.'" in kept and "224 tokens on stock vLLM, 0 on Warmline" in kept
    )
    assert kept.endswith(r'volatile = ["It is \\d+"]')


def test_a_long_recording_gives_a_short_report_and_detail_on_request(explain):
    talk = ["word " * 200, *(f"Text {n}." for n in range(80))]
    text = "\n".join(line(f"Be kind.\nTime: 10:{n}", *talk[: 2 * n + 1]) for n in range(40))
    assert len(explain(text).splitlines()) < 10 and "r.jsonl:2 and 38 more" in explain(text)
    assert "r.jsonl:40  system_changed" in explain(text, "--detail")


@pytest.mark.parametrize("gap", ["\n", "\n\n"])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_setting_that_it_suggests_mends_the_miss(explain, tmp_path, shape, gap):
    lines = []
    for turn in range(5):
        talk = [(("user", "assistant")[n % 2], f"Text {n} " * 30) for n in range(2 * turn + 1)]
        system, messages = dressed(SHAPES[shape], turn, RULES, talk, gap)
        lines.append(line(system, *(text for _, text in messages), session=""))
    found = json.loads(explain("\n".join(lines), "--json"))
    patterns = [cause["volatile"] for cause in found["causes"]]
    assert patterns and all(patterns)
    (tmp_path / "c.toml").write_text(f"planner.volatile = {json.dumps(patterns)}")
    mended = json.loads(explain("\n".join(lines), "--json", "--config", str(tmp_path / "c.toml")))
    assert not any(one["warmline"]["miss"] for one in mended["requests"][1:])


@pytest.mark.parametrize("same", ["first message", "call id"])
def test_unrelated_agents_are_no_explanation_for_each_other(explain, same):
    call = {"id": "c0", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    lines = []
    for system, task in (
        ("You fix Ann's code.", "Hi"),
        ("Write poems for Bob.", "Hi" if same == "first message" else "Go"),
    ):
        loop = [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c0", "content": task * 30},
        ]
        for history in ([], loop):
            messages = [
                {"role": "system", "content": system * 9},
                {"role": "user", "content": task},
                *history,
            ]
            lines.append(json.dumps({"path": "/v1/chat/completions", "body": {"messages": messages}}))
    found = json.loads(explain("\n".join(lines), "--json"))
    assert not found["causes"] and found["requests"][2]["warmline"]["miss"]["cause"] == "cold"


def test_a_recording_saved_on_windows_reads_the_same(explain):
    assert explain("\ufeff" + "\r\n".join(LINES) + "\r\n\r\n") == explain("\n".join(LINES))


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "no request"), (f"{LINES[0]}\n{{", "line 2"), ('{"path": "/v1/messages"}', "body")],
)
def test_a_bad_recording_is_refused_with_its_line(explain, text, cause):
    with pytest.raises(SystemExit, match=cause):
        explain(text)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["granite4", "granite3", "smollm3", "thinking"])
def test_real_clients_recompute_only_what_they_rewrite(data, family):
    turns = {}
    for file in (data / "clients").glob("*.jsonl"):
        for number, turn in enumerate(
            costs(planned(read_recording(file), template(family), Config(), "stable", 16))
        ):
            turns[file.stem, number] = turn
    total = totals(list(turns.values()))
    assert len(turns) == 254 and total["refused"] == 0
    assert total["recomputed_tokens"] <= 0.001 * total["history_tokens"]
    lost = {name for (name, _), turn in turns.items() if turn.miss and turn.miss.cause != "cold"}
    assert lost <= {"codex.compact", "opencode.compact"}


@pytest.mark.slow
def test_opencode_in_a_third_project_starts_with_its_head_cached(data):
    files = [read_recording(data / "clients" / f"opencode.{name}.jsonl") for name in ("a", "b", "nextday")]
    firsts = [next(request for request in requests if request.body.get("tools")) for requests in files]
    stock, ours = (
        costs(planned(firsts, template("granite4"), Config(), way, 16))[-1] for way in ("off", "stable")
    )
    assert stock.cached < 0.5 * stock.prompt and ours.cached >= 0.9 * ours.prompt


@pytest.mark.slow
def test_with_every_rewrite_the_recorded_clients_prefill_about_half_of_stocks_tokens(data):
    files = sorted((data / "clients").glob("*.jsonl"))
    requests = [request for file in files for request in read_recording(file)]
    total = totals(costs(planned(requests, template("granite4"), Config(), "stable", 16)))
    assert total["prefill_tokens"] <= 61_874


def test_by_default_it_goes_by_the_models_verdicts(explain, tmp_path):
    def first_cause():
        flags = "--prefix", "auto", "--data-dir", str(tmp_path), "--json"
        return json.loads(explain("\n".join(LINES[:2]), *flags))["causes"][0]

    assert first_cause()["warmline"] > 200 and first_cause()["saved_by"] == ["chat_note"]
    verdict = judged([Score(group="g", cases=32, right_without=32, right_with=32)])
    save(path_of(tmp_path, "abc"), Verdicts(model=GRANITE, verdicts={"chat_note": verdict}))
    assert first_cause()["warmline"] == 0
