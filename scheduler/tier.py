"""The GPU and the RAM tier as one pool, on vLLM's offloading connector, whose insides are private.

The connector copies each block to RAM as it is computed, so the two would hold the same blocks. When RAM is
short we evict what the GPU has, and copy it again when its turn ends.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from warmline.scheduler import versions
from warmline.scheduler.disk import DiskTier
from warmline.scheduler.files import owner_of
from warmline.scheduler.hints import Hints
from warmline.scheduler.leases import LeasePriority, Leases
from warmline.scheduler.prefix import CachedPrefix, interleaved, joined
from warmline.scheduler.ram import RamPolicy
from warmline.scheduler.waiting import QueueEntry

_GROUP_BYTES = 4  # a key is a block's hash, and then the number of its group of layers
_GPU_SHARE = 0.8  # of its blocks that hold what RAM lacks. The others are being loaded or saved


class Tier:
    """A `Pool` whose blocks are the connector's keys. A pinned one is kept on the GPU or in RAM."""

    def __init__(self, offloading: Any, ram: RamPolicy, manager: Any) -> None:
        """`offloading` is the scheduler's half of the connector, and `manager` the `KVCacheManager`."""
        self._offloading, self._ram, self._manager = offloading, ram, manager
        groups = offloading.config.kv_group_configs
        self._unit: int = offloading.config.tokens_per_hash
        self._groups = {group.group_idx.to_bytes(_GROUP_BYTES): group for group in groups}
        # Other layers free their blocks as a request goes on, so those can't be copied again.
        self._full = {
            suffix: one for suffix, one in self._groups.items() if one.sliding_window_size_in_chunks is None
        }
        self._others = {suffix: one for suffix, one in self._groups.items() if suffix not in self._full}
        chunks_a_token = sum(1 / group.tokens_per_chunk for group in self._full.values() or groups)
        self.block_tokens = 1 / chunks_a_token  # a token takes room in each group
        self.ram_tokens = int(ram.cache_capacity / chunks_a_token)
        # With states, one lost block costs a whole history, so we don't count on the GPU for the only copy.
        rooms = ram.cache_capacity, _GPU_SHARE * len(manager.block_pool.blocks)
        self.size = int(max(rooms) if self._others else sum(rooms))
        self._block: int = max(group.tokens_per_chunk for group in groups)
        self._loads_parts: bool = offloading.config.supports_partial_tail
        self.needs_whole_blocks = not (self._loads_parts and versions.LOADS_ANY_STATE)
        self._last_states: list[tuple[Any, int]] = []  # requests that have ended, and their states' places
        below = getattr(offloading.manager, "secondary_tiers", ())
        self.disk: DiskTier | None = next((one for one in below if isinstance(one, DiskTier)), None)
        self.disk_tokens = int(self.disk.chunks / chunks_a_token) if self.disk else 0
        if below:
            offloading.get_num_new_matched_tokens = partial(
                ram.sparing, offloading.get_num_new_matched_tokens
            )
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
        self._ram.touch(freed)

    def prefix(self, request: Any, tokens: int, checkpoints: Sequence[int] = ()) -> CachedPrefix:
        """The keys that a load of a request's first `tokens` needs, or of those before a checkpoint."""
        if not self._others:
            return CachedPrefix(tokens, self._history(request, tokens))
        return joined(
            CachedPrefix(end, self._history(request, end) + self._state(request, end))
            for end in (*(one for one in checkpoints if one < tokens), tokens)
        )

    def claim(self, entry: QueueEntry, earlier: Sequence[bytes]) -> CachedPrefix:
        """The keys of a whole prompt and of the states that it will leave, with the turn's before it."""
        keys = self._history(entry.request, entry.tokens)
        if not self._others:
            return CachedPrefix(entry.tokens, keys)
        states = (key for end in entry.checkpoints for key in self._state(entry.request, end))
        return CachedPrefix(entry.tokens, [*dict.fromkeys([*keys, *states, *earlier])], ())

    def _history(self, request: Any, tokens: int) -> list[bytes]:
        return interleaved(
            [
                [one + suffix for one in self._hashes(request, group, tokens)]
                for suffix, group in self._full.items()
            ]
        )

    def _state(self, request: Any, tokens: int) -> list[bytes]:
        """Within a block, each group has a key for the part up to `tokens`."""
        keys = []
        if self._is_within_block(tokens):
            keys = [request.block_hashes[tokens // self._unit - 1] + suffix for suffix in self._groups]
            if not self.needs_whole_blocks:
                return keys
        for suffix, group in self._others.items():
            window = self._hashes(request, group, tokens)[-group.sliding_window_size_in_chunks :]
            keys += [one + suffix for one in window]
        return keys

    def _hashes(self, request: Any, group: Any, tokens: int) -> list[bytes]:
        """Of the group's whole chunks among the first `tokens`."""
        step = group.tokens_per_chunk // self._unit
        hashes: list[bytes] = request.block_hashes[step - 1 : tokens // self._unit : step]
        return hashes

    def blocks_to_start(self, request: Any) -> int:
        """Those of its blocks that are under no lease yet. They come after the ones that are."""
        blocks, leased = (
            sum(group.sliding_window_size_in_chunks for group in self._others.values()),
            self._ram.leased,
        )
        for suffix, group in self._full.items():
            hashes = self._hashes(request, group, request.num_tokens)
            blocks += len(hashes) - bisect_left(hashes, True, key=lambda one: one + suffix not in leased)
        return int(blocks)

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
            yield from lease.blocks[::-1]

    def _held(self, blocks: Iterable[Any]) -> Iterator[bytes]:
        """The GPU's cache has the same keys as RAM. Only a whole block of history can be copied again."""
        for block in reversed(list(blocks)):
            group = block.ref_cnt and block.block_hash and self._full.get(block.block_hash[-_GROUP_BYTES:])
            if group and not block.block_hash_num_tokens % group.tokens_per_chunk:
                yield block.block_hash

    def save(self, request: Any, cached: int) -> bool:
        """Has the next step copy what RAM lacks of an ending request's `cached` tokens, if anything."""
        if not request.num_output_tokens or request.num_computed_tokens < request.num_prompt_tokens:
            return False  # if it was preempted, its blocks are another's by now
        state, chunks = self._offloading._req_status[request.request_id], self._ram.chunks
        # Where any beginning gives a hit, the prompt will do.
        needed = max(cached if self._others else 0, request.num_prompt_tokens)
        lacking = [
            at
            for at, (suffix, group) in enumerate(self._groups.items())
            for keys in [state.group_states[at].offload_keys[: needed // group.tokens_per_chunk]]
            if suffix in self._full and not all(map(chunks.__contains__, keys))
        ]
        for at in lacking:
            versions.offer_again(self._offloading, state, at)
        if has_state := cached > request.num_prompt_tokens and self._is_within_block(cached):
            self._last_states.append((request, cached))
        return bool(lacking) or has_state

    def _is_within_block(self, tokens: int) -> bool:
        return self._loads_parts and tokens % self._block > 0

    @contextmanager
    def saving_states(self, step: Any) -> Iterator[None]:
        """While the connector plans a step's copies.

        Of the states within a block it takes only that at a prompt's end, so each is made to look like one.
        """
        offered, ended = step.kv_connector_block_state.boundary_state_offloads, self._last_states
        self._last_states = []
        for request, tokens in ended:
            offered[request.request_id] = self._still_cached(request, tokens)
        prompts = {}
        for name, states in offered.items():
            if tokens := max((tokens for *_, tokens in states if tokens % self._block), default=0):
                request = self._offloading._req_status[name].req
                prompts[request], request.num_prompt_tokens = (
                    request.num_prompt_tokens,
                    tokens + self._unit // 2,
                )
        try:
            yield
        finally:
            for request, tokens in prompts.items():
                request.num_prompt_tokens = tokens

    def _still_cached(self, request: Any, tokens: int) -> list[tuple[int, int, int]]:
        """An ended request's state, unless this step has given one of its blocks to another."""
        cached, offered = self._manager.block_pool.cached_block_hash_to_block, []
        tracked = self._offloading._req_status[request.request_id].group_states
        for (suffix, group), own in zip(self._groups.items(), tracked, strict=True):
            key = request.block_hashes[tokens // self._unit - 1] + suffix
            if suffix in self._full:  # the connector copies the block that the request had
                if not cached.contain(key, own.block_ids[tokens // self._block]):
                    return []
            elif block := cached.get_one_block(key):
                offered.append((group.group_idx, block.block_id, tokens))
            else:
                return []
        return offered

    def is_saving(self, request_id: str) -> bool:
        return request_id in self._offloading._req_status
