"""Chooses one of vLLM's own proposers of drafts, for `--speculate`."""

import copy
import json
import logging
import re
from argparse import Namespace
from typing import Any, get_args

from vllm.config import speculative
from vllm.transformers_utils.config import get_safetensors_params_metadata
from vllm.triton_utils import HAS_TRITON

from warmline.scheduler import versions
from warmline.scheduler.drafts import most_drafts
from warmline.server.config import SpeculateMode
from warmline.server.engine.hybrid import Room
from warmline.server.turn import Json

_DEVICE_DRAFTS = 7
_HEAD_DRAFTS = 3  # each takes a pass through the heads, and the later ones are mostly wrong
_HOST_DRAFTS = 12  # the scheduler cuts these, draft by draft
_MATCH = {"prompt_lookup_min": 2, "prompt_lookup_max": 8}
# With these vLLM refuses to speculate, or can't draft less as the batch fills.
_SIZES = ("pipeline_parallel_size", "decode_context_parallel_size")
_FLAGS = ("enable_dbo", "enable_lora", "logits_processors", "watermark_config")

logger = logging.getLogger("vllm.warmline")


def choose_speculation(args: Namespace, mode: SpeculateMode, model: Any, room: Room | None = None) -> None:
    """Sets vLLM's `--speculative-config`, unless the operator has. `model` is its `ModelConfig`."""
    if not speculation_flags(args):
        if mode == "off":
            return
        heads, most = mtp_heads(model), room.drafts if room else _HEAD_DRAFTS
        if mode == "auto" and (obstacle := _obstacle(args, model, bool(heads and most))):
            logger.info("Not speculating, since %s. --speculate on overrules this.", obstacle)
            return
        if model.is_hybrid and not HAS_TRITON:
            raise SystemExit("warmline: --speculate on: vLLM needs Triton to speculate on a hybrid model")
        args.speculative_config = proposer(heads, _drafts_on_host(), max(most, 1))
        logger.info("Speculating with %s", json.dumps(args.speculative_config))
    if args.per_request_spec_decode_metrics == "none":  # the inspector's tokens a step
        args.per_request_spec_decode_metrics = "summary"


def speculation_flags(args: Namespace) -> list[str]:
    """Those that are set."""
    return [name for name, value in vars(args).items() if value and re.match("spec(ulative)?_", name)]


def without_corpus(args: Namespace, has_tenants: bool) -> None:
    """vLLM's suffix drafts come from all requests' text, so by their speed one client can test another's.

    An operator's own size for that corpus holds only on a server with no keys.
    """
    given = {key.replace("-", "_"): value for key, value in (args.speculative_config or {}).items()}
    if "suffix" in (given.get("method"), args.spec_method):
        size = f"suffix_decoding_{'corpus_tokens' if versions.HAS_SUFFIX_DRAFTS else 'max_cached_requests'}"
        if has_tenants and given.get(size):
            logger.warning("%s is set to 0, since the tenants would share that corpus", size)
        args.speculative_config = given | {size: 0 if has_tenants else given.get(size, 0)}


def proposer(heads: int, on_host: bool, most: int = _HEAD_DRAFTS) -> Json:
    """Each drafts from the request's own tokens alone, so no tenant can time another's text."""
    if heads:  # vLLM uses a single head again and again
        return {"method": "mtp"} | _by_batch(min(most, _HEAD_DRAFTS, most if heads == 1 else heads))
    if on_host:
        return {"method": "ngram", "num_speculative_tokens": _HOST_DRAFTS} | _MATCH
    if versions.HAS_SUFFIX_DRAFTS:
        return {"method": "suffix", "suffix_decoding_corpus_tokens": 0} | _by_batch(_DEVICE_DRAFTS)
    return {"method": "ngram_gpu"} | _MATCH | _by_batch(_DEVICE_DRAFTS)


def mtp_heads(model: Any) -> int:
    """By vLLM's own table and by the weights, since a quantised copy often leaves the heads out."""
    config = speculative.SpeculativeConfig.hf_config_override(copy.deepcopy(model.hf_config))
    if config.model_type not in get_args(speculative.MTPModelTypes) or not getattr(config, "n_predict", 0):
        return 0
    heads = re.compile(rf"mtp|nextn|layers\.{model.hf_text_config.num_hidden_layers}\.")
    weights = get_safetensors_params_metadata(model.model, revision=model.revision)
    return config.n_predict if any(map(heads.search, weights)) else 0


def _by_batch(most: int) -> Json:
    """The scheduler drafts less than this while contexts are short."""
    return {"num_speculative_tokens": most, "num_speculative_tokens_per_batch_size": most_drafts(most)}


def _drafts_on_host() -> bool:
    """With no Triton, vLLM takes its runner V1 and no async scheduling."""
    return versions.HAS_RUNNER_V1 and not HAS_TRITON


def _obstacle(args: Namespace, model: Any, affords_heads: bool) -> str:
    if not versions.DRAFTS_FOR_ANY_REQUEST:
        return f"vLLM {versions.RELEASE} would then refuse min_p and logit_bias"
    if flag := next((one for one in _SIZES if getattr(args, one) > 1), None) or next(
        (one for one in _FLAGS if getattr(args, one, None)), None
    ):
        return f"--{flag.replace('_', '-')} is set"
    if args.data_parallel_size > 1 and model.is_moe:  # the ranks of a dense model don't wait for each other
        return "--data-parallel-size is set for a mixture of experts"
    if not (HAS_TRITON or versions.HAS_RUNNER_V1):
        return "vLLM needs Triton for it"
    if model.is_encoder_decoder or model.is_diffusion or model.is_attention_free:
        return "the model is of a kind that is not tested with it"
    if model.is_hybrid and not affords_heads:
        return "each draft would take a copy of the model's recurrent state"
    return ""
