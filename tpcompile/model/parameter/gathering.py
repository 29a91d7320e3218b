"""Any op, run on full tensors. This is right for all ops, and the other modules are faster special cases."""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tpcompile.compat import memory_of, tags_of, tree_leaves, tree_map_only, write_count
from tpcompile.compat.dtensors import local_tensor, rebind
from tpcompile.errors import ShardingError
from tpcompile.runtime.boundary import check_outside_graphs
from tpcompile.runtime.mesh import axes_of

from ..consistency.uncompiled import check_gradient
from .base import (
    OTHERWISE,
    GlobalTensor,
    as_global,
    handles,
    is_weight,
    name_of,
    needs_gradient,
    note_writes,
    on_dtensor,
    replicated,
    shard_for_ops,
)
from .full_tensor import copy_own_shard, from_first_rank, full_tensor_of, is_split, split_as
from .optimizers import split_state_after_this_step
from .views import GlobalView, RowView

OPERATORS = (
    *("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow"),
    *("and", "or", "xor", "lshift", "rshift"),
)
ASSIGNMENTS = frozenset(f"__i{name}__" for name in OPERATORS)  # such as `+=`
_KEEP_VALUES = ("requires_grad_", "detach_", "share_memory_")
_RANDOM_LIKE = ("rand_like", "randn_like", "randint_like")
_IGNORE_THE_VALUES = (
    *("normal_", "uniform_", "kaiming_uniform_", "constant_", "random_", "zero_", "fill_", "copy_"),
    *_RANDOM_LIKE,
)


