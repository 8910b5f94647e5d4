"""vLLM's KV cache as the policy sees it."""

from collections.abc import Sequence
from typing import Any

from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

from warmline.scheduler.prefix import CachedPrefix, interleaved, joined


class Cache:
    """A `Pool` over vLLM's `KVCacheManager`. Its `block_pool` and `coordinator` aren't public."""

    def __init__(self, manager: Any) -> None:
        self._manager, self._pool = manager, manager.block_pool
        self.size: int = len(self._pool.blocks) - 1  # one is vLLM's null block
        self.free = self._pool.get_num_free_blocks
        self._block = self._pool.blocks.__getitem__
        self._groups = manager.coordinator.single_type_managers
        self.full_attention = [one for one in self._groups if isinstance(one, FullAttentionManager)]
        # Sliding-window and recurrent layers give a hit only where they have kept a state.
        self.has_states: bool = manager.enable_caching and self.full_attention != list(self._groups)

    def pin(self, blocks: Sequence[int]) -> None:
        self._pool.touch(list(map(self._block, blocks)))

    def unpin(self, blocks: Sequence[int]) -> None:
        self._pool.free_blocks(map(self._block, blocks))

    def pins(self, block: int) -> int:
        return int(self._block(block).ref_cnt)

    def prefix(self, request: Any, limit: int, checkpoints: Sequence[int] = ()) -> CachedPrefix:
        """What is cached of a request's first `limit` tokens, with the states at earlier `checkpoints`."""
        if not (limit and self._manager.enable_caching):
            return CachedPrefix(0, [])
        if not self.has_states:
            return self._hit(request, limit)
        return joined(
            self._hit(request, end) for end in (*(one for one in checkpoints if one < limit), limit)
        )

    def _hit(self, request: Any, limit: int) -> CachedPrefix:
        groups, tokens, _ = self._manager.coordinator.find_longest_cache_hit(request.block_hashes, limit)
        return CachedPrefix(tokens, interleaved([_ids(group) for group in groups]))

    def state(self, request: Any, tokens: int) -> list[int]:
        """The part of a hit that isn't in layers of full attention."""
        groups, *_ = self._manager.coordinator.find_longest_cache_hit(request.block_hashes, tokens)
        others = (
            own for own, one in zip(groups, self._groups, strict=True) if one not in self.full_attention
        )
        return [block for group in others for block in _ids(group)]

    def own_prefix(self, request: Any, limit: int, checkpoints: Sequence[int]) -> CachedPrefix:
        """`prefix` for a running request, with no look-up where it holds every block itself."""
        first, *others = self._manager.get_blocks(request.request_id).blocks
        blocks = first[: limit // (block_tokens := self._groups[0].block_size)]
        if others or self.has_states or not blocks or blocks[-1].block_hash is None:
            return self.prefix(request, limit, checkpoints)
        return CachedPrefix(len(blocks) * block_tokens, _ids(blocks))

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


def _ids(blocks: Sequence[Any]) -> list[int]:
    return [block.block_id for block in blocks if not block.is_null]
