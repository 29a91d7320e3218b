"""Process groups, their progress and their memory."""

import datetime
import gc
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _register_process_group, _unregister_process_group
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh


def default_store() -> dist.Store:
    return c10d._get_default_store()


def process_group_named(name: Any) -> dist.ProcessGroup:
    return c10d._resolve_process_group(name)


def timeout_of(group: dist.ProcessGroup, device: torch.device | None = None) -> Callable[[], float]:
    """Reads the present timeout in seconds, on `device` or the group's first. It does not hold the group."""
    options = getattr(group._get_backend(device or group._device_types[0]), "options", None)  # MPI has none
    return lambda: getattr(options, "_timeout", dist.default_pg_timeout).total_seconds()


def collective_counts() -> dict[str, int]:
    """By the name of each group of this rank, how many collectives it has started there."""
    counts = {}
    for group, name in list(c10d._world.pg_names.items()):
        try:
            counts[str(name)] = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
        except RuntimeError:  # this backend does not count
            continue
    return counts


def main_thread_is_in_a_collective() -> bool:
    was_collecting = gc.isenabled()
    gc.disable()  # on Python 3.11, a collection inside the next call can deadlock
    try:
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
    finally:
        if was_collecting:
            gc.enable()
    return frame is not None and frame.f_globals is vars(c10d)


def symmetric_memory() -> Any:
    import torch.distributed._symmetric_memory as module

    return module


def symmetric_workspace(group_name: str) -> torch.Tensor | None:
    """What PyTorch's fused ops work in. It is replaced when they need more."""
    return symmetric_memory()._group_name_to_workspace_tensor.get(group_name)


def join_fake_world(rank: int, size: int) -> None:
    """A process group of any size in one process. Its collectives move nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())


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


def group_names_of(mesh: DeviceMesh) -> list[str]:
    """Of the process group along each axis. A rank outside the mesh has none."""
    return list(getattr(mesh, "_dim_group_names", ()))
