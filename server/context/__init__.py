"""Keeps a long history within a window, and what left the window in a store. No vLLM and no HTTP."""
