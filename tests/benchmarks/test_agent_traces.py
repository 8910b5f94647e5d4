"""aiperf's records as our figures."""

import pytest

from warmline.benchmarks.agent_traces import figures_of
from warmline.server import cli


def record(name, turn, first_ms, cached, **more):
    metrics = {"time_to_first_token": first_ms, "request_latency": 500, "usage_prompt_tokens": 100}
    metrics |= {"usage_completion_tokens": 5} | ({"usage_prompt_cache_read_tokens": cached} if cached else {})
    about = {"conversation_id": name, "turn_index": turn, "request_start_ns": 0, "request_end_ns": 2e9}
    return {"metadata": about, "metrics": {key: {"value": value} for key, value in metrics.items()}} | more


def test_turns_are_put_in_one_order_so_that_two_servers_can_be_paired():
    records = [
        record("b", 1, 30, 90),
        record("a", 1, 20, 80),
        record("a", 0, 400, 0),
        record("b", 2, 0, 0, error="no"),
    ]
    figures = figures_of(records)
    assert (figures.turns, figures.errors, figures.prefill_tokens, figures.turns_per_minute) == (
        3,
        1,
        130,
        90,
    )
    assert figures.first_tokens_s == [0.02, 0.03]


def test_a_folder_with_no_trace_is_named(tmp_path):
    with pytest.raises(SystemExit, match="there is no trace"):
        cli.main(["bench", "traces", str(tmp_path)])
