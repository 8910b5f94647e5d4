"""vLLM's cache manager, with the policy asked before a request starts and when an allocation fails."""

from collections.abc import Callable
from typing import Any

from vllm.v1.core.kv_cache_manager import KVCacheManager

from warmline.scheduler.states import States

_allocate = KVCacheManager.allocate_slots


class GatedManager(KVCacheManager):
    """vLLM's cache manager, which asks our policy before it gives out blocks."""

    def __init__(
        self,
        manager: Any,
        may_start: Callable[[Any, int, Any, int], bool],
        may_retry: Callable[[Any], bool],
        states: States | None = None,
    ) -> None:
        """Takes the place of the one that vLLM made, on the same pool."""
        for name, value in vars(manager).items():
            setattr(self, name, value)
        self._may_start, self._may_retry = may_start, may_retry
        self._states = states

    def cache_blocks(self, request: Any, tokens: int) -> None:
        """Under async scheduling, a generated block is cached here, once its tokens are known."""
        if self._states is not None:
            self._states.retain(request, tokens - 1)
        super().cache_blocks(request, tokens)

    def allocate_slots(self, request: Any, tokens: int, num_lookahead_tokens: int, **waiting: Any) -> Any:
        """vLLM gives the other arguments only for a waiting request."""
        if self._states is not None:
            self._states.retain(
                request, request.num_computed_tokens + waiting.get("num_new_computed_tokens", 0)
            )
            if not waiting:
                self._states.save_reply(request)
        # Every running request comes this way at every step, and passing keywords is slower.
        if not waiting and (blocks := _allocate(self, request, tokens, 0, None, num_lookahead_tokens)):
            return blocks
        if waiting and not self._may_start(
            request,
            waiting["num_new_computed_tokens"],
            waiting["new_computed_blocks"],
            waiting["reserved_blocks"],
        ):
            return None
        while True:
            blocks = _allocate(self, request, tokens, num_lookahead_tokens=num_lookahead_tokens, **waiting)
            if blocks is not None or not self._may_retry(request):
                return blocks
