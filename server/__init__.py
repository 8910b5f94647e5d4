"""The front end: protocols, planner, masks, and the way into vLLM."""
