"""The simulator's sizes and speeds, for a model on a card."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

_GIB = 1 << 30
_LAYER_S = 22e-6  # that a layer's small kernels take, however little there is to do
_STEP_S = 1e-3  # a guess, for what no measurement covers: inputs, writing the cache, sampling, gaps
_LINK_A_SECOND, _DISK_A_SECOND = 25e9, 3e9  # bytes each way: PCIe 4 x16, and an NVMe drive
_PADDING = 48  # tokens of context that a decoding request costs beyond its own
_MEMORY_SHARE, _ACTIVATION_BYTES = 0.9, 2 * _GIB
_BITS = {"fp8": 8, "fbgemm_fp8": 8, "mxfp4": 4.25}  # of formats whose config doesn't say
_RECURRENT = ("linear_attention", "mamba")
_WITH_HISTORY = ("full_attention", "attention", "global_attention")


class Kernels(NamedTuple):
    """How well vLLM's kernels use a card. The shares are of its peaks, fitted to measured kernels."""

    dense_reading: float
    dense_arithmetic: float
    attention_reading: float
    attention_arithmetic: float
    mixed: float  # times as long that decoding's attention takes in a step that also prefills
    least_chunk: int  # tokens: a shorter prefill's attention takes as long, since it can't fill the card


_HOPPER = Kernels(0.76, 0.75, 0.86, 0.59, 1, 1)  # of an H100. Mixed steps were not measured on it
_ADA = Kernels(0.89, 0.93, 0.91, 0.75, 2.8, 256)  # of an RTX 4090
_BLACKWELL = Kernels(0.77, 0.72, 0.81, 0.43, 1.7, 256)  # of an RTX PRO 6000
_UNKNOWN = Kernels(0.77, 0.75, 0.86, 0.59, 1.7, 256)  # the middle one of each


class Card(NamedTuple):
    """A GPU, by its maker's figures."""

    gib: float
    teraflops: float  # dense, in 16 bits
    gb_a_second: float
    kernels: Kernels = _UNKNOWN


CARDS = {
    "A10G": Card(22.5, 70, 600),
    "A100-40GB": Card(40, 312, 1555),
    "A100": Card(80, 312, 2039),
    "H100-PCIe": Card(80, 756, 2000, _HOPPER),
    "H100": Card(80, 989, 3350, _HOPPER),
    "H200": Card(140, 989, 4800, _HOPPER),
    "B200": Card(179, 2250, 7700, _HOPPER),
    "L4": Card(22.5, 121, 300),
    "L40S": Card(45, 362, 864),
    "RTX-3090": Card(24, 71, 936, _ADA),
    "RTX-4090": Card(24, 165, 1008, _ADA),
    "RTX-5090": Card(32, 209, 1792, _ADA),
    "RTX-PRO-6000": Card(96, 504, 1792, _BLACKWELL),
}


