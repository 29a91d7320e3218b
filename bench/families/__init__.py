"""The sweep over the causal language models of transformers."""
