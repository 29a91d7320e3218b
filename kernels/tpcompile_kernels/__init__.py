"""Triton kernels for one rank's attention and MLP shards, as `torch.ops.tpcompile_kernels` ops.

Importing `tpcompile_kernels.attention` or `tpcompile_kernels.mlp` registers that family's ops.
"""
