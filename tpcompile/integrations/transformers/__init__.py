"""Hugging Face's transformers: `generate()`, the KV cache and checkpoints."""
