"""vLLM's CPU worker, without a crash that any client could cause, and with masks that hold under drafts.

After a chunk of a prefill, vLLM rewinds a seeded request's generator with a call that only CUDA's
generators have, and the engine dies. `_sample` and `_bookkeeping_sync` are private in vLLM.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from vllm.v1.sample import thinking_budget_state
from vllm.v1.sample.logits_processor.builtin import process_dict_updates
from vllm.v1.worker.cpu_model_runner import CPUModelRunner
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    """vLLM's CPU worker, with a model runner that survives a seed."""

    def init_device(self) -> None:
        thinking_budget_state.ThinkingBudgetStateHolder = _Budgets
        super().init_device()
        if not self.use_v2_model_runner:
            self.model_runner = _Runner(self.vllm_config, self.device)


def hold_to_masks(tokens: torch.Tensor, logits: torch.Tensor, drafts: Sequence[int]) -> None:
    """Ends a request's step at a token that its mask forbids, with the likeliest token in its place.

    vLLM's check of drafts on a CPU now and then gives such a token, which would fail the request.
    `tokens` has a row for each request, padded with -1, and `logits` one for each draft and one more.
    """
    sizes = torch.tensor(drafts) + 1
    rows = ((sizes.cumsum(0) - sizes)[:, None] + torch.arange(tokens.shape[1])).clamp(max=len(logits) - 1)
    is_forbidden = (tokens >= 0) & logits[rows, tokens.long()].isneginf()
    for request, at in reversed(is_forbidden.nonzero().tolist()):
        tokens[request, at], tokens[request, at + 1 :] = logits[rows[request, at]].argmax(), -1


class _Budgets(thinking_budget_state.ThinkingBudgetStateHolder):
    """In vLLM's, a request that moves into a finished one's row inherits its `thinking_token_budget`."""

    def sync_batch(self, update: Any) -> None:
        if update:
            super().sync_batch(replace(update, moved=()))
            process_dict_updates(self._state, replace(update, removed=(), added=()), lambda *_: None)


class _Runner(CPUModelRunner):
    def _sample(self, logits: Any, drafts: Any) -> Any:
        generators, discarded = self.input_batch.generators, self.discard_request_mask.np
        before = [
            (generator, generator.get_state()) for row, generator in generators.items() if discarded[row]
        ]
        output = super()._sample(logits, drafts)
        for generator, state in before:
            generator.set_state(state)
        if drafts is not None:
            hold_to_masks(output.sampled_token_ids, logits, drafts.num_draft_tokens)
        return output

    def _bookkeeping_sync(self, *args: Any, **kwargs: Any) -> Any:
        generators, self.input_batch.generators = self.input_batch.generators, {}
        try:
            return super()._bookkeeping_sync(*args, **kwargs)
        finally:
            self.input_batch.generators = generators
