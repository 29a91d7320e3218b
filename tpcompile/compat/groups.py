"""Process groups and their memory."""

from collections.abc import Callable
from typing import Any

import torch


def default_store() -> torch.distributed.Store:
    return torch.distributed.distributed_c10d._get_default_store()


def process_group_named(name: Any) -> torch.distributed.ProcessGroup:
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def timeout_of(group: torch.distributed.ProcessGroup, device: torch.device) -> Callable[[], float]:
    """Reads the present timeout of `group` on `device` in seconds, without keeping the group alive."""
    options = getattr(group._get_backend(device), "options", None)  # MPI has none
    return lambda: getattr(options, "_timeout", torch.distributed.default_pg_timeout).total_seconds()


def symmetric_memory() -> Any:
    import torch.distributed._symmetric_memory as module

    return module


def symmetric_workspace(group_name: str) -> torch.Tensor | None:
    """What PyTorch's fused ops work in. It is replaced when they need more."""
    return symmetric_memory()._group_name_to_workspace_tensor.get(group_name)


def join_fake_world(rank: int, size: int) -> None:
    """A process group of any size in one process. Its collectives move nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
