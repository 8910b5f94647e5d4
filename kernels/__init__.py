"""Grammars as automata over tokens, and the code that masks logits with them. Never imports vLLM."""
