"""Turns a request into the tokens that keep most of the cache. No vLLM, no HTTP."""
