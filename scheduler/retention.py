"""Which blocks of sliding-window and recurrent layers vLLM makes reusable.

By default it keeps only what a hit needs at the prompt's end, and at one `shared_prefix_boundary`. A
conversation also needs every breakpoint, and the end of its reply, which is not known in advance.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager

from warmline.scheduler.hints import Hints


class Retention:
    """A switch that has vLLM keep all blocks of the steps that need it. The coordinator is private."""

    def __init__(
        self, coordinator: Any, hints: Mapping[str, Hints], marks: Mapping[str, Sequence[tuple[int, float]]]
    ) -> None:
        """`hints` and `marks` are the scheduler's own tables, by request."""
        self._coordinator, self._hints, self._marks = coordinator, hints, marks
        self._interval = coordinator.retention_interval
        managers = coordinator.single_type_managers
        self.is_needed = self._interval is not None and not all(
            isinstance(manager, FullAttentionManager) for manager in managers
        )
        # With recurrent layers vLLM ends a chunk at the boundary, so no chunk passes two breakpoints.
        self._passes_marks = not any(isinstance(manager, MambaManager) for manager in managers)

    def choose(self, request: Any, start: int, end: int) -> None:
        """Call it before vLLM caches the blocks of the request's tokens from `start` to `end`."""
        name = request.request_id
        is_reply = start >= request.num_prompt_tokens and self._hints[name].may_return
        block = self._coordinator.scheduler_block_size
        is_marked = any(start < tokens // block * block <= end for tokens, _ in self._marks.get(name, ()))
        keeps_all = is_reply or (is_marked and self._passes_marks)
        self._coordinator.retention_interval = None if keeps_all else self._interval
