"""The scheduler's settings.

They reach the engine's process by the environment: vLLM's `additional_config` is part of the key of
its compile cache.
"""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

_VARIABLE = "WARMLINE_SCHEDULER"
_COPIED_TO_RAY = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"


@dataclass(frozen=True)
class Settings:
    """The scheduler's settings, which reach the engine's process in its environment."""

    max_wait_s: float | None = None  # else it follows the model's speed
    breakpoint_share: float = 0.5  # of the pool, split among the tenants that have breakpoints
    headroom: float = 0.01  # of the pool: what a cold request must leave for the warm ones to grow into
    prefill_chunk: int | None = None  # tokens of a prefill in a step beside warm turns; else by their time
    gauges: Path | None = None

    def to_environment(self) -> None:
        os.environ[_VARIABLE] = json.dumps(asdict(self), default=str)
        others = os.environ.get(_COPIED_TO_RAY)
        os.environ[_COPIED_TO_RAY] = f"{others},{_VARIABLE}" if others else _VARIABLE

    @classmethod
    def from_environment(cls) -> "Settings":
        given = json.loads(os.environ.get(_VARIABLE, "{}"))
        return cls(**given | {"gauges": given.get("gauges") and Path(given["gauges"])})
