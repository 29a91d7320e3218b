"""Prepares attention for context parallelism, while the graph is still one device's."""
