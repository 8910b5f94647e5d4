"""Where sliding-window and recurrent layers keep a state that a later prompt can go on from.

vLLM keeps one at the prompt's end, and one at the request's `shared_prefix_boundary`. We move that boundary
from stop to stop, end a chunk at each, and keep the reply's last state too. Its managers are private.

    | head | history ............ | cue | reply ......... |
           ^      ^ breakpoint    ^                     ^ every 64 tokens, in place of the one before
           checkpoints: the planner's, and where the prompt leaves all earlier ones
"""

import math
from bisect import insort
from dataclasses import dataclass
from typing import Any

from vllm.v1.core.single_type_kv_cache_manager import MambaManager

from warmline.scheduler import versions
from warmline.scheduler.cache import Cache
from warmline.scheduler.hints import Hints
from warmline.scheduler.leases import Lease, LeasePriority, Leases
from warmline.scheduler.seen import SeenPrompts

_NEAR = 64  # tokens that are cheaper to compute again than to keep one more state for


@dataclass
class _Stops:
    """One request's places, in tokens."""

    hints: Hints
    chunk_ends: list[int]
    checkpoints: list[int]  # those whose states its turn's lease keeps
    reply: int = 0  # its last state in the reply
    computed: int = 0  # when its states were last pinned
    preemptions: int = -1  # when it last began to run; since a later one, its blocks may not be filled


