"""Defaults for a model that keeps a recurrent state beside its attention layers."""

import logging
import math
import re
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

from vllm import envs
from vllm.platforms import current_platform
from vllm.transformers_utils.config import get_safetensors_params_metadata

UNIT = 16  # tokens, of which every block size is a multiple
_OWN_BYTES = 4 << 30  # that a worker needs for activations and CUDA graphs
_FEWEST, _UNKNOWN, _MOST = 8, 64, 256  # sequences. vLLM's default is 256, or 1,024 on a large card
_AGENTS, _DRAFTS_SHARE = 32, 0.1  # so many replies' drafts may take this share of the cache
# Layers of these kinds have rules of their own for where a hit can land.
_SPECIAL = re.compile("index|compress|sparse_attention|sliding_window|chunk_attention|attention_chunk")

logger = logging.getLogger("vllm.warmline")


def state_bytes(layer: Any) -> int:
    """Of one recurrent layer, by its config: a matrix for each head, in 32 bits. 0 if it isn't known."""

    def first(*names: str) -> int:
        return next(filter(None, (getattr(layer, name, 0) for name in names)), 0)

    if linear := getattr(layer, "linear_attn_config", None):
        return int(4 * linear.get("num_heads", 0) * linear.get("head_dim", 0) ** 2)
    heads = first("linear_num_value_heads", "mamba_n_heads", "mamba_num_heads")
    width = first("linear_value_head_dim", "mamba_d_head", "mamba_head_dim")
    return 4 * heads * width * first("linear_key_head_dim", "mamba_d_state", "ssm_state_size")


@dataclass(frozen=True)
class Room:
    """An estimate, made before the engine starts, of how many states its cache will hold."""

    cache_bytes: float
    state_bytes: int  # of one request, as if every layer were recurrent; 0 if it isn't known

    @classmethod
    def of(cls, args: Namespace, config: Any, card_bytes: int, weight_bytes: int) -> "Room":
        cards = args.tensor_parallel_size * args.pipeline_parallel_size
        free = cards * (card_bytes * args.gpu_memory_utilization - _OWN_BYTES) - weight_bytes
        cache = cards * args.kv_cache_memory_bytes if args.kv_cache_memory_bytes else free
        return cls(cache, state_bytes(config) * config.num_hidden_layers)

    @property
    def drafts(self) -> int:
        """Each draft takes a state of its own, in every running request."""
        return max(int(_DRAFTS_SHARE * self.cache_bytes / _AGENTS / (self.state_bytes or math.inf)), 0)

    def sequences(self, drafts: int) -> int:
        if not self.state_bytes:
            return _UNKNOWN
        return max(int(self.cache_bytes / self.state_bytes / (1 + drafts)), _FEWEST)


def room_on_gpu(args: Namespace, model: Any) -> Room | None:
    """`model` is vLLM's `ModelConfig`."""
    if not (model.is_hybrid and current_platform.is_cuda_alike()):
        return None
    headers = get_safetensors_params_metadata(model.model, revision=model.revision)
    spans = (one["data_offsets"] for name, one in headers.items() if name != "__metadata__")
    weights = sum(end - start for start, end in spans)
    room = Room.of(args, model.hf_text_config, current_platform.get_device_total_memory(), weights)
    return room if weights else Room(0, 0)


def fit_hybrid(args: Namespace, model: Any, room: Room | None) -> None:
    """Sets what the operator has left unset. Call it once speculation is chosen."""
    if args.prefix_match_unit is None and _can_hit_within_blocks(args, model):
        args.prefix_match_unit = UNIT
    if room is None:
        return
    sequences = room.sequences((args.speculative_config or {}).get("num_speculative_tokens", 0))
    if args.max_num_seqs is None and sequences < 4 * _MOST:  # vLLM won't start with more than it has states
        args.max_num_seqs = min(sequences, _MOST)
        logger.info("--max-num-seqs is %d, since each request holds a recurrent state.", args.max_num_seqs)
    if args.max_model_len is None:
        args.max_model_len = -1  # vLLM's `auto`: the model's own, if the cache can hold one such request


def _can_hit_within_blocks(args: Namespace, model: Any) -> bool:
    settings = model.hf_text_config.to_dict()
    is_plain = not any(value and _SPECIAL.search(name) for name, value in settings.items())
    is_ruled_out = (
        envs.VLLM_BATCH_INVARIANT or args.disable_hybrid_kv_cache_manager or (args.block_size or UNIT) % UNIT
    )
    return bool(model.is_hybrid and is_plain and args.enable_prefix_caching and not is_ruled_out)