@dataclass(frozen=True)
class Hardware:
    """What a step costs. The defaults are Llama 3.1 8B's on an H100."""

    card: Card = CARDS["H100"]
    count: int = 1  # of cards
    layers: int = 32
    flops_a_token: float = 13.96e9
    flops_sampled: float = 1.05e9  # for a request's logits
    flops_attended: float = 524_288  # for each earlier token that a token attends to
    weight_bytes: float = 16.06e9  # but for the experts'
    unread_bytes: float = 1.05e9  # of those: the table of input embeddings
    expert_bytes: float = 0
    expert_share: float = 1  # of the experts, that one token uses
    token_bytes: float = 128 << 10
    window_bytes: float = 0  # that a conversation holds in sliding-window layers
    state_bytes: float = 0  # that it holds in recurrent layers
    state_groups: int = 0  # into which vLLM parts those, each with as many layers as attend
    kv_tokens: int = 430_000

    def page(self, unit: int) -> int:
        """The tokens in a block. Beside recurrent layers, it must have the bytes of one group's state."""
        tokens = self.state_bytes / self.state_groups / self.token_bytes if self.state_groups else 0
        return max(math.ceil(tokens / unit), 1) * unit

    def load_s(self, tokens: int, from_disk: bool = False) -> float:
        """Between RAM and the cards, each of which has its own link, or from the disk to RAM."""
        return tokens * self.token_bytes / (_DISK_A_SECOND if from_disk else self.count * _LINK_A_SECOND)

    def step_s(self, spans: Sequence[tuple[int, int]], drafts: int = 0) -> float:
        """`spans` has the first token and the end of what each request computes in the step.

        A span of up to `drafts` tokens and one more is decoded: its tokens share the reading of its context.

        Kernels run one after another, so their times add up: no prefill hides behind decoding's attention.
        """
        own = self.card.kernels
        flops, reads = self.count * self.card.teraflops * 1e12, self.count * self.card.gb_a_second * 1e9
        tokens = sum([end - start for start, end in spans])
        experts = self.expert_bytes * (1 - (1 - self.expert_share) ** tokens)
        reading = (self.weight_bytes - self.unread_bytes + experts) / reads / own.dense_reading
        decoded = [(start, end) for start, end in spans if end - start <= 1 + drafts]
        sampled = len(spans) + sum([end - start - 1 for start, end in decoded]) * bool(drafts)
        work = tokens * self.flops_a_token + sampled * self.flops_sampled
        dense = math.hypot(reading, work / flops / own.dense_arithmetic)  # a little over the longer

        context_s = self.token_bytes / reads / own.attention_reading
        attended_s = self.flops_attended / flops / own.attention_arithmetic
        decoding = context_s * sum([end + _PADDING for _, end in decoded])
        prefills = [
            max(attended_s * max(end - start, own.least_chunk) * (start + end) / 2, context_s * end)
            for start, end in (spans if len(decoded) < len(spans) else ())
            if end - start > 1 + drafts
        ]
        attention = decoding * (own.mixed if prefills else 1) + sum(prefills)
        # A state is read once, and written for each token that may turn out to be the last.
        recurrent = (len(spans) + sampled) * self.state_bytes / reads / own.attention_reading
        return _STEP_S + self.layers * _LAYER_S + dense + attention + recurrent


def card_named(name: str) -> Card:
    """A name in any spelling, or the three figures. Raises ValueError."""
    if re.fullmatch(r"\d+(\.\d+)?(, *\d+(\.\d+)?){2}", name):
        gib, teraflops, gb_a_second = figures = [float(figure) for figure in name.split(",")]
        if all(0 < figure < math.inf for figure in figures):
            return Card(gib, teraflops, gb_a_second)
    if known := {_bare(own): card for own, card in CARDS.items()}.get(_bare(name)):
        return known
    raise ValueError(f"the card {name!r} is none of {', '.join(CARDS)}. Give any other as GIB,TFLOPS,GB/S")


def _bare(name: str) -> str:
    return re.sub(
        r"nvidia|geforce|rtx|sxm\d?|hbm3|80gb|blackwell|workstation|edition|[\W_]", "", name.lower()
    )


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
    return Hardware(card, count, **sizes, kv_tokens=int(room / own.token_bytes))


def _sizes(model: str, count: int) -> dict[str, Any]:
    """transformers builds the network with no weights, so the counts hold for all that it knows."""
    import torch
    from transformers import AutoConfig, AutoModel

    from warmline.server.engine.hybrid import state_bytes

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
        "layers": len(kinds),
        "flops_a_token": 2 * (dense + experts * share),
        "flops_sampled": 2 * embedding,
        "flops_attended": sum(4 * one.num_attention_heads * _width(one) for one in full),
        "weight_bytes": dense * (16 if bits == _BITS["mxfp4"] else bits) / 8 + 2 * tables * embedding,
        "unread_bytes": 2 * (tables - 1) * embedding,
        "expert_bytes": experts * bits / 8,
        "expert_share": share,
        "token_bytes": sum(_token_bytes(one, count) for one in full),
        "window_bytes": sum(_token_bytes(one, count) * one.sliding_window for one in sliding),
        "state_bytes": sum(state_bytes(one) for kind, one in layers if kind in _RECURRENT),
        "state_groups": math.ceil(sum(kind in _RECURRENT for kind in kinds) / len(full)),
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
