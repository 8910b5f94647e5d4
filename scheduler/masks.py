"""Puts our grammars on vLLM's path for structured output."""

import logging
import re
import sys
from concurrent.futures import wait
from typing import Any

import torch
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.request import RequestStatus
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar
from vllm.v1.structured_output.request import StructuredOutputRequest

from warmline.kernels.guide import Guide, Guides
from warmline.kernels.vocabulary import Vocabulary
from warmline.scheduler import versions
from warmline.scheduler.hints import Hints

logger = logging.getLogger("vllm.warmline")

_SWITCH_S = 0.0005  # for which a thread that builds a grammar may hold up a step at a time
_BRIEF_S = 0.005  # a known grammar is ready within this, and then needn't sit out a step


class GuideGrammar(StructuredOutputGrammar):
    """A guide in the shape of vLLM's grammars."""

    def __init__(self, guide: Guide) -> None:
        self._guide = guide

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        return self._guide.accept(tokens)

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        return tokens[: len(self._guide.follow(tokens))]

    def rollback(self, num_tokens: int) -> None:
        self._guide.rollback(num_tokens)

    def fill_bitmask(self, bitmask: torch.Tensor, batch_index: int) -> None:
        self._guide.fill(bitmask.numpy()[batch_index])

    def is_terminated(self) -> bool:
        return False  # vLLM would lift the mask

    def reset(self) -> None:
        self._guide.reset()


def allocate_bitmask(manager: Any, vllm_config: Any) -> None:
    """vLLM 0.32 would ask a backend for it, and our grammars must not take the one backend slot."""
    if not versions.ALLOCATES_BITMASK and manager._grammar_bitmask is None:
        rows = vllm_config.scheduler_config.max_num_seqs * (1 + vllm_config.num_speculative_tokens)
        words = -(-vllm_config.model_config.get_vocab_size() // 32)
        manager._grammar_bitmask = torch.full((rows, words), -1, dtype=torch.int32)


def constrain(request: Any, grammar: Any, covers_thinking: bool) -> None:
    """`grammar` is one in vLLM's shape, or a future of one."""
    structured = StructuredOutputRequest(StructuredOutputsParams(grammar="warmline"))
    structured.grammar, structured.reasoning_ended = grammar, covers_thinking or None
    request.structured_output_request = structured


class Masks:
    """The masks of one engine, on vLLM's path for structured output."""

    def __init__(self, manager: Any, vllm_config: Any, markers: list[str]) -> None:
        """`manager` is vLLM's `StructuredOutputManager`."""
        self._manager = manager
        sys.setswitchinterval(_SWITCH_S)
        self._vocabulary = Vocabulary.from_tokenizer(
            manager.tokenizer, vllm_config.model_config.get_vocab_size(), markers
        )
        self._guides = Guides(self._vocabulary)
        allocate_bitmask(manager, vllm_config)

    def attach(self, request: Any, hints: Hints) -> None:
        """Builds the grammar on vLLM's compile threads. A failure ends that request with an error."""

        def build() -> GuideGrammar:
            stops = request.sampling_params.all_stop_token_ids
            try:
                for sample in hints.warm_ups:
                    self._guides.warm_up(sample)
                return GuideGrammar(self._guides.start(hints.grammar or "", stops, hints.prefill))
            except Exception:
                logger.exception("A mask could not be built")  # vLLM drops the cause
                raise

        future = self._manager.executor.submit(build)
        wait([future], _BRIEF_S)
        constrain(request, future, hints.covers_thinking)
        request.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR

    def called_tool(self, request: Any, pattern: str) -> str:
        tokens = self._vocabulary.tokens
        match = re.search(pattern.encode(), b"".join(tokens[token] for token in request.output_token_ids))
        return match[1].decode(errors="replace") if match else ""
