"""Any op, run on whole tensors. This is right for all ops, and the other modules are shortcuts past it."""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tpcompile.compat import memory_of, tags_of, tree_leaves, tree_map_only, write_count
from tpcompile.compat.dtensors import local_tensor, rebind
from tpcompile.errors import ShardingError
from tpcompile.model.consistency.uncompiled import check_gradient
from tpcompile.runtime.boundary import meeting_outside_graphs
from tpcompile.runtime.mesh import axes_of

from .base import (
    OTHERWISE,
    GlobalTensor,
    handles,
    is_weight,
    name_of,
    needs_gradient,
    note_writes,
    on_dtensor,
    replicated,
    shard_for_ops,
)
from .full_tensor import from_first_rank, is_split, keep_own_part, split_as, whole_of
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
    """A DTensor among a call's arguments, and the plain tensor that stands in for it."""

    def __init__(self, x: DTensor, is_target: bool, is_read: bool, with_gradients: bool) -> None:
        self.x, self._is_target = x, is_target
        self._window = x.window if isinstance(x, GlobalView) else None
        if self._window:
            self._window.renew(before_a_write=is_target)
        self._is_copy = is_split(x) or (is_target and with_gradients)
        if not is_split(x):
            self.whole = shard_for_ops(x).clone() if self._is_copy else shard_for_ops(x)
            self.whole = self.whole.detach() if is_target and not self._is_copy else self.whole
        else:
            records = torch.is_grad_enabled()
            with torch.inference_mode(False), torch.set_grad_enabled(records):  # so that writes are counted
                self.whole = whole_of(x) if is_read else local_tensor(x).new_empty(x.shape)
        self._version, self._memory = write_count(self.whole), memory_of(self.whole)
        self._history = self.whole.grad_fn
        self._geometry = self.whole.shape, self.whole.stride(), self._memory

    def write_back(self, func: Any) -> None:
        x, whole = self.x, self.whole
        if not self._is_target and write_count(whole) == self._version:
            return
        if self._geometry != (whole.shape, whole.stride(), memory_of(whole)):  # as after `t_()`
            if is_weight(x) or self._window or x.requires_grad:
                raise ShardingError(
                    f"{name_of(func)} would change the shape or the memory of a sharded weight in place. "
                    "Assign the new value to its .data instead."
                )
            rebind(x, replicated(whole, x.device_mesh))
        elif whole.grad_fn is not self._history:
            if self._window:
                raise RuntimeError(
                    "A view of a sharded tensor cannot be written in place while gradients are recorded. "
                    "Write under torch.no_grad(), or to a clone."
                )
            on_dtensor(torch.Tensor.copy_, (x, split_as(whole, x.device_mesh, x.placements)), {})
            torch.autograd.graph.increment_version(local_tensor(x))
        elif self._window:
            if self._is_copy:
                local_tensor(x).data.copy_(whole.detach())
            self._window.write_back()
        else:
            keep_own_part(x, from_first_rank(whole, x.device_mesh))
        note_writes(x)

    def view(self, result: torch.Tensor) -> Any:
        """`result` as a view of the operand, or None if it has other memory."""
        if result is self.whole:
            return self.x
        if result.layout != torch.strided or memory_of(result) != self._memory:
            return None
        if self._window is None and is_split(self.x):
            self._window = RowView(self.x, 0, len(self.x), self.whole)
        return _view_through(self._window, result, self.x)


def _view_through(window: RowView | None, memory: torch.Tensor, x: DTensor) -> Any:
    view = replicated(memory, x.device_mesh, GlobalView if window else GlobalTensor)
    vars(view).update({"window": window} if window else {"is_weight_alias": is_weight(x)})
    return view


def gives_plain_results(tensors: list[torch.Tensor]) -> bool:
    """Whether a plain tensor takes part, other than as a scalar beside larger ones."""
    plain = [x.ndim for x in tensors if not isinstance(x, DTensor)]
    return any(plain) or (bool(plain) and not any(x.ndim for x in tensors))


@handles(OTHERWISE, "T", "mT", "H", "mH", "real", "imag")
def on_wholes(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A result is replicated, unless it is a view. Where a plain tensor takes part, it is plain too."""
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    ours = [x for x in tensors if isinstance(x, DTensor)]
    if not ours:
        return on_dtensor(func, args, kwargs)
    name, mesh = name_of(func), ours[0].device_mesh
    if is_plain := gives_plain_results(tensors):
        split_state_after_this_step()
    operands = _operands(func, ours, targets_of(func, args, kwargs), any(map(needs_gradient, tensors)))
    is_random = torch.Tag.nondeterministic_seeded in tags_of(name)
    for operand in operands.values() if is_plain or is_random else ():  # either may differ between ranks
        check_gradient(operand.whole, operand.x, f"a weight in {name}")
    whole_args, whole_kwargs = tree_map_only(DTensor, lambda x: operands[id(x)].whole, (args, kwargs))
    results = func(*whole_args, **whole_kwargs)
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
        with meeting_outside_graphs(axes_of(targeted[0].device_mesh), f"a call of {name}"):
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
        return on_wholes(func, args, kwargs)
    if type(first) is int and -len(x) <= first < len(x):
        rows, first = range(len(x))[first:][:1], 0
    elif type(first) is slice and all(type(n) in (int, type(None)) for n in (first.start, first.stop)):
        rows, first = range(len(x))[first.start : first.stop], slice(None, None, first.step)
    else:
        rows = range(0)
    if not rows or not x.numel():
        return on_wholes(func, args, kwargs)
    window = RowView(x, rows.start, rows.stop)
    return on_wholes(func, (_view_through(window, window.copy, x), (first, *others), *value), kwargs)


@handles("normal_", "uniform_", "kaiming_uniform_", "constant_")
def _initialize(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Those of `nn.init` turn gradients off only once they are inside."""
    with torch.set_grad_enabled(torch.is_grad_enabled() and "tensor" not in kwargs):
        return on_wholes(func, args, kwargs)


@handles("numpy", "__array__")
def _as_array(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    array = on_wholes(func, args, kwargs)
    if is_split(args[0]) or isinstance(args[0], GlobalView):
        array.flags.writeable = False  # a write would not reach the shards
    return array


@handles("view_as", "reshape_as", "expand_as")
def _shaped_like(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    x, other = args[0], args[1] if len(args) > 1 else kwargs["other"]
    return getattr(x, name_of(func).removesuffix("_as"))(other.shape)