def targets_of(func: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that a call writes, as far as its name tells."""
    name = name_of(func)
    in_place = name.endswith("_") and not name.endswith("__") and name not in _KEEP_VALUES
    if name.startswith("_fused_") or str(getattr(func, "__module__", "")).startswith("torch.distributed"):
        written: Any = (args, kwargs)
    elif in_place or name in ASSIGNMENTS or name in ("__setitem__", "data=") or kwargs.get("inplace"):
        written = next(iter((*args, *kwargs.values())), None)
    else:
        written = kwargs.get("out")
    return [x for x in tree_leaves(written) if isinstance(x, torch.Tensor)]


class _Operand:
    """A DTensor among a call's arguments, and the plain tensor that the call gets in its place."""

    def __init__(self, x: DTensor, is_target: bool, is_read: bool, with_gradients: bool) -> None:
        self.x, self._is_target = x, is_target
        self._rows = x.rows if isinstance(x, GlobalView) else None
        if self._rows:
            self._rows.renew(before_a_write=is_target)
        self._is_copy = is_split(x) or (is_target and with_gradients)
        if not is_split(x):
            self.full = shard_for_ops(x).clone() if self._is_copy else shard_for_ops(x)
            self.full = self.full.detach() if is_target and not self._is_copy else self.full
        else:
            records = torch.is_grad_enabled()
            with torch.inference_mode(False), torch.set_grad_enabled(records):  # so that writes are counted
                self.full = full_tensor_of(x) if is_read else local_tensor(x).new_empty(x.shape)
        self._version, self._memory = write_count(self.full), memory_of(self.full)
        self._history = self.full.grad_fn
        self._geometry = self.full.shape, self.full.stride(), self._memory

    def write_back(self, func: Any) -> None:
        x, full = self.x, self.full
        if not self._is_target and write_count(full) == self._version:
            return
        if self._geometry != (full.shape, full.stride(), memory_of(full)):  # as after `t_()`
            if is_weight(x) or self._rows or x.requires_grad:
                raise ShardingError(
                    f"{name_of(func)} would change the shape or the memory of a sharded weight in place. "
                    "Assign the new value to its .data instead."
                )
            rebind(x, replicated(full, x.device_mesh))
        elif full.grad_fn is not self._history:
            if self._rows:
                raise RuntimeError(
                    "A view of a sharded tensor cannot be written in place while gradients are recorded. "
                    "Write under torch.no_grad(), or to a clone."
                )
            on_dtensor(torch.Tensor.copy_, (x, split_as(full, x.device_mesh, x.placements)), {})
            torch.autograd.graph.increment_version(local_tensor(x))
        elif self._rows:
            if self._is_copy:
                local_tensor(x).data.copy_(full.detach())
            self._rows.write_back()
        else:
            copy_own_shard(x, from_first_rank(full, x.device_mesh))
        note_writes(x)

    def view(self, result: torch.Tensor) -> Any:
        """`result` as a view of the operand, or None if it has other memory."""
        if result is self.full:
            return self.x
        if result.layout != torch.strided or memory_of(result) != self._memory:
            return None
        if self._rows is None and is_split(self.x):
            self._rows = RowView(self.x, 0, len(self.x), self.full)
        return _view_through(self._rows, result, self.x)


def _view_through(rows: RowView | None, memory: torch.Tensor, x: DTensor) -> Any:
    view = replicated(memory, x.device_mesh, GlobalView if rows else GlobalTensor)
    vars(view).update({"rows": rows} if rows else {"is_weight_alias": is_weight(x)})
    return view


def gives_plain_results(tensors: list[torch.Tensor]) -> bool:
    """Whether a plain tensor takes part, other than as a scalar beside larger ones."""
    plain = [x.ndim for x in tensors if not isinstance(x, DTensor)]
    return any(plain) or (bool(plain) and not any(x.ndim for x in tensors))


@handles(OTHERWISE, "T", "mT", "H", "mH", "real", "imag")
def on_full_tensors(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Gathers the operands, runs the op, and copies what it wrote back to the shards.

    For a [4, 2] weight on two ranks, `w.tril_()` gathers 4 rows, changes them, and each rank keeps its 2.
    `w.cumsum(0)` gives a replicated result, `w.view(-1)` a `GlobalView`, and `w @ plain` a plain tensor.
    """
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    ours = [x for x in tensors if isinstance(x, DTensor)]
    if not ours:
        return on_dtensor(func, args, kwargs)
    name, mesh = name_of(func), ours[0].device_mesh
    is_plain = gives_plain_results(tensors)
    if is_plain or len({x.placements for x in ours if is_split(x)}) > 1:
        split_state_after_this_step()
    operands = _operands(func, ours, targets_of(func, args, kwargs), any(map(needs_gradient, tensors)))
    is_random = torch.Tag.nondeterministic_seeded in tags_of(name)
    for operand in operands.values() if is_plain or is_random else ():  # either may differ between ranks
        check_gradient(operand.full, operand.x, f"a weight in {name}")
    full_args, full_kwargs = tree_map_only(DTensor, lambda x: operands[id(x)].full, (args, kwargs))
    results = func(*full_args, **full_kwargs)
    for operand in operands.values():
        operand.write_back(func)

    def placed(result: torch.Tensor) -> Any:
        if any(result is x for x in tensors):
            return result
        for operand in operands.values():
            if (view := operand.view(result)) is not None:
                return view
        if is_random and not is_plain:
            return _drawn(result, mesh, ours[0] if name in _RANDOM_LIKE else None)
        return result if is_plain or result.layout != torch.strided else replicated(result, mesh)

    return tree_map_only(torch.Tensor, placed, results)


def _operands(
    func: Any, ours: list[DTensor], targets: list[torch.Tensor], with_gradients: bool
) -> dict[int, _Operand]:
    written, name = {id(x) for x in targets}, name_of(func)
    if targeted := [x for x in ours if id(x) in written and not x.is_meta]:
        with check_outside_graphs(axes_of(targeted[0].device_mesh), f"a call of {name}"):
            pass  # so that a rank that came alone has changed nothing
    is_ignored = name in _IGNORE_THE_VALUES and (name in _RANDOM_LIKE or id(ours[0]) in written)
    read = {id(x) for x in (ours[1:] if is_ignored and not with_gradients else ours)}
    unique = {id(x): x for x in ours}
    return {key: _Operand(x, key in written, key in read, with_gradients) for key, x in unique.items()}


def _drawn(result: torch.Tensor, mesh: DeviceMesh, like: DTensor | None) -> Any:
    """Every rank has drawn, so generators that agree stay in step. All take the first rank's draw."""
    result.data.copy_(from_first_rank(result, mesh))
    return replicated(result, mesh) if like is None else split_as(result, mesh, like.placements)


@handles("__getitem__", "__setitem__")
def _on_rows(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`weight[3]` and `weight[-2:] = x` gather only those rows."""
    x, index, *value = args
    first, *others = index if type(index) is tuple and index else (index,)
    if type(x) is not GlobalTensor or not is_split(x) or needs_gradient(x):
        return on_full_tensors(func, args, kwargs)
    if type(first) is int and -len(x) <= first < len(x):
        wanted, first = range(len(x))[first:][:1], 0
    elif type(first) is slice and all(type(n) in (int, type(None)) for n in (first.start, first.stop)):
        wanted, first = range(len(x))[first.start : first.stop], slice(None, None, first.step)
    else:
        wanted = range(0)
    if not wanted or not x.numel():
        return on_full_tensors(func, args, kwargs)
    rows = RowView(x, wanted.start, wanted.stop)
    return on_full_tensors(func, (_view_through(rows, rows.copy, x), (first, *others), *value), kwargs)


@handles("normal_", "uniform_", "kaiming_uniform_", "constant_")
def _initialize(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Those of `nn.init` turn gradients off only once they are inside."""
    with torch.set_grad_enabled(torch.is_grad_enabled() and "tensor" not in kwargs):
        return on_full_tensors(func, args, kwargs)


@handles("numpy", "__array__")
def _as_array(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    array = on_full_tensors(func, args, kwargs)
    if is_split(args[0]) or isinstance(args[0], GlobalView):
        array.flags.writeable = False  # a write would not reach the shards
    return array


@handles("view_as", "reshape_as", "expand_as")
def _shaped_like(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    x, other = args[0], args[1] if len(args) > 1 else kwargs["other"]
    if other is x and type(x) is GlobalTensor and needs_gradient(x):
        # Torch finds a leaf's accumulator as the node behind this view, as zero-bubble schedules do.
        view = as_global(on_dtensor(torch.ops.aten.alias.default, (x,), {}))
        view.is_weight_alias = is_weight(x)
        return view
    return getattr(x, name_of(func).removesuffix("_as"))(other.shape)
