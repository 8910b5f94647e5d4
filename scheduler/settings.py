"""The scheduler's settings.

They reach the engine's process by the environment: vLLM's `additional_config` is part of the key of
its compile cache.
"""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

_VARIABLE = "WARMLINE_SCHEDULER"


@dataclass(frozen=True)
class Settings:
    max_wait_s: float = 300
    breakpoint_share: float = 0.5  # of the pool, split among the tenants that have breakpoints
    headroom: float = 0.03  # of the pool: what a cold request must leave for the warm ones to grow into
    prefill_chunk: int = 256  # tokens of a prefill in one step, while a few warm turns run beside it
    gauges: Path | None = None
    # A logits processor sees only a request's `extra_args`, which clients can set too, so our key is secret.
    device_argument: str = ""

    def to_environment(self) -> None:
        os.environ[_VARIABLE] = json.dumps(asdict(self), default=str)

    @classmethod
    def from_environment(cls) -> "Settings":
        given = json.loads(os.environ.get(_VARIABLE, "{}"))
        return cls(**given | {"gauges": given.get("gauges") and Path(given["gauges"])})
