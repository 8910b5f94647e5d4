"""Sizes from a model's config, traces from a recording, and the number of agents that fit."""

import json
from dataclasses import astuple

import pytest
from support.models import GRANITE

from warmline.benchmarks.hardware import CARDS, Card, Hardware, card_named, hardware_for
from warmline.server import cli

LLAMA_8B = {"model_type": "llama", "num_key_value_heads": 8, "intermediate_size": 14336, "vocab_size": 128256}


@pytest.mark.parametrize(
    ("name", "card"),
    [
        ("h100", CARDS["H100"]),
        ("NVIDIA H100 80GB HBM3", CARDS["H100"]),
        ("NVIDIA A100-SXM4-40GB", CARDS["A100-40GB"]),
        ("NVIDIA GeForce RTX 4090", CARDS["RTX-4090"]),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", CARDS["RTX-PRO-6000"]),
        ("96, 500,1792.5", Card(96, 500, 1792.5)),
    ],
)
def test_a_card_as_people_name_it(name, card):
    assert card_named(name) == card


@pytest.mark.parametrize("name", ["H1000", "", "0,1,1", "80,989"])
def test_an_unknown_card_gets_the_list(name):
    with pytest.raises(ValueError, match=r"L40S.*GIB,TFLOPS,GB/S"):
        card_named(name)


@pytest.fixture
def sized(tmp_path):
    def sized(config, gpus=1, card="H100"):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return hardware_for(str(tmp_path), CARDS[card], gpus)

    return sized


@pytest.mark.slow
def test_sizes_are_those_that_the_models_makers_give(sized):
    """transformers' defaults for these types are Mixtral 8x7B, DeepSeek V3 and gpt-oss-120b."""
    assert astuple(sized(LLAMA_8B))[1:] == pytest.approx(astuple(Hardware())[1:], rel=0.07)
    assert sized(LLAMA_8B | {"quantization_config": {"bits": 4}}).weight_bytes == pytest.approx(
        5.6e9, rel=0.03
    )

    mixtral = sized({"model_type": "mixtral"}, 2)
    assert (mixtral.weight_bytes + mixtral.expert_bytes) / 2 == pytest.approx(46.7e9, rel=0.01)
    assert (mixtral.flops_a_token + mixtral.flops_sampled) / 2 == pytest.approx(12.9e9, rel=0.02)
    assert 3 * mixtral.step_s([(0, 1)]) < mixtral.step_s([(0, 1)] * 32) + 0.002

    deepseek = sized({"model_type": "deepseek_v3", "quantization_config": {"quant_method": "fp8"}}, 8, "H200")
    assert deepseek.weight_bytes + deepseek.expert_bytes == pytest.approx(671e9, rel=0.01)
    assert deepseek.token_bytes == 8 * 61 * 576 * 2

    windowed = sized({"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}})
    assert (windowed.token_bytes, windowed.window_bytes) == (18 * 2048, 18 * 2048 * 128)
    assert sized({"model_type": "gemma4"}).window_bytes > 0  # its layers differ in shape
    with pytest.raises(ValueError, match="its sizes can't be read"):
        sized({"model_type": "mamba"})
    with pytest.raises(ValueError, match="87 GiB leave no room"):
        sized({"model_type": "mixtral"})


@pytest.fixture
def recording(tmp_path):
    """One conversation of 8,000 tokens and more, with a clock in its system prompt."""
    lines, history = [], [{"role": "user", "content": " word" * 8000}]
    for turn in range(10):
        system = {"role": "system", "content": f"It is 09:0{turn}."}
        line = {"t": 3 * turn, "seconds": 1, "output_tokens": 5, "path": "/v1/chat/completions"}
        lines.append(line | {"body": {"messages": [system, *history], "session_id": "a"}})
        history = [*history, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "More."}]
    text = "\ufeff" + "\r\n\r\n".join(map(json.dumps, lines))
    (tmp_path / "stable.toml").write_text('prefix = "stable"')
    (file := tmp_path / "Traffic.JSONL").write_text(text, newline="")
    return file


@pytest.mark.slow
def test_a_recording_becomes_each_servers_own_prompts(recording):
    from warmline.benchmarks.recorded_traces import traffic_of

    (stock,), (ours,) = traffic_of([recording], GRANITE, recording.with_name("stable.toml"))
    assert [(turn.pause_s, turn.output) for turn in stock] == [(0, 5), *[(2, 5)] * 9]
    assert [turn.parent for turn in ours] == [None, *range(9)] and 0 < ours[0].shared < 30
    assert stock[8].hashes[100] != stock[9].hashes[100] and ours[8].hashes[100] == ours[9].hashes[100]


@pytest.mark.slow
def test_more_agents_fit_when_their_prefix_is_kept(recording, capsys):
    flags = (
        f"--model {GRANITE} --gpu 24,20,300 --first-token 2 --json --config {recording.parent}/stable.toml"
    )
    cli.main(["simulate", str(recording), *flags.split()])
    stock, ours = json.loads(capsys.readouterr().out).values()
    assert ours["agents"] > 2 * stock["agents"] > 0 and max(ours["ttft_s"], stock["ttft_s"]) <= 2
