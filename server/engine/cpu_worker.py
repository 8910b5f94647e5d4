"""vLLM's CPU worker, with some faults of its runner V1 mended. All that it replaces is private in vLLM."""

from dataclasses import replace
from typing import Any

import torch
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.v1.sample import rejection_sampler, thinking_budget_state
from vllm.v1.sample.logits_processor.builtin import process_dict_updates
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
from vllm.v1.worker.cpu_model_runner import CPUModelRunner
from vllm.v1.worker.cpu_worker import CPUWorker

_convolve = gdn_attention._causal_conv1d_fwd_cpu


class Worker(CPUWorker):
    """vLLM's CPU worker, with the parts below in place of vLLM's."""

    def init_device(self) -> None:
        thinking_budget_state.ThinkingBudgetStateHolder = _Budgets
        rejection_sampler.expand_batch_to_tokens = _for_each_draft
        rejection_sampler.apply_top_k_top_p = _narrowed
        gdn_attention._causal_conv1d_fwd_cpu = _convolved
        super().init_device()
        if not self.use_v2_model_runner:
            self.model_runner = _Runner(self.vllm_config, self.device)


def _for_each_draft(
    values: torch.Tensor, ends: torch.Tensor, drafts: int, replace_from: int = 0, replace_to: int = 0
) -> torch.Tensor:
    """Each request's temperature, `top_k` or `top_p`, once for each of its drafts.

    vLLM's kernel for a CPU writes them to a copy, so drafts would be checked with whatever was in memory.
    """
    counts = ends.diff(prepend=ends.new_zeros(1))
    return values.masked_fill(values == replace_from, replace_to).repeat_interleave(counts)


def _narrowed(logits: torch.Tensor, top_k: torch.Tensor | None, top_p: torch.Tensor | None) -> Any:
    """vLLM's ends the engine in a step that has a `top_k` and no drafts."""
    return apply_top_k_top_p(logits, top_k, top_p) if len(logits) else logits


def _convolved(*, x: torch.Tensor, **others: Any) -> Any:
    """With AVX512-BF16, vLLM's kernel refuses the strides of a prefill of one token, and the engine dies."""
    if x.shape[-1] == 1:
        x = torch.empty_strided(x.shape, (1, len(x)), dtype=x.dtype).copy_(x)
    return _convolve(x=x, **others)


class _Budgets(thinking_budget_state.ThinkingBudgetStateHolder):
    """In vLLM's, a request that moves into a finished one's row inherits its `thinking_token_budget`."""

    def sync_batch(self, update: Any) -> None:
        if update:
            super().sync_batch(replace(update, moved=()))
            process_dict_updates(self._state, replace(update, removed=(), added=()), lambda *_: None)


class _Runner(CPUModelRunner):
    """After a chunk of a prefill, vLLM's rewinds a seed's generator in a way that only CUDA has, and dies."""

    def _sample(self, *args: Any, **kwargs: Any) -> Any:
        generators, discarded = self.input_batch.generators, self.discard_request_mask.np
        before = [
            (generator, generator.get_state()) for row, generator in generators.items() if discarded[row]
        ]
        output = super()._sample(*args, **kwargs)
        for generator, state in before:
            generator.set_state(state)
        return output

    def _bookkeeping_sync(self, *args: Any, **kwargs: Any) -> Any:
        generators, self.input_batch.generators = self.input_batch.generators, {}
        try:
            return super()._bookkeeping_sync(*args, **kwargs)
        finally:
            self.input_batch.generators = generators
