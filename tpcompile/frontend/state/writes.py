"""Lets initialisation code that was written for one device write to shards.

DTensor alone would draw the same random numbers for every shard on a CPU, and lose a write such as
`weight[3].zero_()`. Here each write is made to a whole copy, of which every rank then keeps its part.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from ...torch_internals import aten, tree_leaves, tree_map_only
from ...torch_internals.dtensor_ops import handle_dtensors
from ...torch_internals.late_groups import is_fake
from .wholes import from_first_rank, gathered, keep_own_part, local_part

_ASSIGNMENTS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ipow__")
_KEEP_VALUES = ("requires_grad_", "detach_", "share_memory_")
_READ_NOTHING = ("normal_", "uniform_", "kaiming_uniform_", "constant_", "zero_", "fill_", "copy_")
# DTensor answers these with a copy where they cross a split dimension, or with equal random shards.
_NEED_THE_WHOLE = (
    *("__getitem__", "select", "narrow", "chunk", "split", "tensor_split", "unbind", "diagonal"),
    *("view", "view_as", "reshape", "flatten", "unflatten", "new_empty", "rand_like", "randn_like"),
)


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    name = getattr(func, "__name__", "")
    in_place = name.endswith("_") and not name.endswith("__") and name not in _KEEP_VALUES
    writes = in_place or name in _ASSIGNMENTS or _sets_data(func)
    target = next(iter((*args, *kwargs.values())), None) if writes else kwargs.get("out")
    return target if isinstance(target, torch.Tensor) else None


def _sets_data(func: Any) -> bool:
    return func == torch.Tensor.data.__set__  # type: ignore[attr-defined]


class WholeWrites(TorchFunctionMode):
    """The shards end up with the values that the mesh's first rank would have made on one device."""

    def __init__(self, spared: Iterable[torch.Tensor] = ()) -> None:
        """Writes to the `spared` tensors are skipped."""
        super().__init__()
        self._spared = {_storage(t) for t in spared}
        self._copies: dict[StorageWeakRef, DTensor] = {}  # whole copies, and what each stands for

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (target := written_by(func, args, kwargs)) is not None and not target.is_meta:
            return self._write(target, func, args, kwargs)
        if getattr(func, "__name__", "") in _NEED_THE_WHOLE and args and isinstance(args[0], DTensor):
            whole = gathered(args[0])
            self._copies[_storage(whole)] = args[0]
            args, kwargs = tree_map_only(DTensor, gathered, ((whole, *args[1:]), kwargs))
        return func(*args, **kwargs)

    @torch.no_grad()
    def _write(self, target: torch.Tensor, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        stored = self._copies.get(_storage(target), target)
        if _storage(stored) in self._spared:
            return None if _sets_data(func) else target
        if not isinstance(stored, DTensor):
            return func(*args, **kwargs)
        if _sets_data(func):
            if isinstance(args[1], DTensor):
                return func(*args)
            func = torch.Tensor.copy_
        if stored is not target:  # a view of a copy, which later writes may have outdated
            whole = target.new_empty(0).set_(target.untyped_storage()).view(stored.shape)
            whole.copy_(gathered(stored))
        elif func.__name__ in _READ_NOTHING and sum(x is target for x in tree_leaves((args, kwargs))) == 1:
            whole = torch.empty(stored.shape, dtype=stored.dtype, device=stored.device)
        else:
            whole = gathered(stored)
        args, kwargs = tree_map_only(DTensor, lambda x: whole if x is target else gathered(x), (args, kwargs))
        result = func(*args, **kwargs)
        keep_own_part(stored, from_first_rank(whole, stored.device_mesh))
        return None if result is None else target


def draw_whole_tensors() -> None:
    """For a bare `nn.init` call. DTensor offsets each shard's random numbers only on GPUs."""
    for op in (aten.normal_.default, aten.uniform_.default):
        handle_dtensors(op, _draw)


def _draw(op: Any, args: Any, kwargs: dict[str, Any]) -> DTensor:
    target, *others = args
    local = local_part(target)
    if not local.is_meta and not is_fake(local):
        whole = op(local.new_empty(target.shape), *others, **kwargs)
        keep_own_part(target, from_first_rank(whole, target.device_mesh))
    else:
        op(local, *others, **kwargs)
    return target


def _storage(t: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(local_part(t).untyped_storage())
