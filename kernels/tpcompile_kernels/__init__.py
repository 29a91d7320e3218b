"""Triton kernels for one rank's share of a Transformer, as `torch.ops.tpcompile_kernels` ops.

Importing a family (`attention`, `projection`, `mlp`, `experts`, `norm`, `loss`, `collective`) registers its
ops. `tuning` decides by measurement where they pay. Each family has these files beside its kernels:

- `ops.py` makes ops of the launchers, which are the functions that choose tiles and launch kernels.
  Its `*_declines` functions say why an op cannot take some tensors, and add no guard on a dynamic length.
- `reference.py` computes the same in plain PyTorch.
- `workloads.py` describes the uses that are tuned, benchmarked and compiled offline.

A function such as `forward_outputs` allocates a launcher's results. The op's fake and the reference call it
too, so that their strides agree.
"""
