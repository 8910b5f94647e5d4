"""The simulator's sizes and speeds, for a model on a card."""

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

_GIB = 1 << 30
_STEP_S = 1e-3
_MEMORY_SHARE, _ACTIVATION_BYTES = 0.9, 2 * _GIB
_ARITHMETIC_SHARE, _READING_SHARE = 0.5, 0.9  # of a card's peaks, that kernels reach
_BITS = {"fp8": 8, "fbgemm_fp8": 8, "mxfp4": 4.25}  # of formats whose config doesn't say
_WITH_HISTORY = ("full_attention", "attention", "global_attention")


class Card(NamedTuple):
    """A GPU, by its maker's figures."""

    gib: float
    teraflops: float  # dense, in 16 bits
    gb_a_second: float


CARDS = {
    "A10G": Card(22.5, 70, 600),
    "A100-40GB": Card(40, 312, 1555),
    "A100": Card(80, 312, 2039),
    "H100-PCIe": Card(80, 756, 2000),
    "H100": Card(80, 989, 3350),
    "H200": Card(140, 989, 4800),
    "B200": Card(179, 2250, 7700),
    "L4": Card(22.5, 121, 300),
    "L40S": Card(45, 362, 864),
    "RTX-3090": Card(24, 71, 936),
    "RTX-4090": Card(24, 165, 1008),
    "RTX-5090": Card(32, 209, 1792),
}


@dataclass(frozen=True)
class Hardware:
    """What a step costs. The defaults are an 8B model's on an H100."""

    flops: float = 5e14  # in a second
    bytes_a_second: float = 3e12
    flops_a_token: float = 16e9
    flops_attended: float = 524_288  # for each earlier token that a token attends to
    weight_bytes: float = 16e9  # but for the experts'
    expert_bytes: float = 0
    expert_share: float = 1  # of the experts, that one token uses
    token_bytes: float = 128 << 10
    window_bytes: float = 0  # that a conversation holds in sliding-window layers
    kv_tokens: int = 430_000

    def step_s(self, tokens: int, attended: float, context: float) -> float:
        """The longer of a step's arithmetic and its reads."""
        flops = tokens * self.flops_a_token + attended * self.flops_attended
        experts = self.expert_bytes * (1 - (1 - self.expert_share) ** tokens)
        read = self.weight_bytes + experts + self.token_bytes * context
        return _STEP_S + max(flops / self.flops, read / self.bytes_a_second)


def card_named(name: str) -> Card:
    """A name in any spelling, or the three figures. Raises ValueError."""
    if re.fullmatch(r"\d+(\.\d+)?(, *\d+(\.\d+)?){2}", name):
        card = Card(*map(float, name.split(",")))
        if all(0 < figure < math.inf for figure in card):
            return card
    if known := {_bare(own): card for own, card in CARDS.items()}.get(_bare(name)):
        return known
    raise ValueError(f"the card {name!r} is none of {', '.join(CARDS)}. Give any other as GIB,TFLOPS,GB/S")


def _bare(name: str) -> str:
    return re.sub(r"nvidia|geforce|rtx|sxm\d?|hbm3|80gb|[\W_]", "", name.lower())


def hardware_for(model: str | None, card: Card, count: int) -> Hardware:
    """On `count` cards, whose traffic with each other is not counted. Raises ValueError or OSError."""
    try:
        sizes = _sizes(model, count) if model else {}
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{model}: its sizes can't be read from its config: {cause}") from None
    own = Hardware(**sizes)
    weights = own.weight_bytes + own.expert_bytes
    if (room := count * (_MEMORY_SHARE * card.gib * _GIB - _ACTIVATION_BYTES) - weights) <= 0:
        raise ValueError(
            f"weights of {weights / _GIB:.0f} GiB leave no room in {count * card.gib:g} GiB. Try --gpus"
        )
    return Hardware(
        **sizes,
        flops=count * card.teraflops * 1e12 * _ARITHMETIC_SHARE,
        bytes_a_second=count * card.gb_a_second * 1e9 * _READING_SHARE,
        kv_tokens=int(room / own.token_bytes),
    )


def _sizes(model: str, count: int) -> dict[str, Any]:
    """transformers builds the network with no weights, so the counts hold for all that it knows."""
    import torch
    from transformers import AutoConfig, AutoModel

    whole = AutoConfig.from_pretrained(model, trust_remote_code=False)
    text = whole.get_text_config()
    with torch.device("meta"):
        counts = {name: one.numel() for name, one in AutoModel.from_config(text).named_parameters()}
    embedding = text.vocab_size * text.hidden_size
    experts = sum(size for name, size in counts.items() if re.search(r"\.experts\.", name))
    dense = sum(counts.values()) - experts - embedding
    among = _first(text, "num_local_experts", "n_routed_experts", "num_experts")
    share = (
        (_first(text, "num_experts_per_tok", "top_k_experts") or among) / among if experts and among else 1
    )
    tables = 1 if getattr(text, "tie_word_embeddings", False) else 2
    bits = _bits(getattr(whole, "quantization_config", None) or {})

    kinds = _first(text, "layer_types", "layers_block_type") or [""] * text.num_hidden_layers
    own = _first(text, "per_layer_config")  # of a model whose layers differ in shape
    layers = [(kind, own[at] if own else text) for at, kind in enumerate(kinds)]
    full = [one for kind, one in layers if kind in _WITH_HISTORY] or [one for _, one in layers]
    sliding = [one for kind, one in layers if kind == "sliding_attention"]
    return {
        "flops_a_token": 2 * (dense + experts * share + embedding),
        "flops_attended": sum(4 * one.num_attention_heads * _width(one) for one in full),
        "weight_bytes": dense * (16 if bits == _BITS["mxfp4"] else bits) / 8 + 2 * tables * embedding,
        "expert_bytes": experts * bits / 8,
        "expert_share": share,
        "token_bytes": sum(_token_bytes(one, count) for one in full),
        "window_bytes": sum(_token_bytes(one, count) * one.sliding_window for one in sliding),
    }


def _width(layer: Any) -> int:
    return int(_first(layer, "qk_head_dim", "head_dim") or layer.hidden_size // layer.num_attention_heads)


def _token_bytes(layer: Any, count: int) -> int:
    """Each card holds at least one head, and the whole of a latent."""
    if latent := _first(layer, "kv_lora_rank"):
        return int(2 * (latent + layer.qk_rope_head_dim) * count)
    return int(
        4 * _width(layer) * max(_first(layer, "num_key_value_heads") or layer.num_attention_heads, count)
    )


def _first(config: Any, *names: str) -> Any:
    return next(filter(None, (getattr(config, name, None) for name in names)), None)


def _bits(quantization: dict[str, Any]) -> float:
    groups = [group["weights"]["num_bits"] for group in quantization.get("config_groups", {}).values()]
    method = quantization.get("quant_method")
    if bits := quantization.get("bits") or max(groups, default=0) or (_BITS.get(method) if method else 16):
        return float(bits)
    raise ValueError(f"the size of weights in the format {method!r} is not known")
