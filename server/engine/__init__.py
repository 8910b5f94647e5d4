"""The adapters to vLLM: launcher, plugin and generation."""
