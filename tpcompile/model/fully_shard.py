"""Chooses how the `fully_shard` role stores each weight, given how the plan splits it."""

import math
from collections.abc import Sequence

from tpcompile.api.roles import Roles
from tpcompile.runtime.annotation import AxisShard
from tpcompile.runtime.mesh import MeshAxis


def fully_sharded(
    shards: tuple[AxisShard, ...], shape: Sequence[int], mesh: Sequence[MeshAxis], roles: Roles
) -> tuple[AxisShard, ...]:
    """`shards`, and a split along each of the role's axes that they do not use.

    It takes a dimension that the plan leaves whole, so that DTensor needs no `_StridedShard`, and if it can
    one that divides evenly, so that nothing is padded. Only a bias shares its dimension with the plan.
    """
    used = {shard.axis for shard in shards}
    axes = [i for i, axis in enumerate(mesh) if axis.name in roles.fully_shard and i not in used]
    if not axes or 0 in shape:
        return shards

    def divides(dim: int) -> bool:
        splitting = [*axes, *(shard.axis for shard in shards if shard.dim == dim)]
        return shape[dim] % math.prod(len(mesh[i].ranks) for i in splitting) == 0

    free = [dim for dim in range(len(shape)) if all(shard.dim != dim for shard in shards)]
    longest = sorted(free, key=lambda dim: -shape[dim])[:1]
    # PyTorch's checkpoint misplaces the rows of a dimension that two axes split unevenly out of order.
    choices = [*filter(divides, free), *longest, *filter(divides, range(len(shape)))]
    return (*shards, *(AxisShard(axis, choices[0]) for axis in axes)) if choices else shards
