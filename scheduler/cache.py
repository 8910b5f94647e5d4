"""vLLM's KV cache as the policy sees it."""

from collections.abc import Sequence
from typing import Any

from warmline.scheduler.policy import CachedPrefix


class Cache:
    """A `Pool` over vLLM's `KVCacheManager`. Its `block_pool` and `coordinator` aren't public."""

    def __init__(self, manager: Any) -> None:
        self._manager, self._pool = manager, manager.block_pool
        self.size: int = len(self._pool.blocks) - 1  # one is vLLM's null block
        self.free = self._pool.get_num_free_blocks
        self._block = self._pool.blocks.__getitem__

    def pin(self, blocks: Sequence[int]) -> None:
        self._pool.touch(list(map(self._block, blocks)))

    def unpin(self, blocks: Sequence[int]) -> None:
        self._pool.free_blocks(map(self._block, blocks))

    def pins(self, block: int) -> int:
        return int(self._block(block).ref_cnt)

    def prefix(self, request: Any, limit: int) -> CachedPrefix:
        """What is cached of a request's first `limit` tokens. Changes nothing."""
        if not (limit and self._manager.enable_caching):
            return CachedPrefix(0, [])
        groups, tokens, _ = self._manager.coordinator.find_longest_cache_hit(request.block_hashes, limit)
        if len(groups) == 1:
            return CachedPrefix(tokens, [block.block_id for block in groups[0] if not block.is_null])
        # A hit needs every group, so a lease must shrink in all of them together.
        placed = [
            ((index + 1) / len(group), block.block_id)
            for group in groups
            for index, block in enumerate(group)
            if not block.is_null
        ]
        return CachedPrefix(tokens, [block for _, block in sorted(placed)])

    def own_prefix(self, request: Any, limit: int, block_tokens: int) -> CachedPrefix:
        """The same for a running request, with no look-up where it holds every block itself."""
        first, *others = self._manager.get_blocks(request.request_id).blocks
        blocks = first[: limit // block_tokens]
        if others or not blocks or blocks[0].is_null or blocks[-1].block_hash is None:
            return self.prefix(request, limit)
        return CachedPrefix(len(blocks) * block_tokens, [block.block_id for block in blocks])

    def discard(self, request: Any) -> None:
        """Uncaches the blocks that it alone holds. Once freed, those are used before any cached one."""
        groups = self._manager.get_blocks(request.request_id).blocks
        self._pool.evict_blocks({one.block_id for group in groups for one in group if one.ref_cnt == 1})

    def empty(self) -> None:
        """Unlike a reset, it works while blocks are held."""
        self._pool.evict_blocks(set(range(len(self._pool.blocks))))

    def blocks_to_start(self, request: Any, cached_tokens: int, cached: Any) -> int:
        """The free blocks that a waiting request needs for its whole prompt, by vLLM's own reckoning."""
        computed = request.num_computed_tokens + cached_tokens
        tokens = min(request.num_tokens, self._manager.max_model_len)
        return int(self._manager.watermark_blocks) + int(
            self._manager.coordinator.get_num_blocks_to_allocate(
                request_id=request.request_id,
                num_tokens=tokens,
                new_computed_blocks=(cached or self._manager.empty_kv_cache_blocks).blocks,
                num_encoder_tokens=0,
                total_computed_tokens=computed,
                num_local_computed_tokens=computed,
                num_tokens_main_model=tokens,
                apply_admission_cap=True,
                prefill_end=max(request.num_prompt_tokens, request.num_tokens - 1),
            )
        )