class States:
    """The states that one scheduler's requests leave. `unit` is the finest step of a hit, in tokens."""

    def __init__(self, scheduler: Any, cache: Cache, leases: Leases, needs_whole_blocks: bool) -> None:
        """A tier `needs_whole_blocks` if it must have the state at a block's beginning, too."""
        self._cache, self._leases, self._block = cache, leases, scheduler.block_size
        self._coordinator = coordinator = scheduler.kv_cache_manager.coordinator
        self._pool, self._interval = coordinator.block_pool, coordinator.retention_interval
        self._recurrent = [one for one in coordinator.single_type_managers if isinstance(one, MambaManager)]
        self.unit: int = scheduler.hash_block_size if scheduler.mamba_partial_cache_hit else self._block
        self._lookahead = versions.hash_lookahead(scheduler)
        self._images_stay_whole = scheduler.scheduler_config.disable_chunked_mm_input
        self._needs_whole_blocks = needs_whole_blocks
        # Under speculation a step ends anywhere, and a state lies wherever the last accepted draft left it.
        self._saves_in_reply = self.unit < self._block and not scheduler.num_spec_tokens
        self.reply_stride = math.lcm(_NEAR, self.unit) if self._saves_in_reply else self._block
        self._stops: dict[str, _Stops] = {}
        self._seen = SeenPrompts()
        if self.unit < self._block:  # as vLLM's flag does, which 0.32 heeds only beside a drafter
            scheduler.mamba_shared_prefix_checkpoint = True
            for manager in self._recurrent:
                manager.shared_prefix_checkpoint = True

    def __bool__(self) -> bool:
        return bool(self._stops)

    def add(self, request: Any, hints: Hints) -> list[int]:
        """Returns its checkpoints. The self-test has them on any model, to cut a cold run like a warm one."""
        if hints.leaves_no_cache or not (self._cache.has_states or (hints.is_probe and hints.checkpoints)):
            return []
        checkpoints = {self.floor(request, tokens) for tokens in hints.checkpoints}
        shared = self.floor(request, self._seen.add(request.block_hashes) * self._pool.hash_block_size)
        is_next_turn = hints.continues and shared + _NEAR >= hints.history_tokens
        if not (is_next_turn or any(0 <= shared - one <= _NEAR for one in (0, *checkpoints))):
            checkpoints.add(shared)
        ends = checkpoints | {self.floor(request, tokens) for tokens, _ in hints.breakpoints}
        if self._needs_whole_blocks:
            ends |= {end - end % self._block for end in ends}
        stops = self._stops[request.request_id] = _Stops(hints, sorted(ends), sorted(checkpoints - {0}))
        return stops.checkpoints

    def remove(self, request: Any) -> None:
        if self._stops.pop(request.request_id, None):
            self._leases.release((self, request.request_id))

    def started(self, request: Any) -> None:
        if stops := self._stops.get(request.request_id):
            stops.preemptions = request.num_preemptions

    def floor(self, request: Any, tokens: int) -> int:
        """The last place up to `tokens` where there can be a state."""
        tokens = max(min(tokens - self._lookahead, request.num_prompt_tokens - 1), 0)
        tokens -= tokens % self.unit
        for image in reversed(request.mm_features) if self._images_stay_whole else ():
            if 0 < tokens - (start := image.mm_position.offset) < image.mm_position.length:
                tokens = start - start % self.unit
        return int(tokens)

    def blocks_ahead(self, request: Any, cached: int) -> int:
        """For the recurrent states that it is yet to leave, which vLLM doesn't reckon with."""
        if not (stops := self._stops.get(request.request_id)):
            return 0
        states = sum(tokens > cached for tokens in stops.checkpoints) + stops.hints.may_return
        return states * len(self._recurrent)

    def chunk(self, request: Any, start: int, tokens: int) -> int:
        """Of the `tokens` that a step could compute from `start`, those up to the next stop."""
        if not (stops := self._stops.get(request.request_id)):
            return tokens
        if start >= request.num_prompt_tokens:
            if stops.hints.may_return and not self._recurrent:  # a tier stores the window before it
                request.shared_prefix_boundary = ((start + tokens) // self._block + 1) * self._block
            return tokens
        if (found := request.shared_prefix_boundary) > start and found not in stops.chunk_ends:
            insort(stops.chunk_ends, self.floor(request, found + self._lookahead))  # vLLM's own
        if end := next((end for end in stops.chunk_ends if end > start), 0):
            request.shared_prefix_boundary = end
        return min(tokens, end - start) if end else tokens

    def retain(self, request: Any, start: int) -> None:
        """Call it before vLLM caches the request's blocks from `start` on. A reply may end at any."""
        stops = self._stops.get(request.request_id)
        is_reply = stops and start >= request.num_prompt_tokens and stops.hints.may_return
        self._coordinator.retention_interval = None if is_reply else self._interval

    def save_reply(self, request: Any) -> None:
        """Before a running request gets its blocks. vLLM copies a state that has a hash, and goes on."""
        name, tokens = request.request_id, request.num_computed_tokens
        if not self._saves_in_reply or (tokens % self.reply_stride and tokens % self._block):
            return
        stops, known = self._stops.get(name), len(request.block_hashes) * self.unit
        if not (
            stops and stops.hints.may_return and max(request.num_prompt_tokens, stops.reply) < tokens <= known
        ):
            return
        if stops.reply:  # with no hash, its blocks are the next to be used
            self._pool.evict_blocks({block.block_id for block in self._state_at(request, stops.reply)})
            stops.reply = 0
            self._pin(request, stops)
        if tokens % self._block:
            if self._cache.free() < len(self._recurrent):
                return
            for manager in self._recurrent:
                manager._partial_hit_reqs[name] = tokens // self._block, self._name(manager, request, tokens)
        stops.reply = tokens

    def keep(self, request: Any, computed: int) -> None:
        """After a step: makes the states that it has passed reusable, and pins them while it runs."""
        stops = self._stops.get(request.request_id)
        if not (stops and stops.preemptions == request.num_preemptions):
            return
        before, stops.computed = stops.computed, computed
        is_new = before < request.num_prompt_tokens or before <= stops.reply
        if is_new or before // self._block < computed // self._block or request.is_finished():
            # A block loses the hashes of its beginnings when it gets a longer one.
            for tokens in (stops.reply, *reversed(stops.chunk_ends)):
                if 0 < tokens <= computed and tokens % self._block:
                    for manager in self._cache.full_attention:
                        self._name(manager, request, tokens)
        if is_new:
            self._pin(request, stops)

    def _pin(self, request: Any, stops: _Stops) -> None:
        """A state is in the request's own block until it has gone past it."""
        passed = (tokens for tokens in (*stops.checkpoints, stops.reply) if 0 < tokens < stops.computed)
        blocks = [block for tokens in passed for block in self._cache.state(request, tokens)]
        lease = Lease(stops.hints.tenant, blocks, LeasePriority.CLAIMED, math.inf)
        self._leases.grant((self, request.request_id), lease)

    def _name(self, manager: Any, request: Any, tokens: int) -> Any:
        """Gives the block in which `tokens` end their hash."""
        block = manager.req_to_blocks[request.request_id][(tokens - 1) // manager.block_size]
        self._pool.cache_partial_block(request, block, tokens, manager.kv_cache_group_id, manager.block_size)
        return block

    def _state_at(self, request: Any, tokens: int) -> list[Any]:
        groups = [manager.kv_cache_group_id for manager in self._recurrent]
        return self._pool.get_cached_block(request.block_hashes[tokens // self.unit - 1], groups) or []
