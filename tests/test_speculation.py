"""Which of vLLM's proposers `--speculate` chooses."""

from argparse import Namespace
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.slow

FLAGS = {"speculative_config": None, "spec_method": None, "per_request_spec_decode_metrics": "none"}
FLAGS |= dict.fromkeys(["data_parallel_size", "pipeline_parallel_size", "decode_context_parallel_size"], 1)


@pytest.fixture
def choose(monkeypatch, tmp_path):
    """As on a GPU with the newer release."""
    import torch
    from safetensors.torch import save_file
    from transformers import DeepseekV3Config, LlamaConfig

    from warmline.scheduler import versions
    from warmline.server.engine import speculation

    monkeypatch.setattr(speculation, "HAS_TRITON", True)
    for name in ("HAS_SUFFIX_DRAFTS", "DRAFTS_FOR_ANY_REQUEST"):
        monkeypatch.setattr(versions, name, True)

    def choose(mode="auto", heads=0, layers=4, is_hybrid=False, is_moe=False, room=None, **flags):
        shape = {"num_hidden_layers": 4, "architectures": ["Any"]}
        config = DeepseekV3Config(num_nextn_predict_layers=heads, **shape) if heads else LlamaConfig(**shape)
        save_file(
            {f"model.layers.{at}.w": torch.zeros(1) for at in range(layers)}, tmp_path / "w.safetensors"
        )
        kinds = dict.fromkeys(["is_encoder_decoder", "is_diffusion", "is_attention_free", "revision"])
        model = SimpleNamespace(
            hf_config=config,
            hf_text_config=config,
            model=str(tmp_path),
            is_hybrid=is_hybrid,
            is_moe=is_moe,
            **kinds,
        )
        speculation.choose_speculation(args := Namespace(**FLAGS | flags), mode, model, room)
        return args.speculative_config

    return choose


def test_suffix_matching_shares_no_text_and_drafts_less_as_the_batch_fills(choose):
    chosen = choose()
    drafts = [drafts for *_, drafts in chosen["num_speculative_tokens_per_batch_size"]]
    assert (chosen["method"], chosen["suffix_decoding_corpus_tokens"]) == ("suffix", 0)
    assert drafts == sorted(drafts, reverse=True) and drafts[-1] == 0


def test_heads_are_used_if_the_weights_have_them(choose):
    assert choose(heads=1, layers=5)["method"] == "mtp" and choose(heads=1, layers=4)["method"] == "suffix"
    assert choose(heads=2, layers=6)["num_speculative_tokens"] == 2


def test_a_hybrid_model_drafts_as_far_as_its_cache_has_room_for_the_states(choose):
    def drafts(mode, affordable):
        chosen = choose(mode, 1, 5, is_hybrid=True, room=SimpleNamespace(drafts=affordable))
        return chosen and chosen["num_speculative_tokens"]

    assert [drafts("auto", 0), drafts("on", 0), drafts("auto", 2), drafts("auto", 9)] == [None, 1, 2, 3]


@pytest.mark.parametrize("setting", [{"data_parallel_size": 2}, {"kv_transfer_config": "any"}])
def test_auto_speculates_on_a_dense_models_ranks_and_beside_a_connector(choose, setting):
    assert choose(**setting) == choose() is not None


@pytest.mark.parametrize(
    "obstacle", [{"data_parallel_size": 2, "is_moe": True}, {"enable_lora": True}, {"is_hybrid": True}]
)
def test_auto_gives_way_where_on_does_not(choose, obstacle):
    assert choose(**obstacle) is None and choose("on", **obstacle)


def test_auto_refuses_no_request_on_the_older_release(choose, monkeypatch):
    monkeypatch.setattr("warmline.scheduler.versions.DRAFTS_FOR_ANY_REQUEST", False)
    assert choose() is None


@pytest.mark.parametrize("mode", ["auto", "on", "off"])
def test_the_operators_own_choice_stands(choose, mode):
    assert choose(mode, speculative_config={"method": "eagle"}) == {"method": "eagle"}
    assert choose(mode, spec_method="eagle") is None and choose("off") is None


def test_a_hybrid_model_on_a_cpu_is_refused_before_its_engine_would_die(choose, monkeypatch):
    monkeypatch.setattr("warmline.server.engine.speculation.HAS_TRITON", False)
    with pytest.raises(SystemExit, match="needs Triton"):
        choose("on", is_hybrid=True)


@pytest.mark.parametrize("flags", [{"spec_method": "suffix"}, {"speculative_config": {"method": "suffix"}}])
def test_the_operators_own_suffix_drafts_share_no_corpus_among_tenants(choose, flags):
    from warmline.server.engine.speculation import without_corpus

    def corpus(has_tenants, **given):
        args = Namespace(**FLAGS | flags)
        args.speculative_config = (args.speculative_config or {}) | given
        without_corpus(args, has_tenants)
        return args.speculative_config["suffix_decoding_corpus_tokens"]

    asked = {"suffix-decoding-corpus-tokens": 9}
    assert [corpus(True), corpus(False), corpus(True, **asked), corpus(False, **asked)] == [0, 0, 0, 9]
