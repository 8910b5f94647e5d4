"""Leases and admission as plain policy, and the adapters that put them into vLLM."""
