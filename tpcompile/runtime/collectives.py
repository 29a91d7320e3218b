"""Runs exchanges over a process group, as functional collectives that Inductor understands."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tpcompile.compat import collectives
from tpcompile.layout import Axis, Layout, Reduction, plan_reshard
from tpcompile.shards import Rank, identity, join

from .exchange import Exchange, Resharding, run_step


def indices_in(order: Sequence[int], ranks: Iterable[int]) -> tuple[int, ...]:
    """The index of each of `ranks` in `order`."""
    indices = {rank: i for i, rank in enumerate(order)}
    return tuple(indices[rank] for rank in ranks)


@dataclass(frozen=True)
class Group:
    """The process group along one axis. `indices[i]` is the mesh coordinate of the group's rank `i`."""

    name: str
    indices: tuple[int, ...]

    @property
    def ranks(self) -> list[int]:
        """The group's rank at each mesh coordinate."""
        return sorted(range(len(self.indices)), key=self.indices.__getitem__)

    @property
    def is_reordered(self) -> bool:
        return list(self.indices) != sorted(self.indices)


def reshard(
    x: torch.Tensor, source: Layout, target: Layout, rank: Rank, groups: Mapping[Axis, Group]
) -> torch.Tensor:
    for step in plan_reshard(source, target):
        (x,) = run_together([run_step(x, step, rank)], groups)
    return x


def run_together(steps: Sequence[Resharding], groups: Mapping[Axis, Group]) -> list[torch.Tensor]:
    """Runs steps of one kind, axis and dtype with a single collective between them."""
    results: dict[int, torch.Tensor] = {}
    waiting: dict[int, Exchange] = {}
    for i, step in enumerate(steps):
        try:
            waiting[i] = next(step)
        except StopIteration as done:
            results[i] = done.value
    if exchanges := list(waiting.values()):
        answers = _COLLECTIVES[exchanges[0].kind](exchanges, groups[exchanges[0].axis])
        for i, answer in zip(waiting, answers, strict=True):
            try:
                steps[i].send(answer)
            except StopIteration as done:
                results[i] = done.value
    return [results[i] for i in range(len(steps))]


def _all_reduce(exchanges: list[Exchange], group: Group) -> list[list[torch.Tensor]]:
    partials = [exchange.data[0] for exchange in exchanges]
    total = _reduce(collectives.all_reduce, _pack(partials, 0), exchanges[0].reduction, group.name)
    return _unpack(total, partials, 0)


def _reduce_scatter(exchanges: list[Exchange], group: Group) -> list[list[torch.Tensor]]:
    partials, ranks = [exchange.data[0] for exchange in exchanges], len(group.indices)
    packed = _reorder(_pack(partials, 1), group.indices)
    totals = _reduce(collectives.reduce_scatter_tensor, packed, exchanges[0].reduction, ranks, group.name)
    return [[total[0]] for (total,) in _unpack(totals, partials, 1)]


def _reduce(op: Callable[..., Any], x: torch.Tensor, reduction: Reduction, *group: Any) -> torch.Tensor:
    on_the_wire = "max" if x.dtype == torch.bool and reduction == "sum" else reduction
    return _decode(collectives.wait_tensor(op(_encode(x, reduction), on_the_wire, *group)), x, reduction)


def _all_gather(exchanges: list[Exchange], group: Group) -> list[list[torch.Tensor]]:
    parts = [exchange.data[0].unsqueeze(0) for exchange in exchanges]
    packed = _pack(parts, 1)
    stacked = collectives.all_gather_into_tensor(_encode(packed), len(group.indices), group.name)
    return _unpack(_reorder(_decode(collectives.wait_tensor(stacked), packed), group.ranks), parts, 1)


def _all_to_all(exchanges: list[Exchange], group: Group) -> list[list[torch.Tensor]]:
    packed = torch.cat([exchange.data[peer] for peer in group.indices for exchange in exchanges])
    outgoing = [sum(exchange.data[peer].shape[0] for exchange in exchanges) for peer in group.indices]
    incoming = [sum(exchange.incoming[peer] for exchange in exchanges) for peer in group.indices]
    received = collectives.all_to_all_single(_encode(packed), incoming, outgoing, group.name)
    lengths = [exchange.incoming[peer] for peer in group.indices for exchange in exchanges]
    parts = _decode(collectives.wait_tensor(received), packed).split(lengths)
    return [[parts[rank * len(exchanges) + i] for rank in group.ranks] for i in range(len(exchanges))]


_COLLECTIVES = {
    "all_reduce": _all_reduce,
    "reduce_scatter": _reduce_scatter,
    "all_gather": _all_gather,
    "all_to_all": _all_to_all,
}


def _pack(tensors: list[torch.Tensor], dim: int) -> torch.Tensor:
    """Flattens each tensor from `dim` on, and joins them there."""
    if len(tensors) == 1:
        return tensors[0]
    return torch.cat([t.reshape(*t.shape[:dim], math.prod(t.shape[dim:])) for t in tensors], dim)


def _unpack(packed: torch.Tensor, like: list[torch.Tensor], dim: int) -> list[list[torch.Tensor]]:
    if len(like) == 1:
        return [[packed]]
    parts = packed.split([math.prod(t.shape[dim:]) for t in like], dim)
    return [[part.reshape((*part.shape[:dim], *t.shape[dim:]))] for part, t in zip(parts, like, strict=True)]


def _reorder(stacked: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    if list(order) == sorted(order):
        return stacked
    return join([stacked[i : i + 1] for i in order], 0)


def _carries_nan_flag(x: torch.Tensor, reduction: Reduction) -> bool:
    """The backends' max and min may drop a NaN, where torch's keep it."""
    return reduction != "sum" and x.dtype.is_floating_point


def _encode(x: torch.Tensor, reduction: Reduction = "sum") -> torch.Tensor:
    """`x` as a dense tensor of a type that every backend takes."""
    if _carries_nan_flag(x, reduction):
        neutral = identity(reduction, x.dtype)
        flag = torch.zeros_like(x).masked_fill(x.isnan(), -neutral)
        x = torch.stack([x.masked_fill(x.isnan(), neutral), flag], -1)
    elif x.dtype.is_complex:
        x = torch.view_as_real(x)
    elif x.dtype in _WIRE_TYPES:
        x = x.to(_WIRE_TYPES[x.dtype])
    return x.contiguous()


def _decode(wire: torch.Tensor, like: torch.Tensor, reduction: Reduction = "sum") -> torch.Tensor:
    if _carries_nan_flag(like, reduction):
        return wire[..., 0].masked_fill(wire[..., 1] != 0, float("nan"))
    return torch.view_as_complex(wire) if like.dtype.is_complex else wire.to(like.dtype)


_WIRE_TYPES = {
    torch.bool: torch.uint8,
    **dict.fromkeys([torch.int16, torch.uint16], torch.int32),
    **dict.fromkeys([torch.uint32, torch.uint64], torch.int64),
    # Only to be reduced. Any other move sends their bytes.
    **dict.fromkeys([torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2], torch.float16),
    **dict.fromkeys([torch.float8_e5m2fnuz, torch.float8_e8m0fnu], torch.float32),
}
