"""`mark_sharding`, `shard`, and reading a DTensor as its full tensor.

Dynamo traces these functions. What it cannot trace is in constant functions that return plain values.
"""

import json
import operator
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from tpcompile.compat import real_object
from tpcompile.compat.placements import has_sections
from tpcompile.errors import ShardingError
from tpcompile.runtime.annotation import (
    Annotation,
    TensorKind,
    annotation_of,
    is_refusal,
    refusal,
    roles_from,
    shards_text,
    text_of,
)
from tpcompile.runtime.boundary import MARK, from_shards, to_shards
from tpcompile.runtime.mesh import axes_of, refuse_reordered_ranks

from .specs import SPLITS, Spec, placements_from_shards, shards_from_placements, shards_from_spec

MARK_ATTRIBUTE = "_tpcompile_mark"


def mark_sharding(t: torch.Tensor, mesh: DeviceMesh, spec: Spec) -> torch.Tensor:
    """Returns `t`, and says where it and its gradient live. The value never changes.

    `spec` has one entry per dimension: None, an axis name or index, or a tuple of them, major first.
    Inside compiled code, later uses of `t` read this layout. Outside, the mark is recorded on `t` for
    `parallelize`, and for compiled code that takes `t` as an input.
    """
    text = _describe_mark(mesh, _pinned(spec), _facts(t))
    if torch.compiler.is_dynamo_compiling():
        MARK(torch.empty(0) if _is_refusal(text) else t, text)
    else:
        record_mark(t, text)
    return t


def record_mark(t: torch.Tensor, text: str) -> None:
    new, old = annotation_of(text), recorded_mark(t)
    if old is not None and old != new and isinstance(t, torch.nn.Parameter):
        raise ShardingError(
            f"A parameter of shape {tuple(t.shape)} is marked twice, as {_summary(old)} and as "
            f"{_summary(new)}. Keep one mark."
        )
    setattr(t, MARK_ATTRIBUTE, text)


def recorded_mark(t: torch.Tensor) -> Annotation | None:
    text = getattr(t, MARK_ATTRIBUTE, None)
    return None if text is None else annotation_of(text)


def _summary(mark: Annotation) -> str:
    return repr(shards_text(mark.shards, mark.mesh))


def shard(t: torch.Tensor, mesh: DeviceMesh, spec: Spec) -> DTensor:
    """`t`, which is equal on all ranks, as a DTensor of which each rank keeps its part."""
    if isinstance(t, DTensor):
        t = read_full(t, "value")
    text = _describe_mark(mesh, _pinned(spec), _facts(t), True)
    if _is_refusal(text):
        MARK(torch.empty(0), text)
        return t  # type: ignore[return-value]  # the mark raises when it runs
    placements = _placements(text)
    local = to_shards(t, _describe_shards(mesh, placements, t.ndim, _sharded_sizes(t, placements), "value"))
    stride = t.new_empty(t.shape, device="meta").stride()
    return DTensor.from_local(local, mesh, placements, run_check=False, shape=t.shape, stride=stride)


def read_full(t: DTensor, kind: TensorKind, roles: str = "{}") -> torch.Tensor:
    """The plain tensor that `t` stands for. In compiled code this moves nothing.

    `roles` are `Roles.keywords()` as JSON, for which Dynamo needs a single guard.
    """
    if any(placement.is_partial() for placement in t.placements):
        t = t.redistribute(placements=[Replicate() if p.is_partial() else p for p in t.placements])
    sizes = _sharded_sizes(t, t.placements)
    is_ragged = any(dim > 0 and size % t.device_mesh.size() for dim, size in sizes)
    local = own_shard(t) if is_ragged or _has_sections(t.placements) else t.to_local()
    text = _describe_shards(t.device_mesh, t.placements, t.ndim, sizes, kind, roles)
    if sizes:
        return from_shards(local, text)
    if torch.compiler.is_dynamo_compiling():
        MARK(local, text, False)  # tells the compiler which ranks run this graph together
    return local


