"""A model of CPU offloading, as a connector of vLLM's. Loads queue for one link, beside the steps."""

from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from warmline.benchmarks.traces import BLOCK


class CpuTier(KVConnectorBase_V1):
    """A simulated CPU tier of a fixed size."""

    def __init__(self, tokens: int, seconds_a_token: float, clock: Callable[[], float]) -> None:
        self._size, self._seconds_a_token, self._clock = tokens // BLOCK, seconds_a_token, clock
        self._blocks: OrderedDict[bytes, None] = OrderedDict()  # least recently used first
        self.loads: deque[tuple[float, str]] = deque()  # when each ends, and for which request
        self.loaded_tokens = 0

    def landed(self) -> set[str]:
        names = set()
        while self.loads and self.loads[0][0] <= self._clock():
            names.add(self.loads.popleft()[1])
        return names

    def get_num_new_matched_tokens(self, request: Any, computed: int) -> tuple[int, bool]:
        hashes = request.block_hashes[computed // BLOCK : (request.num_tokens - 1) // BLOCK]
        held = next((at for at, block in enumerate(hashes) if block not in self._blocks), len(hashes))
        return held * BLOCK, held > 0

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int]:
        return (0,)

    def update_state_after_alloc(self, request: Any, blocks: Any, tokens: int) -> None:
        if tokens:
            begins = max(self._clock(), self.loads[-1][0] if self.loads else 0)
            self.loads.append((begins + tokens * self._seconds_a_token, request.request_id))
            self.loaded_tokens += tokens

    def request_finished(self, request: Any, blocks: Any) -> tuple[bool, None]:
        for block in reversed(request.block_hashes):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._size:
            self._blocks.popitem(last=False)
        return False, None

    def build_connector_meta(self, *args: Any) -> None:
        """There is no worker to tell, and nothing for one to do."""

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = build_connector_meta
