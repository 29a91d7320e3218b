"""Triton kernels for one rank's share of a Transformer, as `torch.ops.tpcompile_kernels` ops.

Importing a family (`attention`, `projection`, `mlp`, `norm`, `loss`, `collective`) registers its ops.
`tuning` decides by measurement where they pay.
"""
