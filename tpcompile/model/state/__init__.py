"""The values of a parallelized model: initialising, loading and saving them, one whole tensor at a time."""
