"""Process groups, their progress and their memory."""

import gc
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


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
