"""A tensor's metadata, its `.data` and its gradient."""

import functools
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate

from tpcompile.compat import tree_map_only, without_subclass_overrides
from tpcompile.compat.dtensors import (
    fsdp_parameter_of,
    local_tensor,
    rebind,
    spec_of,
    with_subclass_overrides,
)
from tpcompile.compat.placements import has_sections
from tpcompile.errors import ShardingError
from tpcompile.runtime.boundary import check_outside_graphs
from tpcompile.runtime.consistency.compare import digest_exchanges_along
from tpcompile.runtime.context import mesh_context
from tpcompile.runtime.mesh import axes_of

from .base import GlobalTensor, as_global, handles, is_weight, name_of, note_writes, on_dtensor, wrap
from .full_tensor import from_first_rank, full_copy, full_tensor_of, laid_out_as, split_as, splitting_axes
from .views import GlobalView, renewed

# Attributes that have no handler are metadata too.
handles(
    *("size", "dim", "ndimension", "numel", "nelement", "__len__"),
    *("stride", "storage_offset", "element_size"),
    *("is_contiguous", "is_complex", "is_floating_point", "is_signed", "is_conj", "is_neg", "is_inference"),
    *("is_same_size", "is_set_to", "is_shared", "is_pinned", "is_distributed", "_is_view", "_is_zerotensor"),
    *("get_device", "dim_order", "has_names", "result_type", "_has_compatible_shallow_copy_type", "__dir__"),
    *("data_ptr", "const_data_ptr", "storage", "untyped_storage", "storage_type", "__setstate__", "__hash__"),
    *("requires_grad_", "detach_", "retain_grad", "_clear_non_serializable_cached_data"),
)(on_dtensor)


