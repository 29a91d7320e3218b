"""What `torch.distributed.checkpoint` takes a shard to be."""

from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset


def shard_shape_in_checkpoints(t: DTensor) -> tuple[int, ...]:
    return tuple(compute_local_shape_and_global_offset(t.shape, t.device_mesh, t.placements)[0])
