"""Masks on the device, as a logits processor of vLLM's model runner V2."""

import os
from functools import lru_cache
from importlib import import_module
from typing import Any

import torch
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

from warmline.kernels.table import Batch, Table, Tables
from warmline.kernels.vocabulary import Vocabulary
from warmline.scheduler.hints import MARKERS, TABLE


class MaskProcessor(LogitsProcessor):
    """The logits processor for `mask.on_device`. Each request brings its table, so it builds nothing."""

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        self._model, self._states = vllm_config.model_config, req_states
        self._unpacked = lru_cache(maxsize=32)(Table.unpack)
        self._tables: Tables | None = None
        self._masked: set[int] = set()
        runs_triton = req_states.device.type != "cpu" or os.environ.get("TRITON_INTERPRET") == "1"
        self._step = import_module(f"warmline.kernels.step_{'triton' if runs_triton else 'cpu'}").step

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        extra = sampling_params.extra_args or {}
        if isinstance(packed := extra.get(TABLE), bytes):
            self._tables = self._tables or self._empty_tables(extra[MARKERS])
            self._tables.assign(req_idx, self._unpacked(packed))
            self._masked.add(req_idx)
        elif self._tables and req_idx in self._masked:
            self._tables.assign(req_idx, None)
            self._masked.remove(req_idx)
        return req_idx in self._masked

    def _empty_tables(self, markers: list[str]) -> Tables:
        """Made at the first mask, which is the self-test's."""
        tokenizer = cached_tokenizer_from_config(self._model)
        tokens = Vocabulary.from_tokenizer(tokenizer, self._states.vocab_size, markers).tokens
        return Tables(tokens, self._states.max_num_reqs, self._states.device)

    def apply(self, logits: torch.Tensor, ctx: Any) -> torch.Tensor:
        if not self._masked.isdisjoint(ctx.idx_mapping_np.tolist()):
            sequences = self._states.all_token_ids.gpu, self._states.prompt_len.gpu
            batch = Batch(
                ctx.expanded_idx_mapping, ctx.expanded_local_pos, ctx.input_ids, ctx.pos, *sequences
            )
            self._step(logits, self._tables, batch)
        return logits
