"""All that differs between the releases of vLLM that Warmline is tested on.

Where a later release only adds an argument, the adapters pass their arguments on and need nothing here.
"""

from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import vllm

TESTED = ("0.32.0", "0.36.0")
RELEASE = vllm.__version__.partition("+")[0]
_MINOR = tuple(vllm.__version_tuple__[:2])

HAS_RUNNER_V1 = _MINOR < (0, 34)
HAS_CACHE_SPECS = _MINOR < (0, 35)  # a kind of layer is a class of spec; later it is a manager's config
ALLOCATES_BITMASK = _MINOR >= (0, 35)  # for structured output, with no backend
HAS_SUFFIX_DRAFTS = _MINOR >= (0, 34)  # on the device; before, they needed another package
DRAFTS_FOR_ANY_REQUEST = _MINOR >= (0, 36)  # before, speculation refused `min_p` and `logit_bias`
DECODES_PROMPTS = _MINOR < (0, 36)  # whole, to begin detokenising a reply
HAS_DEVICE_RUNTIMES = _MINOR >= (0, 36)  # by which a platform copies to the RAM tier
LOADS_ANY_STATE = _MINOR >= (0, 36)  # from a tier; before, only with the state at its block's beginning
GATES_TOKEN_IDS = _MINOR >= (0, 36)  # behind --enable-prompt-token-ids


def untested_warning() -> str:
    """Empty for a tested release."""
    if RELEASE in TESTED:
        return ""
    return (
        f"vLLM {RELEASE} is untested. Warmline leans on private parts of vLLM, and is tested on "
        f"{' and '.join(TESTED)}. Install one of those if it fails to start or replies look wrong."
    )


def cli_args() -> Any:
    """The module with `make_arg_parser` and `validate_parsed_serve_args`."""
    return import_module(f"vllm.entrypoints.{'launchers' if _MINOR < (0, 33) else 'common'}.cli_args")


def flag_defaults() -> dict[str, Any]:
    """None tells a flag that was not given from one that was turned off."""
    return {"enable_prompt_token_ids": None} if GATES_TOKEN_IDS else {}


def taking_token_ids(handler: Any, args: Any) -> Any:
    """vLLM's chat handler, made to take planned tokens. It is a copy, so vLLM's own routes take none."""
    if GATES_TOKEN_IDS and args.enable_prompt_token_ids is None:
        handler = copy(handler)
        handler.online_renderer = copy(handler.online_renderer)
        handler.online_renderer.enable_prompt_token_ids = True
    return handler


def forget_render_times() -> None:
    """Later releases time each rendering, apart from the engine's metrics. The histogram is private."""
    if find_spec("vllm.renderers.metrics"):
        import_module("vllm.renderers.metrics")._request_render_duration().clear()


def with_effort_settings(renderer: Any, params: Any) -> Any:
    """Later releases let the operator map `reasoning_effort`, and give it a default."""
    if _MINOR < (0, 36):
        return params
    effort = params.chat_template_kwargs.get("reasoning_effort")
    return renderer.resolve_chat_params(replace(params, reasoning_effort=effort))


def resumed_requests(scheduler_output: Any) -> Sequence[str]:
    """Runner V2 lists a request that resumes among the new ones."""
    return scheduler_output.scheduled_cached_reqs.resumed_req_ids if HAS_RUNNER_V1 else ()


def parked_loads(scheduler: Any) -> Collection[Any]:
    """Requests whose blocks load from a CPU tier. At first they were among `_inflight_prefills`."""
    return getattr(scheduler, "_parked_reservations", ())


def offer_again(offloading: Any, state: Any, group: int) -> None:
    """Has the offloading connector go through a request's blocks of one group from the first."""
    if hasattr(offloading, "_store_handlers"):
        from vllm.v1.kv_offload.base import StoreTrigger

        offloading._store_handlers[StoreTrigger.ON_COMPUTE]._next_idxs(state)[group] = 0
    else:
        state.group_states[group].next_stored_chunk_idx = 0


def tier_context(policy: Any) -> Any:
    """What a tier below RAM answers to a new request."""
    base = import_module("vllm.v1.kv_offload.tiering.base")
    return getattr(base, "SecondaryTierRequestContext", base.RequestOffloadingContext)(policy=policy)


def materialized(job: Any) -> bool:
    """Whether a load from disk has its room in RAM. Later releases take that only when asked."""
    return not hasattr(job, "materialize") or job.materialize()


def chunk_alignment(scheduler: Any) -> int:
    """The tokens to whose multiples a prefill's chunks are cut."""
    return int(getattr(scheduler, "prefill_chunk_alignment", 1))


def hash_lookahead(scheduler: Any) -> int:
    """The tokens after a block that its hash covers too, since a drafter's layers have seen them."""
    return int(getattr(scheduler, "num_hash_lookahead_tokens", 0))


def recurrent_layer(block: int) -> Any:
    """A layer with a state, for a scheduler with no model."""
    interface, torch = import_module("vllm.v1.kv_cache_interface"), import_module("torch")
    shape = {"block_size": block, "shapes": ((1, 1),), "dtypes": (torch.float32,)}
    if HAS_CACHE_SPECS:
        return interface.MambaSpec(**shape, mamba_cache_mode="align")
    manager = import_module("vllm.v1.core.single_type_kv_cache_manager").MambaManager
    return manager.layer_config(interface.MambaSpec(**shape), enable_prefix_caching=True)


def attention_layer(**shape: Any) -> Any:
    """A layer of full attention, for a scheduler with no model."""
    interface = import_module("vllm.v1.kv_cache_interface")
    if HAS_CACHE_SPECS:
        return interface.FullAttentionSpec(**shape)
    manager = import_module("vllm.v1.core.single_type_kv_cache_manager").FullAttentionManager
    return interface.KVCacheLayerConfig(manager.config(), interface.AttentionSpec(**shape))


def cache_group(vllm_config: Any, name: str, layer: Any) -> Any:
    """A group of that one layer."""
    interface = import_module("vllm.v1.kv_cache_interface")
    if not HAS_CACHE_SPECS:
        return interface.KVCacheGroup.from_layers({name: layer})
    import_module("vllm.v1.core.single_type_kv_cache_manager").register_all_kvcache_specs(vllm_config)
    return interface.KVCacheGroupSpec([name], layer)


def block_size(layer: Any) -> int:
    return int((layer if HAS_CACHE_SPECS else layer.spec).block_size)


def runner_output(requests: list[str], tokens: list[list[int]]) -> Any:
    index = {} if _MINOR >= (0, 36) else {"req_id_to_index": {name: at for at, name in enumerate(requests)}}
    return import_module("vllm.v1.outputs").ModelRunnerOutput(requests, sampled_token_ids=tokens, **index)
