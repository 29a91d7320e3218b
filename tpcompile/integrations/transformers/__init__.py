"""Hugging Face's transformers: `generate()`, the KV cache, checkpoints, styles and ops."""
