"""Ops that work element by element. Where placements match they run on the shards, and send nothing."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from tpcompile.compat import tags_of
from tpcompile.compat.dtensors import layout_of, local_tensor, shard_of, spec_of
from tpcompile.runtime.boundary import check_outside_graphs
from tpcompile.runtime.mesh import axes_of

from .base import (
    GlobalTensor,
    Handler,
    handles,
    handles_family,
    needs_gradient,
    note_writes,
    shard_for_ops,
    wrap,
)
from .full_tensor import refuse_anothers_shard, widest_mesh
from .gathering import ASSIGNMENTS, OPERATORS, on_full_tensors
from .views import GlobalView

_UNTAGGED = {
    *("zero", "fill", "copy"),
    *("absolute", "multiply", "subtract", "divide", "true_divide", "negative", "clip"),
    *("__invert__", "__neg__", "__abs__", "__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"),
    *(f"__{side}{name}__" for name in OPERATORS for side in ("", "r")),
}
_NOT_IN_EVERY_FORM = ("max", "min", "equal", "frexp")


def is_pointwise(name: str) -> bool:
    tags = tags_of(name)
    is_tagged = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return name in _UNTAGGED or (is_tagged and name not in _NOT_IN_EVERY_FORM)


@handles_family
def _choose(name: str) -> Handler | None:
    if name.startswith("_foreach_") and is_pointwise(name.removeprefix("_foreach_").removesuffix("_")):
        return _update_lists if name.endswith("_") else _map_lists
    if name.endswith("__"):
        return _update if name in ASSIGNMENTS else _map if name in _UNTAGGED else None
    if not is_pointwise(name.removesuffix("_")):
        return None
    return _update if name.endswith("_") else _map


def _shards(operands: Sequence[Any]) -> tuple[list[Any], Any] | None:
    """Each operand's shard, and the lead: an operand with the result's layout. None if layouts differ."""
    shards, lead = list(operands), None
    for i, x in enumerate(operands):
        if type(x) is GlobalTensor or (type(x) is DTensor and _is_usable(x)):
            shard = shards[i] = local_tensor(x)
            if lead is None or (shard.ndim and not local_tensor(lead).ndim):
                lead = x
            elif shard.ndim and layout_of(x) != layout_of(lead):
                return None
        elif isinstance(x, Tensor) and (x.ndim or isinstance(x, DTensor)):
            return None
    return shards, lead


def _is_usable(x: DTensor) -> bool:
    refuse_anothers_shard(x)
    return not any(placement.is_partial() for placement in x.placements)


def _have_tensors(kwargs: dict[str, Any]) -> bool:
    return "inplace" in kwargs or any(isinstance(x, Tensor) for x in kwargs.values())


def _has_plain(operands: Sequence[Any]) -> bool:
    return any(isinstance(x, Tensor) and not isinstance(x, DTensor) for x in operands)


def _record_gradients(operands: Sequence[Any]) -> bool:
    return any(isinstance(x, Tensor) and needs_gradient(x) for x in operands)


def _map(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    found = None if kwargs and _have_tensors(kwargs) else _shards(args)
    if found is None or found[1] is None or (not local_tensor(found[1]).ndim and _has_plain(args)):
        return on_full_tensors(func, args, kwargs)
    shards, spec = found[0], spec_of(found[1])
    if torch.is_grad_enabled() and _record_gradients(args):
        if _record_gradients([x for x in args if isinstance(x, Tensor) and not x.ndim]):
            return on_full_tensors(func, args, kwargs)  # a scalar's gradient is a sum over all shards
        shards = [shard_for_ops(x) if isinstance(x, DTensor) else x for x in args]
    result = func(*shards, **kwargs)
    return result if result is NotImplemented else wrap(result, spec)


@handles("where")
def _where(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return (_map if len(args) == 3 else on_full_tensors)(func, args, kwargs)


def _update(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    found = None if kwargs and _have_tensors(kwargs) else _shards(args)
    if found is None or found[1] is not args[0] or (torch.is_grad_enabled() and _record_gradients(args)):
        return on_full_tensors(func, args, kwargs)
    func(*found[0], **kwargs)
    note_writes(args[0])
    return args[0]


def _is_list(x: Any) -> bool:
    return type(x) in (list, tuple) and len(x) > 0


def _rows(args: Any) -> list[Sequence[Any]]:
    """The operands for each position in a foreach op's lists."""
    return list(zip(*(x if _is_list(x) else [x] * len(args[0]) for x in args), strict=True))


