"""Ops that work element by element. On tensors that lie alike they run on the shards, and send nothing."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from ...runtime.boundary import meeting_outside_graphs
from ...runtime.mesh import axes_of
from ...torch_internals.dtensors import local_tensor, spec_of
from .base import (
    GlobalTensor,
    Handler,
    handles,
    handles_family,
    needs_gradient,
    note_write,
    shard_for_ops,
    wrap,
)
from .gathering import on_wholes, tags_of
from .views import GlobalView
from .wholes import local_part, refuse_anothers_shard, widest_mesh

_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
_UNTAGGED = {
    *(
        "zero",
        "fill",
        "copy",
        "absolute",
        "multiply",
        "subtract",
        "divide",
        "true_divide",
        "negative",
        "clip",
    ),
    *("__invert__", "__neg__", "__abs__", "__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"),
    *(f"__{side}{name}__" for name in _OPERATORS for side in ("", "r")),
}
_NOT_IN_EVERY_FORM = ("max", "min", "equal", "frexp")


def _is_pointwise(name: str) -> bool:
    tags = tags_of(name)
    is_tagged = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return name in _UNTAGGED or (is_tagged and name not in _NOT_IN_EVERY_FORM)


@handles_family
def _choose(name: str) -> Handler | None:
    if name.startswith("_foreach_") and _is_pointwise(name.removeprefix("_foreach_").removesuffix("_")):
        return _update_lists if name.endswith("_") else _map_lists
    if name.endswith("__"):
        is_assignment = name.startswith("__i") and name[3:-2] in _OPERATORS
        return _update if is_assignment else _map if name in _UNTAGGED else None
    if not _is_pointwise(name.removesuffix("_")):
        return None
    return _update if name.endswith("_") else _map


def _shards(operands: Sequence[Any]) -> tuple[list[Any], Any] | None:
    """Each operand's shard, and the spec that they share, if they do. A scalar goes with any spec."""
    shards, spec = list(operands), None
    for i, x in enumerate(operands):
        if type(x) is GlobalTensor or (type(x) is DTensor and _is_usable(x)):
            shards[i], own = local_tensor(x), spec_of(x)
            if spec is None or (own is not spec and not spec.tensor_meta.shape):
                spec = own
            elif own is not spec and own.tensor_meta.shape and not _lie_alike(own, spec):
                return None
        elif isinstance(x, Tensor) and (x.ndim or isinstance(x, DTensor)):
            return None
    return shards, spec


def _lie_alike(a: Any, b: Any) -> bool:
    if a.placements != b.placements or a.tensor_meta.shape != b.tensor_meta.shape:
        return False
    return a.mesh is b.mesh or a.mesh == b.mesh


def _is_usable(x: DTensor) -> bool:
    refuse_anothers_shard(x)
    return not any(placement.is_partial() for placement in x.placements)


def _have_tensors(kwargs: dict[str, Any]) -> bool:
    return "inplace" in kwargs or any(isinstance(x, Tensor) for x in kwargs.values())


def _record_gradients(operands: Sequence[Any]) -> bool:
    return any(isinstance(x, Tensor) and needs_gradient(x) for x in operands)


