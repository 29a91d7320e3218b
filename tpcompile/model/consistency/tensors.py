"""What the checks between ranks read of a tensor, in compiled and in uncompiled calls."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Placement

from tpcompile.compat import process_group_named
from tpcompile.compat.checks import has_storage
from tpcompile.compat.groups import group_names_of
from tpcompile.runtime.consistency.fingerprints import Fingerprints, Named, fingerprints_of

_PLAIN = (torch.Tensor, nn.Parameter)


def has_values(x: Any) -> bool:
    """Not a fake, a sparse tensor, or one inside `vmap`."""
    return type(x) in _PLAIN and not x.is_meta and has_storage(x) and x.numel() > 0


def fingerprints_of_all(tensors: Iterable[tuple[str, Any]], is_thorough: bool = False) -> list[Fingerprints]:
    return fingerprints_of([Named(name, name, x) for name, x in tensors if has_values(x)], is_thorough)


def ranks_of(group: str) -> frozenset[int]:
    return frozenset(dist.get_process_group_ranks(process_group_named(group)))


def placements_of(x: DTensor) -> dict[frozenset[int], Placement]:
    """By the ranks of each mesh axis."""
    return dict(zip(map(ranks_of, group_names_of(x.device_mesh)), x.placements, strict=False))