def _list_shards(args: Any) -> tuple[list[Any], Sequence[Any]] | None:
    """As `_shards`, with a lead for each position in the lists. None if layouts differ at any position."""
    if torch.is_grad_enabled() and any(map(_record_gradients, _rows(args))):
        return None
    if found := _usual_list_shards(args):
        return found
    rows = []
    for row in _rows(args):
        own, lead = _shards(row) or (row, None)
        if lead is None and any(isinstance(x, DTensor) for x in row):
            return None
        rows.append((*own, lead))
    *columns, leads = zip(*rows, strict=True)
    shards = [list(column) if _is_list(x) else column[0] for x, column in zip(args, columns, strict=True)]
    return shards, leads


def _usual_list_shards(args: Any) -> tuple[list[Any], Sequence[Any]] | None:
    """The fast path, with no Python for each tensor: each list holds only `GlobalTensor`s or only scalars."""
    shards, layouts = list[Any](), None
    for x in args:
        items = x if _is_list(x) else [x]
        kinds = set(map(type, items))
        if kinds == {GlobalTensor} and items is x:
            own = list(map(layout_of, x))
            if own != (layouts := layouts or own):
                return None
            shards.append(list(map(local_tensor, x)))
        elif kinds <= {int, float, bool, list} or (kinds == {Tensor} and not any(map(Tensor.dim, items))):
            shards.append(x)
        elif kinds == {GlobalTensor} and not x.ndim:
            shards.append(local_tensor(x))
        else:
            return None
    return (shards, args[0]) if shards[0] is not args[0] else None


def _local_keywords(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: shard_of(x) for key, x in kwargs.items()}


def _one_by_one(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """So that only one tensor is gathered at a time."""
    if len(args[0]) == 1:
        return [on_full_tensors(func, args, kwargs)]
    calls = ([[x] if _is_list(of) else x for x, of in zip(row, args, strict=True)] for row in _rows(args))
    return [func(*call, **kwargs) for call in calls]


def _map_lists(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if type(args[0]) not in (list, tuple):
        return on_full_tensors(func, args, kwargs)
    if (found := _list_shards(args)) is None:
        return tuple(result for (result,) in _one_by_one(func, args, kwargs))
    results = zip(func(*found[0], **_local_keywords(kwargs)), found[1], strict=True)
    return tuple([x if lead is None else wrap(x, spec_of(lead)) for x, lead in results])


@handles("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")
def _update_lists(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if (found := _list_shards(args)) is None:
        _one_by_one(func, args, kwargs)
    else:
        func(*found[0], **_local_keywords(kwargs))
        note_writes(*args[0])
    return args[0]


@handles(
    *("to", "cpu", "cuda", "type", "type_as", "float", "double", "half", "bfloat16", "int", "long", "bool"),
    *("clone", "contiguous", "pin_memory", "zeros_like", "ones_like", "empty_like", "full_like"),
)
def _convert(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Of any other tensor among the arguments, only the type and the device matter."""
    if not args or isinstance(x := args[0], GlobalView):
        return on_full_tensors(func, args, kwargs)
    others = map(shard_of, args[1:])
    if not isinstance(x, DTensor):
        return func(x, *others, **kwargs)
    result = func(shard := shard_for_ops(x), *others, **kwargs)
    return x if result is shard else wrap(result, spec_of(x)) if isinstance(result, Tensor) else result


@handles("new", "new_tensor", "new_empty_strided")
def _new(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return func(shard_of(args[0]), *args[1:], **kwargs)


@handles("new_empty", "new_zeros", "new_ones", "new_full")
def _new_of_a_size(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A tensor of the same shape is sharded alike, and any other is plain."""
    x, size, *others = args if len(args) > 1 else (*args, None)
    if isinstance(x, DTensor) and isinstance(size, tuple | list) and tuple(size) == x.shape:
        return wrap(func(local_tensor(x), local_tensor(x).shape, *others, **kwargs), spec_of(x))
    return _new(func, args, kwargs)


@handles("_amp_foreach_non_finite_check_and_unscale_")
def _unscale(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """`GradScaler` skips a step on all ranks if any has an overflow."""
    gradients, found_inf, inverse_scale = args
    func(list(map(shard_of, gradients)), found_inf, inverse_scale)
    if mesh := widest_mesh(gradients):
        with check_outside_graphs(axes_of(mesh), "a check for overflows"):
            flag = found_inf.to(mesh.device_type)
            for number in range(mesh.ndim):
                dist.all_reduce(flag, dist.ReduceOp.MAX, mesh.get_group(number))
            found_inf.copy_(flag)
