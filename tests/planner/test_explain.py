import json

import pytest
from support.agent import template
from support.models import GRANITE

from warmline.benchmarks.inputs import read_recording
from warmline.server import cli
from warmline.server.commands.explain import totals
from warmline.server.commands.rehearsal import rehearse
from warmline.server.config import Config


def line(system, *texts):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    messages = [{"role": "system", "content": system}, *turns]
    return json.dumps(
        {"path": "/v1/chat/completions", "headers": {"X-Session-Id": "s"}, "body": {"messages": messages}}
    )


LINES = [
    line("It is 10:00.\nBe kind.", "word " * 200),
    line("It is 10:01.\nBe kind.", "word " * 200, "Yes.", "More."),
    line("It is 10:01.", "word " * 200, "Yes.", "More.", "Sure.", "Again."),
]


@pytest.fixture
def explain(tmp_path, capsys):
    def explain(text):
        (tmp_path / "r.jsonl").write_bytes(text.encode())
        cli.main(["explain", str(tmp_path / "r.jsonl"), "--model", GRANITE])
        return capsys.readouterr().out

    return explain


def test_the_report_gives_place_diff_cost_and_advice(explain):
    kept, lost, _ = explain("\n".join(LINES)).split("\n\n")
    assert kept.startswith("r.jsonl:2  system_changed at messages[0]") and "10:00" in kept and "10:01" in kept
    assert "224 tokens on stock vLLM, 0 on Warmline (value_appended)" in kept
    assert "Be kind" in lost and " 0 on Warmline" not in lost and "Keep the instructions fixed" in lost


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
        for number, turn in enumerate(rehearse(read_recording(file), template(family), Config(), None, 16)):
            turns[file.stem, number] = turn
    total = totals(list(turns.values()))
    assert len(turns) == 254 and total["refused"] == 0
    assert total["recomputed_tokens"] < 0.01 * total["history_tokens"]
    lost = {name for (name, _), turn in turns.items() if turn.miss and turn.miss.cause != "cold"}
    assert lost <= {"codex.compact", "opencode.compact"}


@pytest.mark.slow
def test_opencode_in_a_third_project_starts_with_its_head_cached(data):
    files = [read_recording(data / "clients" / f"opencode.{name}.jsonl") for name in ("a", "b", "nextday")]
    firsts = [next(request for request in requests if request.body.get("tools")) for requests in files]
    stock, ours = (
        list(rehearse(firsts, template("granite4"), Config(), way, 16))[-1] for way in ("off", "stable")
    )
    assert stock.cached < 0.5 * stock.prompt and ours.cached >= 0.9 * ours.prompt
