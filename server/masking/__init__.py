"""What may be called now, as a grammar. No vLLM, no HTTP."""
