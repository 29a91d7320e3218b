"""DTensors in every placement, for the tests of what enters and leaves compiled code."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from tpcompile.compat import StridedShard

STRIPES = StridedShard(0, split_factor=2)
REDUCTIONS = ("sum", "avg", "max", "min", "product")
ON_A_LINE = [[p] for p in (Shard(0), Shard(1), Shard(2), Replicate(), STRIPES, *map(Partial, REDUCTIONS))]
ON_A_GRID = [
    [STRIPES, Shard(0)],
    [Partial(), Shard(2)],
    [Shard(0), Shard(0)],
    [Shard(2), Shard(1)],
    [Replicate(), Shard(0)],
    [Partial(), Partial()],
]
SHAPE = (7, 1, 5)  # uneven on every dimension, and with an empty shard on one


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(5, 6), nn.Linear(6, 5)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def placed(x, mesh, placements):
    """`x` as a DTensor, of which no rank holds the value where it is partial."""
    local, steps = x, list(zip(placements, mesh.get_coordinate(), strict=True))
    for placement, place in steps[::-1] if STRIPES in placements else steps:  # on a grid, stripes cut last
        if isinstance(placement, Shard | StridedShard):
            stripes = local.chunk(2) if placement == STRIPES and mesh.ndim == 1 else [local]
            dim = placement.dim
            local = torch.cat([x.tensor_split([-(-x.shape[dim] // 2)], dim)[place] for x in stripes], dim)
    for placement, place in steps:
        if placement.is_partial():
            terms = {
                "sum": (local - 1, torch.ones_like(local)),
                "avg": (local - 1, local + 1),
                "max": (torch.where(local > 0, local, local - 1), torch.where(local > 0, local - 1, local)),
                "min": (torch.where(local > 0, local, local + 1), torch.where(local > 0, local + 1, local)),
                "product": (local / 2, torch.full_like(local, 2)),
            }
            local = terms[placement.reduce_op][place]
    return DTensor.from_local(local, mesh, placements, shape=x.shape, stride=x.stride())
