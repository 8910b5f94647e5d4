"""vLLM's CPU worker, without a crash that any client could cause.

After a chunk of a prefill, vLLM rewinds a seeded request's generator with a call that only CUDA's
generators have, and the engine dies. `_sample` and `_bookkeeping_sync` are private in vLLM.
"""

from typing import Any

from vllm.v1.worker.cpu_model_runner import CPUModelRunner
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    """vLLM's CPU worker, with a model runner that survives a seed."""

    def init_device(self) -> None:
        super().init_device()
        if not self.use_v2_model_runner:
            self.model_runner = _Runner(self.vllm_config, self.device)


class _Runner(CPUModelRunner):
    def _sample(self, *args: Any, **kwargs: Any) -> Any:
        generators, discarded = self.input_batch.generators, self.discard_request_mask.np
        before = [
            (generator, generator.get_state()) for row, generator in generators.items() if discarded[row]
        ]
        output = super()._sample(*args, **kwargs)
        for generator, state in before:
            generator.set_state(state)
        return output

    def _bookkeeping_sync(self, *args: Any, **kwargs: Any) -> Any:
        generators, self.input_batch.generators = self.input_batch.generators, {}
        try:
            return super()._bookkeeping_sync(*args, **kwargs)
        finally:
            self.input_batch.generators = generators
