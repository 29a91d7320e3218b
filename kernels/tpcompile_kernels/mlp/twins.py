from tpcompile_kernels.mlp.reference import activate, activation_gradients  # noqa: F401
