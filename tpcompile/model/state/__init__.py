"""The values of a parallelized model: initialising, loading and saving them, one full tensor at a time."""
