"""vLLM's real scheduler and block pool, with no model behind them."""

import copy
import json
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from vllm.config import CacheConfig, DeviceConfig, ModelConfig, SchedulerConfig, VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.kv_hints.protocol import KvHintAction, KvHintsEnvelope
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from warmline.scheduler import versions
from warmline.scheduler.hints import ACTION, Hints

_CONTEXT = 1 << 21


@cache
def _config() -> Any:
    shape = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "max_position_embeddings": _CONTEXT,
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(shape))
        return VllmConfig(
            model_config=ModelConfig(model=folder, skip_tokenizer_init=True, dtype="bfloat16"),
            device_config=DeviceConfig("cpu"),
            cache_config=CacheConfig(enable_prefix_caching=True),
            scheduler_config=SchedulerConfig(max_model_len=_CONTEXT, is_encoder_decoder=False),
        )


def attention(block: int, kind: Any = versions.attention_layer, **more: Any) -> Any:
    return kind(block_size=block, num_kv_heads=1, head_size=1, dtype=torch.float32, **more)


def make_scheduler(
    kind: Callable[..., Any],
    specs: Sequence[Any],
    blocks: int,
    step_tokens: int = 8192,
    unit: int = 0,
    **options: Any,
) -> Any:
    """`specs` are vLLM's, one for each group of layers. `options` are those of its `SchedulerConfig`.

    `unit` is `--prefix-match-unit`, with the flag that keeps a state where prompts part.
    """
    config = copy.deepcopy(_config())
    block = versions.block_size(specs[0])
    # Set afterwards, because vLLM overrules some of these on a machine with no GPU.
    vars(config.cache_config).update(block_size=block, num_gpu_blocks=blocks + 1, mamba_cache_mode="align")
    vars(config.cache_config).update(
        prefix_match_unit=unit or None, enable_mamba_shared_prefix_checkpoint=unit > 0
    )
    vars(config.scheduler_config).update(
        {"max_num_batched_tokens": step_tokens, "max_num_scheduled_tokens": step_tokens, "max_num_seqs": 256}
        | {"async_scheduling": False, "enable_chunked_prefill": True}
        | options
    )
    groups = [versions.cache_group(config, f"layer{number}", spec) for number, spec in enumerate(specs)]
    retention = config.cache_config.prefix_cache_retention_interval
    cache = KVCacheConfig(blocks + 1, [], groups, retention)  # one is vLLM's null block
    vars(cache)["cache_hit_alignment_tokens"] = unit or block
    return kind(
        vllm_config=config,
        kv_cache_config=cache,
        structured_output_manager=StructuredOutputManager(config),
        block_size=block,
        hash_block_size=unit or block,
    )


def make_request(
    name: str, prompt: int, output: int, hashes: Sequence[bytes], block: int, hints: Hints, priority: int = 0
) -> Any:
    """Its tokens mean nothing. `hashes` name its first blocks; any others are its own."""

    def hasher(request: Any) -> list[bytes]:
        known, whole = len(request.block_hashes), request.num_tokens // block
        if known == whole:
            return []
        return [
            *hashes[known:whole],
            *(f"{name} {at}".encode() for at in range(max(known, len(hashes)), whole)),
        ]

    return Request(
        request_id=name,
        prompt_token_ids=[0] * prompt,
        sampling_params=SamplingParams(max_tokens=output, ignore_eos=True),
        pooling_params=None,
        priority=priority,
        block_hasher=hasher,
        kv_hints=KvHintsEnvelope("0.1", name, [KvHintAction(name, ACTION, "1", vars(hints))]),
    )


def sampled(scheduler: Any, step: Any) -> Any:
    """What a model would answer to a step that has just been scheduled."""
    names = list(step.num_scheduled_tokens)
    tokens = [[] if scheduler.requests[name].is_prefill_chunk else [0] for name in names]
    return versions.runner_output(names, tokens)
