"""The front end: protocols, planner, masks, and the way into vLLM."""

import warmline.kernels.aliases  # noqa: F401
