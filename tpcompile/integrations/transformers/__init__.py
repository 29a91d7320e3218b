"""Hugging Face's transformers: `generate()`, the KV cache, checkpoints, recomputation, styles and ops."""
