from tpcompile_kernels.projection.reference import rotate_some  # noqa: F401
