"""Finds out which rewrites do no harm on the served model: `--prefix auto`. No vLLM, no HTTP."""
