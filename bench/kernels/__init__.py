"""`python -m bench kernels`: each kernel beside its peers, or its machine code beside its budget."""