@handles("share_memory_", "record_stream")
def _on_the_shard(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return None if func(local_tensor(args[0]), *args[1:], **kwargs) is None else args[0]


@handles("data", "detach")
def _alias(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    x = args[0] if args else kwargs["input"]
    alias = wrap(func(local_tensor(x)), spec_of(x), type(x))
    if type(x) is GlobalView:
        alias.rows = x.rows
    elif is_weight(x) or name_of(func) == "data":  # writes through `.data` show in no version counter
        alias.is_weight_alias = True
    return alias


@torch.compiler.disable
def adopted(parameter: DTensor, own_ndim: int) -> Any:
    """Gives our class to a parameter that FSDP2 has made. The last `own_ndim` mesh axes are the plan's."""
    mesh_context(parameter.device_mesh).has_foreign_parameters = True
    digest_exchanges_along(
        axes_of(parameter.device_mesh)
    )  # this needs every rank, and a later use may not have them
    added = zip(axes_of(parameter.device_mesh), parameter.placements[:-own_ndim], strict=False)
    if replicas := [axis for axis, placement in added if placement.is_replicate()]:
        # HSDP does not broadcast, so each replica still has its own random weights.
        local_tensor(parameter).detach().copy_(from_first_rank(local_tensor(parameter), replicas))
    return as_global(parameter)


@handles("data=")
def _assign_data(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    x, value = args
    if not isinstance(x, DTensor):
        return func(x, full_copy(value))
    if getattr(x, "is_borrowed", False):
        raise ShardingError(
            "Assigning to this tensor's .data would not reach the KV cache that it was read from. "
            "Assign to layer.keys or layer.values instead."
        )
    if any(getattr(placement, "dim", -1) >= value.ndim for placement in x.placements):
        raise ShardingError(
            f"A tensor that is split as {x.placements} cannot take data of the shape {list(value.shape)}. "
            "Assign a new nn.Parameter, and call parallelize again."
        )
    may_be_fsdps = isinstance(x, nn.Parameter) and mesh_context(x.device_mesh).has_foreign_parameters
    owner = fsdp_parameter_of(x) if may_be_fsdps else None
    if owner is not None and (value.shape, value.dtype) != (x.shape, x.dtype):
        raise ShardingError("FSDP2 has fixed this parameter's shape and type. Change it before fully_shard.")
    new = laid_out_as(full_copy(value) if type(value) is GlobalView else value, x)
    rebind(x, new)
    x.__class__ = GlobalTensor if type(x) is GlobalView else type(x)
    if owner is not None:
        owner.reset_sharded_param()
    return note_writes(x)


@handles("module_load")
def _load(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    x, other = args
    return (other if kwargs.get("assign") else x.copy_(other)).detach()


@handles("grad", "_grad")
def _gradients(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The attribute, or `torch.autograd.grad`."""
    if func.__name__ == "__get__":
        return args[0].grad
    return tree_map_only(DTensor, as_global, _backward(func, args, kwargs))


@handles("grad=", "_grad=")
def _assign_gradient(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    x, gradient = args
    if not isinstance(x, DTensor):
        return func(x, gradient.full_tensor())
    return on_dtensor(func, (x, _as_gradient(gradient, x)), kwargs)


def _as_gradient(value: Any, like: DTensor) -> Any:
    if not isinstance(value, torch.Tensor) or value.shape != like.shape:
        return value  # for PyTorch to refuse, unless it is None
    is_placed = type(value) in (DTensor, GlobalTensor) and value.placements == like.placements  # type: ignore[attr-defined]
    return value if is_placed else laid_out_as(value, like)


@handles("backward")
def _backward(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Starts from plain outputs, or hooks and recomputed code would run with `__torch_function__` off."""
    outputs, *others = args
    outputs = tree_map_only(GlobalTensor, lambda x: x.full_tensor(), outputs)
    given = {key: tree_map_only(DTensor, full_copy, x) for key, x in kwargs.items() if "grad" in key}
    if kwargs.get("inputs") is None and not others:
        return func(outputs, **kwargs | given)
    return on_dtensor(func, (outputs, *others), kwargs | given)


@handles("register_hook", "register_post_accumulate_grad_hook")
def _register_hook(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The hook sees the gradient as a `GlobalTensor`, and may return one in any form."""
    x, hook = args[0], args[1] if len(args) > 1 else kwargs["hook"]

    @functools.wraps(hook)
    def run(gradient: Any) -> Any:
        with with_subclass_overrides():
            changed = hook(gradient := as_global(gradient))
            if gradient is not None and changed is None and has_sections(gradient.placements):
                changed = gradient
            changed = changed if gradient is None else _as_gradient(changed, gradient)
            # Autograd would copy a gradient that the hook has kept, with an op that cannot place sections.
            return (
                changed.clone()
                if isinstance(changed, DTensor) and has_sections(changed.placements)
                else changed
            )

    return on_dtensor(func, (x, run), {})


@handles("redistribute")
def _redistribute(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`full_tensor` calls this too. A rank that calls it alone gets an error, and does not hang."""
    x = renewed(args[0])
    placements = kwargs.get("placements", args[2] if len(args) > 2 else None)
    is_float8 = x.is_floating_point() and x.element_size() == 1  # which gloo does not take
    is_ours = is_float8 or has_sections((*x.placements, *(placements or ())))
    if is_ours and placements and tuple(placements) != x.placements:
        return _through_the_full_tensor(x, placements, kwargs.get("forward_dtype"))
    sends = not x.is_meta and tuple(placements or ()) != x.placements
    with check_outside_graphs(splitting_axes(x) if sends else (), "a call of full_tensor or redistribute"):
        return on_dtensor(func, args, kwargs)


def _through_the_full_tensor(x: DTensor, placements: Any, dtype: torch.dtype | None) -> Any:
    """PyTorch's `redistribute` knows no sections."""
    stored = [Replicate() if placement.is_partial() else placement for placement in placements]
    with without_subclass_overrides():
        new = split_as(full_tensor_of(x).to(dtype or x.dtype), x.device_mesh, stored)
    return new if stored == list(placements) else new.redistribute(placements=placements)
