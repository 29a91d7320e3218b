"""A fused projection is read through several slices, and its gradient is a sum of padded pieces.

As one `split` and one `cat`, the pieces change layout together, in one collective.
"""

import itertools
import operator
from typing import Any

from torch import fx

from tpcompile.compat import aten
from tpcompile.rules.windows import static_window

from ..ir.node import info
from ..ir.program import arg, call_of, insert_before, region_of, value_of


def _tiling(nodes: list[fx.Node]) -> tuple[int, list[fx.Node], list[int]] | None:
    """If the slices cover one dimension exactly: that dimension, the slices in order, and their lengths."""
    calls = [call_of(node) for node in nodes]
    windows: list[Any] = [static_window(call) for call in calls]
    if len(nodes) < 2 or None in windows or len({call.dim() for call in calls}) > 1:
        return None
    ordered = sorted(zip(windows, nodes, strict=True), key=lambda pair: pair[0])
    lengths = [stop - start for (start, stop), _ in ordered]
    edges = list(itertools.accumulate(lengths, initial=0))
    dim, are_adjacent = calls[0].dim(), [window for window, _ in ordered] == list(itertools.pairwise(edges))
    if not are_adjacent or edges[-1] != calls[0].operands[0].shape[dim]:
        return None
    return dim, [node for _, node in ordered], lengths


def merge_slices(source: fx.Node) -> None:
    slices = [user for user in source.users if user.target is aten.slice.Tensor and not info(user).is_pinned]
    if len({region_of(node) for node in slices}) == 1 and (tiling := _tiling(slices)):
        dim, slices, lengths = tiling
        values = list(map(value_of, slices))
        parts = insert_before(min(slices), aten.split_with_sizes.default, (source, lengths, dim), values)
        for i, node in enumerate(slices):
            node.target, node.args, node.kwargs = operator.getitem, (parts, i), {}


def as_concatenation(addends: list[fx.Node]) -> tuple[list[fx.Node], int] | None:
    """The pieces and the dimension, if the sum of `addends` only lays pieces side by side."""
    if not all(map(_is_padded_piece, addends)):
        return None
    if (tiling := _tiling(addends)) and all(value_of(arg(t, 1)).dtype == value_of(t).dtype for t in addends):
        return [arg(addend, 1) for addend in tiling[1]], tiling[0]
    return None


def _is_padded_piece(node: fx.Node) -> bool:
    base = arg(node, 0) if node.target is aten.slice_scatter.default else None
    return base is not None and base.target is aten.full.default and arg(base, 1) == 0
