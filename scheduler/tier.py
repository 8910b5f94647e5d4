"""The GPU and the RAM tier as one pool, on vLLM's offloading connector, whose insides are private.

The connector copies each block to RAM as it is computed, so the two would hold the same blocks. When RAM is
short we evict what the GPU has, and copy it again when its turn ends.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from warmline.scheduler import versions
from warmline.scheduler.disk import DiskTier
from warmline.scheduler.files import owner_of
from warmline.scheduler.hints import Hints
from warmline.scheduler.leases import LeasePriority, Leases
from warmline.scheduler.ram import GROUP_BYTES, RamPolicy

_GPU_SHARE = 0.8  # of its blocks that hold what RAM lacks. The others are being loaded or saved


class Tier:
    """A `Pool` whose blocks are hashes. A pinned one is kept on the GPU or in RAM."""

    def __init__(self, offloading: Any, ram: RamPolicy, manager: Any) -> None:
        """`offloading` is the scheduler's half of the connector, and `manager` the `KVCacheManager`."""
        self._offloading, self._ram, self._manager = offloading, ram, manager
        groups = offloading.config.kv_group_configs
        self._suffixes = [group.group_idx.to_bytes(GROUP_BYTES) for group in groups]
        # Other layers free their blocks as a request goes on, so those can't be copied again.
        self._full = {at: one for at, one in enumerate(groups) if one.sliding_window_size_in_chunks is None}
        self.block_tokens: int = offloading.config.tokens_per_hash
        chunks_a_token = sum(1 / group.tokens_per_chunk for group in self._full.values() or groups)
        self.ram_tokens = int(ram.cache_capacity / chunks_a_token)
        self.gpu_block_tokens = 1 / chunks_a_token  # a token takes room in each group
        on_gpu = _GPU_SHARE * len(manager.block_pool.blocks) * self.gpu_block_tokens * bool(self._full)
        self.size = int((self.ram_tokens + on_gpu) / self.block_tokens)
        below = getattr(offloading.manager, "secondary_tiers", ())
        self.disk: DiskTier | None = next((one for one in below if isinstance(one, DiskTier)), None)
        self.disk_tokens = int(self.disk.chunks / chunks_a_token) if self.disk else 0
        if self.disk:
            self.disk.longest = self.ram_tokens

    @classmethod
    def of(cls, connector: Any, manager: Any) -> "Tier | None":
        """None if there is no connector, or one of the operator's own."""
        offloading = getattr(connector, "connector_scheduler", None)
        tiers = getattr(offloading, "manager", None)
        ram = getattr(getattr(tiers, "primary_tier", tiers), "_policy", None)
        return cls(offloading, ram, manager) if isinstance(ram, RamPolicy) else None

    def add(self, request: Any, hints: Hints) -> None:
        """Before the connector hears of it. An adapter's blocks go by its name, which says too little."""
        if hints.leaves_no_cache:
            request.kv_transfer_params = {"max_offload_tokens": 0}
        elif self.disk and not request.lora_request:
            self.disk.add(request.request_id, owner_of(hints.tenant, hints.conversation))

    def forget(self, tenant: str, conversation: str) -> None:
        if self.disk:
            self.disk.forget(owner_of(tenant, conversation))

    def clear_disk(self) -> None:
        if self.disk:
            self.disk.clear()

    @property
    def names(self) -> list[str]:
        return ["ram", "disk"] if self.disk else ["ram"]

    @property
    def is_copying(self) -> bool:
        return bool(self._offloading.has_pending_push_work())

    def loads(self, step: Any, requests: Mapping[str, Any]) -> Iterator[tuple[str, list[int]]]:
        """The requests that this step begins to load, with their tokens from RAM and from disk."""
        for job in step.kv_connector_metadata.load_jobs.values():
            request = requests[job.req_id]
            if request.prefill_stats and not request.num_preemptions:
                tokens = request.prefill_stats.num_external_cached_tokens
                from_disk = self._offloading.get_external_cache_hit_sources(request, tokens).get("disk", 0)
                yield job.req_id, [tokens - from_disk, from_disk]

    def free(self) -> int:
        return self.size - len(self._ram.leased)

    def pin(self, blocks: Sequence[bytes]) -> None:
        self._ram.leased.update(blocks)

    def unpin(self, blocks: Sequence[bytes]) -> None:
        leased, freed = self._ram.leased, []
        for block in blocks:
            if (holders := leased.pop(block)) > 1:
                leased[block] = holders - 1
            else:
                freed.append(block)
        self._ram.touch(self._keys(freed))

    def hashes(self, request: Any, tokens: int) -> list[bytes]:
        return list(request.block_hashes[: tokens // self.block_tokens])

    def blocks_to_start(self, request: Any) -> int:
        """Those of its blocks that are under no lease yet. They come after the ones that are."""
        hashes, leased = request.block_hashes, self._ram.leased
        return len(hashes) - bisect_left(hashes, True, key=lambda block: block not in leased)

    def name_spare(self, running: Sequence[Any], on_gpu: Leases, kept: Leases) -> None:
        """Tells RAM what to evict once nothing unleased is left."""
        self._ram.spare = self._spare(running, on_gpu, kept)

    def _spare(self, running: Sequence[Any], on_gpu: Leases, kept: Leases) -> Iterator[bytes]:
        """Each from its tail, so that if the GPU lets go of it after all, the rest still serves."""
        blocks = self._manager.block_pool.blocks
        for request in running[::-1]:
            yield from self._held(
                block for group in self._manager.get_blocks(request.request_id).blocks for block in group
            )
        for key, lease in reversed(on_gpu.weakest_first(LeasePriority.DUE)):
            on_gpu.hold(key)  # it is about to be the only copy
            yield from self._held(map(blocks.__getitem__, lease.blocks))
        for _, lease in kept.weakest_first(LeasePriority.CLAIMED):
            yield from self._keys(lease.blocks[::-1])

    def _held(self, blocks: Iterable[Any]) -> Iterator[bytes]:
        """The GPU's cache has the same keys as RAM."""
        full = tuple(self._suffixes[at] for at in self._full)
        for block in reversed(list(blocks)):
            if block.ref_cnt and block.block_hash and block.block_hash.endswith(full):
                yield block.block_hash

    def _keys(self, hashes: Iterable[bytes]) -> Iterator[bytes]:
        return (block + suffix for block in hashes for suffix in self._suffixes)

    def save(self, request: Any) -> bool:
        """Has the next step copy what RAM lacks of the prompt of a request that is ending, if anything."""
        if not request.num_output_tokens or request.num_computed_tokens < request.num_prompt_tokens:
            return False  # if it was preempted, its blocks are another's by now
        state, chunks = self._offloading._req_status[request.request_id], self._ram.chunks
        lacking = [
            at
            for at, group in self._full.items()
            for keys in [state.group_states[at].offload_keys]
            if not all(map(chunks.__contains__, keys[: request.num_prompt_tokens // group.tokens_per_chunk]))
        ]
        for at in lacking:
            versions.offer_again(self._offloading, state, at)
        return bool(lacking)

    def is_saving(self, request_id: str) -> bool:
        return request_id in self._offloading._req_status
