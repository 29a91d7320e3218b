"""A parallelized model: its parameters' type, its modules, and its state."""
