"""Turns messages into a model's tokens, and finds each message among them. No vLLM, no HTTP."""
