"""The flags that a hybrid model gets, by the arithmetic of its config."""

from argparse import Namespace
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.slow

GIB = 1 << 30
H100, H200 = 81_559 << 20, 143_771 << 20
# The shape of Qwen3.5-27B.
SHAPE = {"hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64, "vocab_size": 248_320}
SHAPE |= {"num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": False}
SHAPE |= {"linear_num_key_heads": 16, "linear_num_value_heads": 48, "max_position_embeddings": 262_144}
FLAGS = dict.fromkeys(
    ["prefix_match_unit", "max_num_seqs", "max_model_len", "speculative_config", "block_size"]
)
FLAGS |= {
    "kv_cache_memory_bytes": None,
    "disable_hybrid_kv_cache_manager": None,
    "enable_prefix_caching": True,
}
FLAGS |= {"tensor_parallel_size": 1, "pipeline_parallel_size": 1, "gpu_memory_utilization": 0.92}


@pytest.fixture(scope="module")
def config():
    from transformers import Qwen3_5TextConfig

    return Qwen3_5TextConfig(**SHAPE)


@pytest.fixture(scope="module")
def weights(config):
    import torch
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        count = AutoModelForCausalLM.from_config(config).num_parameters()
    assert 26e9 < count < 28e9
    return 2 * count + 2 * GIB  # with a vision tower and a head for drafts


def fitted(config, card, weights, **flags):
    from warmline.server.engine.hybrid import Room, fit_hybrid

    args = Namespace(**FLAGS | flags)
    room = Room.of(args, config, card, weights)
    fit_hybrid(args, SimpleNamespace(is_hybrid=True, hf_text_config=config), room)
    return args, room


@pytest.mark.parametrize("activations_gib", [2, 6, 10])
def test_a_27b_hybrid_has_a_state_block_for_each_sequence_on_80_gb(config, weights, activations_gib):
    """vLLM pads a page of attention to a state's size, and a block has a page for each layer of a group."""
    from vllm.model_executor.layers.mamba.mamba_utils import MambaStateShapeCalculator

    heads = config.linear_num_key_heads, config.linear_num_value_heads
    widths = config.linear_key_head_dim, config.linear_value_head_dim, config.linear_conv_kernel_dim
    convolved, state = MambaStateShapeCalculator.gated_delta_net_state_shape(1, *heads, *widths)
    page = 2 * convolved[0] * convolved[1] + 4 * state[0] * state[1] * state[2]
    room = 0.92 * H100 - weights - activations_gib * GIB
    blocks = room // (page * config.layer_types.count("full_attention"))
    args, _ = fitted(config, H100, weights)
    assert 64 <= args.max_num_seqs <= blocks < 1024
    assert (args.max_model_len, args.prefix_match_unit) == (-1, 16)


def test_drafts_are_weighed_against_the_states_that_they_take(config, weights):
    rooms = [
        fitted(config, card, weights, tensor_parallel_size=count)[1]
        for card, count in ((H100, 1), (H200, 1), (H200, 2))
    ]
    assert [room.drafts for room in rooms] == [0, 1, 3]
    drafting, _ = fitted(config, H100, weights, speculative_config={"num_speculative_tokens": 3})
    assert drafting.max_num_seqs == fitted(config, H100, weights)[0].max_num_seqs // 4


def test_the_operators_own_flags_stand(config, weights):
    own = {"prefix_match_unit": 32, "max_num_seqs": 500, "max_model_len": 9000}
    assert own.items() <= vars(fitted(config, H100, weights, **own)[0]).items()


@pytest.mark.parametrize("setting", [{"indexer_compress_ratio": 4}, {"sliding_window": 512}])
def test_layers_with_rules_of_their_own_keep_whole_blocks(weights, setting):
    from transformers import Qwen3_5TextConfig

    assert fitted(Qwen3_5TextConfig(**SHAPE, **setting), H100, weights)[0].prefix_match_unit is None


def test_a_failed_self_test_turns_off_one_cause_after_another_and_then_gives_up(monkeypatch):
    from warmline.server.engine.restart import Suspect, restart, suspect_of

    monkeypatch.setattr("os.execve", lambda *call: [monkeypatch.setenv(*pair) for pair in call[-1].items()])
    args = Namespace(warmline_speculates=True, prefix_match_unit=16, nnodes=1, data_parallel_address=None)
    order = []
    while suspect := suspect_of("answers", args):
        order.append(suspect)
        restart(suspect, "it differs", {})
    assert order == [Suspect.SPECULATION, Suspect.FINE_HITS] and suspect_of("mask", args) is None
    assert suspect_of("tiers", args) == Suspect.TIERS
    assert suspect_of("tiers", Namespace(**vars(args) | {"nnodes": 2})) is None


def test_the_weights_of_a_folder_are_counted_whatever_notes_their_files_carry(config, tmp_path, monkeypatch):
    import torch
    from safetensors.torch import save_file

    from warmline.server.engine import hybrid

    save_file({"w": torch.zeros(250)}, tmp_path / "model.safetensors", metadata={"format": "pt"})
    card = SimpleNamespace(is_cuda_alike=lambda: True, get_device_total_memory=lambda: H100)
    monkeypatch.setattr(hybrid, "current_platform", card)
    model = SimpleNamespace(is_hybrid=True, hf_text_config=config, model=str(tmp_path), revision=None)
    assert hybrid.room_on_gpu(Namespace(**FLAGS), model) == fitted(config, H100, 1000)[1]


def test_the_caches_size_is_vllms_own_figure(config, monkeypatch):
    from warmline.server.engine import plugin

    monkeypatch.setattr(plugin, "read_gauges", lambda _: {"ram_tier_tokens": 500, "disk_tier_tokens": 0})
    cache = SimpleNamespace(kv_cache_size_tokens=9000, num_gpu_blocks=40, block_size=512)
    model = SimpleNamespace(is_hybrid=True, hf_text_config=config, max_model_len=8192)
    limits = plugin._limits(
        SimpleNamespace(cache_config=cache, model_config=model), Namespace(warmline_gauges=None)
    )
    assert (limits.cache, limits.has_states) == (9500, True)
