"""Ends a thought that repeats itself exactly, by masking the next tokens down to its closing tag.

vLLM's own `repetition_detection` would end the whole reply, and also in an answer or a call.
"""

from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from warmline.scheduler.hints import Hints
from warmline.scheduler.masks import allocate_bitmask, constrain

_LEAST_TOKENS, _LEAST_COPIES, _LONGEST_PASSAGE = 512, 4, 2048
_STEPS = 32  # between looks


def period(tokens: Sequence[int]) -> int:
    """The length of a passage that `tokens` end by repeating at length, or 0."""
    text = array("I", tokens[-_LEAST_COPIES * _LONGEST_PASSAGE :])
    if len(text) < _LEAST_TOKENS:
        return 0
    data, size = text.tobytes(), text.itemsize
    tail, end = data[-size * _LEAST_TOKENS // 2 :], len(data) - size
    for _ in range(_LEAST_COPIES):  # the passage may have repeats of its own
        if (at := data.rfind(tail, 0, end)) < 0:
            break
        shift, end = len(data) - len(tail) - at, at + len(tail) - 1
        span = max(_LEAST_COPIES * shift, size * _LEAST_TOKENS)
        if not shift % size and span <= len(data) and data[-span:-shift] == data[shift - span :]:
            return shift // size
    return 0


class Closing(StructuredOutputGrammar):
    """A request's own grammar, if it has one, narrowed to the `closing` tokens while its loop goes on.

    Tokens that were sampled before this took hold still come. If one leaves the loop, nothing is forced.
    """

    def __init__(self, own: Any, passage: list[int], closing: list[int]) -> None:
        self.own, self.passage, self._closing = own, passage, closing
        self._path = [0]  # of the closing, so many tokens; or below 0, so many more of the loop
        self.has_forced = False

    @property
    def is_over(self) -> bool:
        return self._path[-1] == len(self._closing)

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        if self.own and not self.own.accept_tokens(request_id, tokens):
            return False
        for token in tokens:
            place = self._path[-1]
            if place <= 0 and token == self.passage[-place % len(self.passage)] != self._closing[0]:
                self._path.append(place - 1)
            elif not self.is_over and token == self._closing[max(place, 0)]:
                self._path.append(max(place, 0) + 1)
            else:
                self._path.append(len(self._closing))
        return True

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        return list(self.own.validate_tokens(tokens)) if self.own else tokens

    def rollback(self, num_tokens: int) -> None:
        del self._path[max(len(self._path) - num_tokens, 1) :]
        if self.own:
            self.own.rollback(num_tokens)

    def fill_bitmask(self, bitmask: torch.Tensor, batch_index: int) -> None:
        row = bitmask.numpy()[batch_index].view("uint32")
        row[:] = 0xFFFFFFFF
        if self.own:
            self.own.fill_bitmask(bitmask, batch_index)
        if not self.is_over:
            word, bit = divmod(self._closing[max(self._path[-1], 0)], 32)
            if row[word] >> bit & 1:  # not within a character
                row[:], row[word], self.has_forced = 0, 1 << bit, True

    def is_terminated(self) -> bool:
        return False

    def reset(self) -> None:
        del self._path[1:]
        if self.own:
            self.own.reset()


class Loops:
    """The watcher of one engine's replies that may be thinking."""

    def __init__(self, manager: Any, vllm_config: Any) -> None:
        """`manager` is vLLM's `StructuredOutputManager`."""
        self._manager, self._config, self._steps = manager, vllm_config, 0
        self._watched: dict[Any, Hints] = {}
        self._closings: dict[Any, Closing] = {}

    def add(self, request: Any, hints: Hints) -> None:
        """Before it gets our grammar. One of vLLM's own begins after the thought, so we can't join it."""
        asked = request.sampling_params
        is_meant = asked.ignore_eos or asked.min_tokens
        has_own_mask = request.use_structured_output or asked.allowed_token_ids or asked.bad_words
        if hints.thought_closing and not (is_meant or has_own_mask):
            self._watched[request] = hints

    def remove(self, request: Any) -> None:
        self._watched.pop(request, None)
        self._closings.pop(request, None)

    def ended(self) -> Iterator[tuple[str, int]]:
        """The running requests whose thoughts were ended, with their passages' lengths."""
        return ((one.request_id, len(own.passage)) for one, own in self._closings.items() if own.has_forced)

    def stepped(self) -> None:
        self._steps += 1
        if self._steps % _STEPS:
            return
        for request, closing in list(self._closings.items()):
            if closing.is_over and not closing.own:  # a mask slows the whole batch
                request.structured_output_request = None
        for request, hints in list(self._watched.items()):
            if length := period(request.output_token_ids):
                del self._watched[request]
                if self._is_thinking(request, hints):
                    self._close(request, hints, length)

    def _is_thinking(self, request: Any, hints: Hints) -> bool:
        text = self._manager.tokenizer.decode(list(request.output_token_ids), skip_special_tokens=False)
        return text.lstrip().startswith(hints.thought_start) and not any(
            end in text for end in hints.thought_ends
        )

    def _close(self, request: Any, hints: Hints, length: int) -> None:
        own = request.structured_output_request and request.structured_output_request.grammar
        closing = self._closings[request] = Closing(
            own, request.output_token_ids[-length:], hints.thought_closing
        )
        allocate_bitmask(self._manager, self._config)
        constrain(request, closing, covers_thinking=True)
