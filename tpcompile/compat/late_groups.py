"""Process groups that have their name before they exist."""

import datetime
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _register_process_group, _unregister_process_group
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch.distributed import distributed_c10d as c10d

from .groups import timeout_of


def mesh_groups() -> list[dist.ProcessGroup]:
    """This rank's groups that a DeviceMesh has made, oldest first."""
    return [group for group in c10d._world.pg_names if group.group_desc.startswith("mesh_")]


def placeholder_group(name: str, ranks: Sequence[int]) -> dist.ProcessGroup:
    """Has `name`, a rank and a size. It cannot communicate, and is in no list of groups."""
    group = dist.ProcessGroup(dist.HashStore(), ranks.index(dist.get_rank()), len(ranks))
    _register_process_group(c10d.GroupName(name), group)
    return group


def open_group(name: str, ranks: Sequence[int], device: torch.device) -> None:
    """Replaces the placeholder. Unlike `new_group`, it leaves the names of later groups as they would be."""
    world = c10d._get_default_group()
    backend, store = c10d._world.pg_map[world]
    _unregister_process_group(c10d.GroupName(name))
    group, _ = c10d._new_process_group_helper(
        len(ranks),
        ranks.index(dist.get_rank()),
        list(ranks),
        backend,
        store,
        c10d.GroupName(name),
        timeout=datetime.timedelta(seconds=timeout_of(world, device)()),
        device_id=world.bound_device_id,
    )
    c10d._world.pg_group_ranks[group] = {rank: i for i, rank in enumerate(ranks)}