def write_full(t: DTensor, full: torch.Tensor, kind: TensorKind) -> None:
    """`t.copy_(full)` with no gradient, where `full` is the same on all ranks. Nothing is sent."""
    sizes = _sharded_sizes(t, t.placements)
    text = _describe_shards(t.device_mesh, t.placements, t.ndim, sizes, kind)
    with torch.no_grad():
        t.to_local().copy_(to_shards(full, text) if sizes else full)


class _ToLocal(torch.autograd.Function):
    """`to_local` in torch 2.11 gives an uneven gradient wrong strides, and autograd then gathers it."""

    @staticmethod
    def forward(ctx: Any, t: DTensor) -> torch.Tensor:
        ctx.like = t.device_mesh, t.placements, t.shape, t.stride()
        return t.to_local().view_as(t.to_local())

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> DTensor:
        mesh, placements, shape, stride = ctx.like
        return DTensor.from_local(grad, mesh, placements, run_check=False, shape=shape, stride=stride)


@torch.compiler.allow_in_graph
def own_shard(t: DTensor) -> torch.Tensor:
    return _ToLocal.apply(t)


def _sharded_sizes(t: torch.Tensor, placements: Any) -> tuple[tuple[int, int], ...]:
    """Pins the lengths that a DTensor shards, because each rank's share depends on them."""
    dims = [operator.index(p.dim) % t.ndim for p in placements if isinstance(p, SPLITS)]
    return tuple((dim, operator.index(t.shape[dim])) for dim in dims)


def _pinned(spec: Any, levels: int = 2) -> Any:
    """Makes the ints in `spec` constants. Dynamo turns one that changes between calls into a symbol."""
    if levels and isinstance(spec, (tuple, list)):
        return tuple(_pinned(entry, levels - 1) for entry in spec)
    return operator.index(spec) if isinstance(spec, int) and not isinstance(spec, bool) else spec


def _facts(t: Any) -> tuple[Any, ...]:
    """As constants: why `t` cannot be marked, its number of dimensions, and whether it is a parameter."""
    if not isinstance(t, torch.Tensor):
        return (f"a {type(t).__name__}", 0, False)
    problem = "a DTensor, which has its placements already" if isinstance(t, DTensor) else None
    return (problem, t.ndim, isinstance(t, torch.nn.Parameter))


def kind_of(t: torch.Tensor) -> TensorKind:
    """The kind that a mark on `t` gives it."""
    return _kind(_facts(t))


def _kind(facts: tuple[Any, ...]) -> TensorKind:
    problem, _, is_weight = facts
    if problem:
        raise ShardingError(f"Cannot annotate {problem}. Pass a plain tensor.")
    return "weight" if is_weight else "value"


@torch.compiler.assume_constant_result
def _describe_mark(mesh: DeviceMesh, spec: Spec, facts: tuple[Any, ...], makes_dtensor: bool = False) -> str:
    try:
        kind, axes = _kind(facts), axes_of(real_object(mesh))
        refuse_reordered_ranks(axes if makes_dtensor else ())
        return text_of(Annotation(axes, shards_from_spec(spec, axes, facts[1]), kind=kind))
    except ShardingError as error:
        return refusal(error)


@torch.compiler.assume_constant_result
def _is_refusal(text: str) -> bool:
    return is_refusal(text)


@torch.compiler.assume_constant_result
def _has_sections(placements: Any) -> bool:
    """Of columns. Those of rows leave the strides as they are."""
    return has_sections([placement for placement in placements if getattr(placement, "dim", 0)])


@torch.compiler.assume_constant_result
def _placements(text: str) -> Any:
    annotation = annotation_of(text)
    return placements_from_shards(annotation.shards, annotation.mesh)


@torch.compiler.assume_constant_result
def _describe_shards(
    mesh: DeviceMesh, placements: Any, ndim: int, sizes: Any, kind: TensorKind, roles: str = "{}"
) -> str:
    axes = axes_of(real_object(mesh))
    sharding = shards_from_placements(placements, axes, ndim)
    return text_of(Annotation(axes, sharding, tuple(sorted(set(sizes))), kind, roles_from(json.loads(roles))))
