"""`python -m bench kernels`: each kernel beside its baselines, or its machine code beside its budget."""