def _map(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    found = None if kwargs and _have_tensors(kwargs) else _shards(args)
    if found is None or found[1] is None or not found[1].tensor_meta.shape:
        return on_wholes(func, args, kwargs)
    shards, spec = found
    if torch.is_grad_enabled() and _record_gradients(args):
        if _record_gradients([x for x in args if isinstance(x, Tensor) and not x.ndim]):
            return on_wholes(func, args, kwargs)  # a scalar's gradient is a sum over all shards
        shards = [shard_for_ops(x) if isinstance(x, DTensor) else x for x in args]
    result = func(*shards, **kwargs)
    return result if result is NotImplemented else wrap(result, spec)


@handles("where")
def _where(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return (_map if len(args) == 3 else on_wholes)(func, args, kwargs)


def _update(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    found = None if kwargs and _have_tensors(kwargs) else _shards(args)
    if found is None or not _can_write(args[0], found[1]):
        return on_wholes(func, args, kwargs)
    if torch.is_grad_enabled() and _record_gradients(args):
        return on_wholes(func, args, kwargs)
    func(*found[0], **kwargs)
    note_write(args[0])
    return args[0]


def _can_write(target: Any, spec: Any) -> bool:
    return isinstance(target, DTensor) and spec_of(target).tensor_meta.shape == spec.tensor_meta.shape


def _rows(args: Any) -> list[Sequence[Any]]:
    """The operands for each place in a foreach op's lists."""
    count = len(args[0])
    return list(zip(*(x if type(x) in (list, tuple) and x else [x] * count for x in args), strict=True))


def _on_lists(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, list[Any]] | None:
    """The result on the shards and the spec for each place, or None if some operands lie differently."""
    rows, found = _rows(args), []
    if torch.is_grad_enabled() and any(map(_record_gradients, rows)):
        return None
    for row in rows:
        if (each := _shards(row)) is None and any(isinstance(x, DTensor) for x in row):
            return None
        found.append(each or (row, None))
    columns = zip(args, zip(*(shards for shards, _ in found), strict=True), strict=True)
    shards = [list(column) if type(x) in (list, tuple) and x else column[0] for x, column in columns]
    keywords = {key: local_part(x) if isinstance(x, Tensor) else x for key, x in kwargs.items()}
    return func(*shards, **keywords), [spec for _, spec in found]


def _one_by_one(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """So that only one tensor is whole at a time."""
    if len(args[0]) == 1:
        return [on_wholes(func, args, kwargs)]
    are_lists = [type(x) in (list, tuple) and bool(x) for x in args]
    calls = (
        [[x] if is_list else x for x, is_list in zip(row, are_lists, strict=True)] for row in _rows(args)
    )
    return [func(*call, **kwargs) for call in calls]


def _map_lists(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if type(args[0]) not in (list, tuple):
        return on_wholes(func, args, kwargs)
    if (found := _on_lists(func, args, kwargs)) is None:
        return tuple(result for (result,) in _one_by_one(func, args, kwargs))
    return tuple(x if spec is None else wrap(x, spec) for x, spec in zip(*found, strict=True))


@handles("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")
def _update_lists(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if _on_lists(func, args, kwargs) is None:
        _one_by_one(func, args, kwargs)
        return args[0]
    for target in args[0]:
        if isinstance(target, DTensor):
            note_write(target)
    return args[0]


@handles(
    *("to", "cpu", "cuda", "type", "type_as", "float", "double", "half", "bfloat16", "int", "long", "bool"),
    *("clone", "contiguous", "pin_memory", "zeros_like", "ones_like", "empty_like", "full_like"),
)
def _convert(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Of any other tensor among the arguments, only the type and the device matter."""
    if not args or isinstance(x := args[0], GlobalView):
        return on_wholes(func, args, kwargs)
    others = [local_part(other) if isinstance(other, Tensor) else other for other in args[1:]]
    if not isinstance(x, DTensor):
        return func(x, *others, **kwargs)
    result = func(shard := shard_for_ops(x), *others, **kwargs)
    return x if result is shard else wrap(result, spec_of(x)) if isinstance(result, Tensor) else result


@handles("new", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "new_empty_strided")
def _new(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return func(local_part(args[0]), *args[1:], **kwargs)


@handles("_amp_foreach_non_finite_check_and_unscale_")
def _unscale(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """`GradScaler` skips a step on all ranks if any has an overflow."""
    gradients, found_inf, inverse_scale = args
    func(list(map(local_part, gradients)), found_inf, inverse_scale)
    if mesh := widest_mesh(gradients):
        with meeting_outside_graphs(axes_of(mesh), "a check for overflows"):
            flag = found_inf.to(mesh.device_type)
            for number in range(mesh.ndim):
                dist.all_reduce(flag, dist.ReduceOp.MAX, mesh.get_group(number))
            found_inf.copy_(flag)
