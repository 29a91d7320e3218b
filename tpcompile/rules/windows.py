"""Ops that slice or concatenate. Each part of the dimension is split separately, as in a fused QKV."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from tpcompile.compat import aten
from tpcompile.layout import Digit, Layout
from tpcompile.layout import ranges as sets
from tpcompile.shards import Rank, join

from .call import Call, shape_of
from .local import Local, is_split
from .rule import Rule, Window, numbered, relabel, rule


def _windows(dim: int, parts: Sequence[torch.Tensor], whole: torch.Tensor) -> list[Window | None]:
    lengths = [shape_of(part)[dim] for part in parts]
    if not all(isinstance(length, int) for length in (*lengths, shape_of(whole)[dim])):
        return [None] * len(lengths)
    return [Window(dim, *edges) for edges in itertools.pairwise(itertools.accumulate(lengths, initial=0))]


def _local_position(layout: Layout, dim: int, rank: Rank, index: int) -> int:
    """How many of this rank's indices of `dim` come before the global `index`."""
    owned = sets.whole(index)
    for split in (split for split in layout.splits if split.dim == dim):
        flat = split.digit.translate(split.owned(rank.coordinate), Digit(1, layout.shape[dim]))
        owned = sets.intersect(owned, flat)
    return sets.count(owned)


def _cat_locally(local: Local) -> torch.Tensor:
    dim = local.call.dim()
    layouts = zip(local.call.operands, local.strategy.operands, strict=True)
    parts = [x for x, layout in layouts if layout.local_shape(local.rank.coordinate)[dim] != 0]
    return join([part.to(local.call.result.dtype) for part in parts or local.call.operands[:1]], dim)


@rule(aten.cat.default)
def cat(call: Call) -> Rule | None:
    if any(part.ndim != call.result.ndim for part in call.operands):
        return None
    dim, labels = call.dim(), numbered(call.result)
    windows = _windows(dim, call.operands, call.result)
    return Rule.of(
        call,
        [relabel(labels, dim, window) for window in windows],
        [labels],
        whole=[dim] if None in windows else [],
        linear=[range(len(windows))],
        local=_cat_locally,
    )


def _split_locally(local: Local) -> list[torch.Tensor]:
    dim = local.call.dim()
    return aten.split_with_sizes(local.x, [local.shape(i)[dim] for i in range(len(local.call.results))], dim)


@rule(aten.split.Tensor, aten.split_with_sizes.default)
def split(call: Call) -> Rule:
    dim, labels = call.dim(), numbered(call.operands[0])
    windows = _windows(dim, call.results, call.operands[0])
    return Rule.of(
        call,
        [labels],
        [relabel(labels, dim, window) for window in windows],
        whole=[dim] if None in windows else [],
        linear=[[0]],
        local=_split_locally,
        is_view=True,
    )


def static_window(call: Call) -> tuple[int, int] | None:
    """The `[start, stop)` of a slice or slice_scatter, if it is known and has no gaps."""
    size = shape_of(call.operands[0])[call.dim()]
    start, end, step = (call.named[name] for name in ("start", "end", "step"))
    if not all(isinstance(value, int | None) for value in (size, start, end, step)) or step != 1:
        return None
    first, stop, _ = slice(start, end).indices(size)
    return first, max(first, stop)


def _slice_locally(local: Local) -> torch.Tensor:
    call, layout = local.call, local.strategy.operands[0]
    if not is_split(layout, call.dim()):
        return call.run()
    part = (*local.rule.operands[1:], *local.rule.results)[0].dims
    assert part is not None
    if (window := part[call.dim()].window) is None:
        return call.operands[-1]
    start, end = (_local_position(layout, call.dim(), local.rank, edge) for edge in window)
    return call.run(start=start, end=end)


def _slice_labels(call: Call, part: torch.Tensor) -> tuple[list[Any], list[int]]:
    """The labels of the sliced part, and those needed whole."""
    x, dim = call.operands[0], call.dim()
    if shape_of(part) == shape_of(x) and call.named["start"] in (0, None) and call.named["step"] == 1:
        end = call.named["end"]
        if end is None or (isinstance(end, int) and end >= torch.iinfo(torch.int64).max):
            return numbered(x), []
    window = static_window(call)
    return relabel(numbered(x), dim, window and Window(dim, *window)), [] if window else [dim]


def _interleaved(call: Call, part: torch.Tensor, **settings: Any) -> Rule | None:
    """For `x[1::2]` and the like, which take one of each `step` indices. The ranks split whole steps."""
    x, dim, step, start = call.operands[0], call.dim(), call.named["step"], call.named["start"] or 0
    size, count = shape_of(x)[dim], shape_of(part)[dim]
    if not all(isinstance(n, int) for n in (size, count, step, start)) or not 0 <= start < step:
        return None
    if step == 1 or count * step != size:
        return None
    labels, whole = numbered(x), relabel(numbered(x), dim, [dim, "step"])
    operands, results = ([whole], [labels]) if part is call.result else ([whole, labels], [whole])
    return Rule.of(call, operands, results, sizes={"step": step}, whole=["step"], **settings)


@rule(aten.slice.Tensor)
def slice_(call: Call) -> Rule:
    if interleaved := _interleaved(call, call.result, linear=[[0]], is_view=True):
        return interleaved
    part, whole = _slice_labels(call, call.result)
    labels = numbered(call.result)
    return Rule.of(call, [labels], [part], whole=whole, linear=[[0]], local=_slice_locally, is_view=True)


@rule(aten.slice_scatter.default)
def slice_scatter(call: Call) -> Rule:
    if interleaved := _interleaved(call, call.operands[1], linear=[[0, 1]]):
        return interleaved
    part, whole = _slice_labels(call, call.operands[1])
    labels = numbered(call.result)
    return Rule.of(call, [labels, part], [labels], whole=whole, linear=[[0, 1]], local=_slice_locally)


@rule(aten.select.int, aten.unbind.int, aten.select_scatter.default)
def select(call: Call) -> Rule | None:
    if not call.results:  # an empty dimension was unbound
        return None
    dim, labels = call.dim(), numbered(call.operands[0])
    part = labels[:dim] + labels[dim + 1 :]
    if call.op is aten.select_scatter.default:
        return Rule.of(call, [labels, part], [labels], whole=[dim], linear=[[0, 1]])
    return Rule.of(call, [labels], [part] * len(call.results), whole=[dim], linear=[[0]], is_view=True)


@rule(aten.constant_pad_nd.default)
def pad(call: Call) -> Rule:
    labels: list[Any] = numbered(call.result)
    for i, amount in enumerate(call.named["pad"]):
        if not isinstance(amount, int) or amount:
            labels[-1 - i // 2] = None
    return Rule.of(call, [labels], [labels], linear=[[0]] if call.named["value"] == 0 else [])
