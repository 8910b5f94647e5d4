"""Masks on the device, as a logits processor of vLLM's model runner V2."""

import json
from functools import cached_property, lru_cache
from importlib import import_module
from typing import Any

import torch
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

from warmline.kernels.guide import Guides
from warmline.kernels.table import Batch, Table, Tables
from warmline.kernels.vocabulary import Vocabulary
from warmline.scheduler.hints import Hints
from warmline.scheduler.settings import Settings


class MaskProcessor(LogitsProcessor):
    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        self._model, self._states = vllm_config.model_config, req_states
        self._argument = Settings.from_environment().device_argument
        self._table = lru_cache(maxsize=64)(self._build)
        self._markers: list[str] = []
        self._masked: set[int] = set()
        path = "cpu" if req_states.device.type == "cpu" else "triton"
        self._step = import_module(f"warmline.kernels.step_{path}").step

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        """Made at the first mask, which says what the markers are."""
        tokenizer = cached_tokenizer_from_config(self._model)
        return Vocabulary.from_tokenizer(tokenizer, self._states.vocab_size, self._markers)

    @cached_property
    def _guides(self) -> Guides:
        return Guides(self._vocabulary)

    @cached_property
    def _tables(self) -> Tables:
        return Tables(self._vocabulary.tokens, self._states.max_num_reqs, self._states.device)

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        if payload := (sampling_params.extra_args or {}).get(self._argument):
            hints, stops = Hints(**payload), frozenset(sampling_params.all_stop_token_ids)
            self._markers = hints.markers
            self._tables.assign(req_idx, self._table(json.dumps(hints.grammar), stops, hints.prefill))
            self._masked.add(req_idx)
        elif req_idx in self._masked:
            self._tables.assign(req_idx, None)
            self._masked.remove(req_idx)
        return req_idx in self._masked

    def _build(self, grammar: str, stops: frozenset[int], prefill: str) -> Table:
        return self._guides.table(json.loads(grammar), stops, prefill)

    def apply(self, logits: torch.Tensor, ctx: Any) -> torch.Tensor:
        if not self._masked.isdisjoint(ctx.idx_mapping_np.tolist()):
            sequences = self._states.all_token_ids.gpu, self._states.prompt_len.gpu
            batch = Batch(
                ctx.expanded_idx_mapping, ctx.expanded_local_pos, ctx.input_ids, ctx.pos, *sequences
            )
            self._step(logits, self._tables, batch)
        return logits
