"""Ops that read or write at indices. The indexed dimension may be split: its owner does the access."""

from typing import Any

import torch

from tpcompile.compat import aten
from tpcompile.shards import local_indices, pad_end

from .call import Call, shape_of
from .local import Local, is_split
from .rule import Rule, numbered, relabel, rule, trailing


def _locate(local: Local, index: torch.Tensor, dim: int, wraps: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Local indices into the first operand, and which of them this rank owns."""
    layout = local.strategy.operands[0]
    size = local.rank.size(layout.shape[dim])
    if wraps:
        index = torch.where(index < 0, index + size, index)
    position, mine = local_indices(index, layout, dim, local.rank)
    # An index that nobody owns stays out of range, to fail as it does on one device.
    valid = (index >= 0) & (index < size)
    return torch.where(valid, position, local.x.shape[dim] + 1), mine | ~valid


def _keep(mine: torch.Tensor, x: torch.Tensor, trailing_dims: int = 0) -> torch.Tensor:
    return torch.where(mine.reshape((*mine.shape, *[1] * trailing_dims)), x, x.new_zeros(()))


def _embed_locally(local: Local) -> torch.Tensor:
    if not is_split(local.strategy.operands[0], 0):
        return local.call.run()
    index, mine = _locate(local, local.call.operands[1], 0, wraps=False)
    return _keep(mine, aten.embedding(local.x, index), 1)


@rule(aten.embedding.default)
def embedding(call: Call) -> Rule:
    tokens = numbered(call.operands[1])
    return Rule.of(
        call, [["row", "feature"], tokens], [[*tokens, "feature"]], guarded={1: 0}, local=_embed_locally
    )


def _aligned_labels(call: Call, *others: torch.Tensor) -> list[Any]:
    """Labels for a gather's or scatter's index, which shares a dimension only if it is as long."""
    shapes = [shape_of(tensor) for tensor in (call.operands[0], *others)]
    return [dim if len({shape[dim] for shape in shapes}) == 1 else None for dim in range(len(shapes[0]))]


def _gather_locally(local: Local) -> torch.Tensor:
    call = local.call
    if not is_split(local.strategy.operands[0], call.dim()):
        return call.run()
    index, mine = _locate(local, call.operands[1], call.dim(), wraps=False)
    return _keep(mine, call.run(index=index))


@rule(aten.gather.default)
def gather(call: Call) -> Rule | None:
    x, index = call.operands
    if x.ndim != index.ndim:
        return None
    shared, dim = _aligned_labels(call, index), call.dim()
    rows, picks = relabel(shared, dim, "row"), relabel(shared, dim, "pick")
    return Rule.of(call, [rows, picks], [picks], linear=[[0]], guarded={1: 0}, local=_gather_locally)


def _scatter_locally(local: Local) -> torch.Tensor:
    call, dim = local.call, local.call.dim()
    if not is_split(local.strategy.operands[0], dim):
        return call.run()
    index, mine = _locate(local, call.operands[1], dim, wraps=False)
    rows = local.x.shape[dim]
    # Other ranks' writes land in a spare row.
    return call.run(self=pad_end(local.x, dim, 1), index=torch.where(mine, index, rows)).narrow(dim, 0, rows)


@rule(aten.scatter.src, aten.scatter.value, aten.scatter_add.default, aten.scatter_reduce.two)
def scatter(call: Call) -> Rule | None:
    x, *writes = call.operands
    if any(tensor.ndim != x.ndim for tensor in writes):
        return None
    shared, dim = _aligned_labels(call, *writes), call.dim()
    rows = relabel(shared, dim, "row")
    # Additions may be shared out among the ranks. Other writes depend on their order.
    adds = call.op is aten.scatter_add.default and x.dtype != torch.bool
    splits_picks = adds and len({shape_of(tensor)[dim : dim + 1] for tensor in writes}) == 1
    operands = [rows, *[relabel(shared, dim, "pick" if splits_picks else None)] * len(writes)]
    addend = 0 if splits_picks else None
    return Rule.of(call, operands, [rows], addend=addend, guarded={1: 0}, local=_scatter_locally)


class _Indexing:
    """The labels of `x[indices]`. The *picks* are the dimensions of the broadcast indices.

    As in NumPy, they replace the indexed dimensions if those are adjacent, and otherwise come first.
    """

    def __init__(self, call: Call) -> None:
        self.indices = {dim: index for dim, index in enumerate(call.named["indices"]) if index is not None}
        dims, labels = list(self.indices), numbered(call.operands[0])
        self.picks = [f"pick{i}" for i in range(max(index.ndim for index in self.indices.values()))]
        kept = [label for label in labels if label not in dims]
        self.first_pick = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
        self.picked: list[Any] = [*kept[: self.first_pick], *self.picks, *kept[self.first_pick :]]
        self.dims_after_picks = len(kept) - self.first_pick
        self.source = labels
        self.index_labels = [trailing(self.picks, index) for index in self.indices.values()]
        self.is_mask = any(index.dtype in (torch.bool, torch.uint8) for index in self.indices.values())

    def locate(self, local: Local) -> tuple[list[torch.Tensor | None], torch.Tensor | None]:
        indices, mine = list(local.call.named["indices"]), None
        for dim, index in self.indices.items():
            if is_split(local.strategy.operands[0], dim):
                indices[dim], owned = _locate(local, index, dim, wraps=True)
                mine = owned if mine is None else mine & owned
        return indices, mine


def _index_locally(local: Local) -> torch.Tensor:
    indexing = _Indexing(local.call)
    indices, mine = indexing.locate(local)
    picked = local.call.run(indices=indices)
    return picked if mine is None else _keep(mine, picked, indexing.dims_after_picks)


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(call: Call) -> Rule | None:
    indexing = _Indexing(call)
    if indexing.is_mask:
        return None
    return Rule.of(
        call,
        [indexing.source, *indexing.index_labels],
        [indexing.picked],
        linear=[[0]],
        guarded=dict.fromkeys(range(1, len(call.operands)), 0),
        local=_index_locally,
    )


def _put_locally(local: Local) -> torch.Tensor:
    call, indexing = local.call, _Indexing(local.call)
    indices, mine = indexing.locate(local)
    if mine is None:
        return call.run()
    return call.run(indices=indices, values=_keep(mine, call.named["values"], indexing.dims_after_picks))


@rule(
    aten.index_put.default, aten._unsafe_index_put.default, aten._unsafe_masked_index_put_accumulate.default
)
def index_put(call: Call) -> Rule | None:
    indexing, named = _Indexing(call), call.named
    if indexing.is_mask or named["values"].ndim > len(indexing.picked):
        return None
    mask = [trailing(indexing.picked, named["mask"])] if "mask" in named else []
    operands = [indexing.source, *mask, *indexing.index_labels, trailing(indexing.picked, named["values"])]
    adds = named.get("accumulate", True)
    # Padding is masked in the values, which therefore need a row for every pick.
    value_sizes = dict(zip(operands[-1], shape_of(named["values"]), strict=True))
    broadcast = [pick for pick in indexing.picks if value_sizes.get(pick, 1) == 1]
    return Rule.of(
        call,
        operands,
        [indexing.source],
        whole=broadcast if adds else [*indexing.picks, *indexing.indices],
        linear=[[0, len(operands) - 1]],
        addend=0 if adds else None,
        guarded=dict.fromkeys(range(1, len(operands) - 1), 0),
        local=_put_locally,
    )
