"""Reductions of a split tensor to one number. Each rank reduces its shard, and only those numbers travel."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate

from tpcompile.compat.dtensors import foreach_norm, layout_of, local_tensor
from tpcompile.runtime.annotation import Annotation, AxisShard, text_of
from tpcompile.runtime.boundary import check_outside_graphs, from_shards
from tpcompile.runtime.consistency.facts import tensor_text
from tpcompile.runtime.context import group_context
from tpcompile.runtime.mesh import MeshAxis
from tpcompile.runtime.peer import collectives as peer
from tpcompile.runtime.peer.channel import CODES
from tpcompile.shards import accumulator_type, identity

from .base import (
    GlobalTensor,
    handles,
    name_of,
    needs_gradient,
    replicated,
    replicated_spec,
    shard_for_ops,
    wrap,
)
from .full_tensor import is_split, splitting_axes
from .gathering import on_full_tensors


def _from_all_ranks(part: torch.Tensor, axes: list[MeshAxis]) -> torch.Tensor:
    """The ranks' parts, stacked."""
    group = axes[0].group.name
    is_plain = part.is_cpu and ("all_gather", None, part.dtype) in CODES and not part.requires_grad
    if is_plain and len(axes) == 1 and group_context(group).channel:
        # Gloo's latency would be most of a small model's gradient clipping.
        with check_outside_graphs(axes, f"a gather of {tensor_text(part.dtype, part.ndim)}", part.shape):
            return peer.wait_tensor(peer.all_gather_into_tensor(part.unsqueeze(0), len(axes[0].ranks), group))
    sharding = tuple(AxisShard(i, 0) for i in range(len(axes)))
    annotation = Annotation(tuple(axes), sharding, ((0, math.prod(len(axis.ranks) for axis in axes)),))
    sent = part if part.is_meta else part.to(axes[0].device_type)
    return from_shards(sent.unsqueeze(0), text_of(annotation)).to(part.device)


def _is_plainly_split(x: Any) -> bool:
    return type(x) is GlobalTensor and is_split(x) and x.numel() > 0


@handles("sum", "mean", "count_nonzero", "any", "all", "max", "min", "amax", "amin")
def _reduce(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = name_of(func)
    is_extreme = name in ("max", "min", "amax", "amin")
    # The gradient of an extreme is shared between ties, which may lie on several ranks.
    if len(args) != 1 or kwargs or not _is_plainly_split(x := args[0]) or (is_extreme and needs_gradient(x)):
        return on_full_tensors(func, args, kwargs)
    local, axes = shard_for_ops(x), splitting_axes(x)
    if name in ("sum", "mean") and (local.is_floating_point() or local.is_complex()):
        total = _from_all_ranks(local.sum(dtype=accumulator_type(local.dtype)), axes).sum()
        return replicated((total / x.numel() if name == "mean" else total).to(local.dtype), x.device_mesh)
    if is_extreme and not local.numel():
        local = local.new_full((1,), identity("max" if "max" in name else "min", local.dtype))
    parts = _from_all_ranks(func(local), axes)
    return replicated(parts.sum() if name == "count_nonzero" else func(parts), x.device_mesh)


def _order(args: Any, kwargs: dict[str, Any]) -> float | None:
    """The `p` of a norm over all elements. None unless the norm of the shards' norms gives the result."""
    options = dict(kwargs)
    order = args[1] if len(args) > 1 else options.pop("p", options.pop("ord", 2))
    order = 2 if order is None or order == "fro" else order
    is_plain = len(args) in (1, 2) and all(x is None or x is False for x in options.values())
    return order if is_plain and isinstance(order, int | float) and order > 0 else None


def _norms(tensors: Sequence[Any], order: float) -> list[Any]:
    """One collective serves all that are split along the same axes."""
    shards = map(shard_for_ops if torch.is_grad_enabled() else local_tensor, tensors)
    norms = foreach_norm([x if x.numel() else x.sum() for x in shards], order)  # an empty one has no maximum
    batches, results = defaultdict(list), list[Any](norms)
    for i, (placements, _, mesh) in enumerate(map(layout_of, tensors)):
        batches[mesh, *[type(p) is Replicate for p in placements], norms[i].dtype].append(i)
    for places in batches.values():
        first, totals = tensors[places[0]], [norms[i] for i in places]
        if axes := splitting_axes(first):
            totals = list(torch.linalg.vector_norm(_from_all_ranks(torch.stack(totals), axes), order, 0))
        spec = replicated_spec(totals[0], first.device_mesh)
        for i, total in zip(places, totals, strict=True):
            results[i] = wrap(total, spec)
    return results


@handles("norm", "linalg_vector_norm", "linalg_norm")
def _norm(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    order = _order(args, kwargs)
    is_of_a_matrix = name_of(func) == "linalg_norm" and (len(args) > 1 or kwargs)
    if order is None or is_of_a_matrix or not _is_plainly_split(args[0]):
        return on_full_tensors(func, args, kwargs)
    return _norms([args[0]], order)[0]


@handles("_foreach_norm")
def _foreach_norm(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    order = _order(args, kwargs)
    ours = [x for x in args[0] if isinstance(x, DTensor)]
    if order is None or set(map(type, ours)) != {GlobalTensor}:
        return on_full_tensors(func, args, kwargs)
    norms = iter(_norms(ours, order))
    return tuple([next(norms) if isinstance(x, DTensor) else func([x], order)[0] for x in args[0]])


@handles("stack")
def _stack(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Quicker than `on_full_tensors` for the many norms of a model's gradients."""
    tensors: Any = args[0] if len(args) == 1 and not kwargs and not torch.is_grad_enabled() else ()
    if set(map(type, tensors)) == {GlobalTensor} and not any(x.ndim for x in map(local_tensor, tensors)):
        return replicated(func(list(map(local_tensor, tensors))), tensors[0].device_mesh)
    return on_full_tensors(func, args, kwargs)
