"""Triton kernels for one rank's share of a Transformer, as `torch.ops.tpcompile_kernels` ops.

Importing a family (`attention`, `projection`, `mlp`, `norm`, `loss`, `collective`) registers its ops.
`tuning` decides by measurement where they pay. Each family has these files beside its kernels:

- `ops.py` makes ops of the launchers, which are the functions that choose tiles and launch kernels.
- `outputs.py` allocates the results, for the launchers and as the ops' fakes.
- `reference.py` computes the same in plain PyTorch.
- `workloads.py` describes the uses that are tuned, benchmarked and compiled offline.
"""
