"""`python -m bench gpu`: what one GPU says about the kernels."""
