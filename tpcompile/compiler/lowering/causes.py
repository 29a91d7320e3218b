"""Says in the user's terms why a tensor changes its layout."""

import operator
from collections.abc import Sequence

from torch import fx

from tpcompile.compat import aten
from tpcompile.layout import Axis, Layout, Step
from tpcompile.runtime.annotation import annotation_of
from tpcompile.runtime.boundary import FROM_SHARDS, TO_SHARDS

from ..ir.node import info, layout_of
from ..ir.ops import CAST, constrain, move
from ..ir.program import arg, name_of, phase_of
from ..ir.source import module_of
from ..sharding.dataflow import reads_only_a_size

# What each kind of stored tensor is called when it is read, and when it is written.
_STORED = {
    "weight": ("a weight", "a weight's gradient"),
    "cache": ("the cache", "the cache"),
    "value": ("a sharded input", "a sharded output"),
}
COPIES = (operator.getitem, aten.clone.default, CAST, move)


def cause_of(step: Step, value: fx.Node, users: Sequence[fx.Node]) -> str:
    """Such as `mm in layers.0.down is a partial sum, and add needs it whole`, along the step's axis."""
    made, read = maker_of(value, step.axis), reader_of(users)
    before, after = (_state(layout, step.axis) for layout in (step.source, step.target))
    if step.kind == "keep_once" or before == after:
        after = "as a partial sum" if step.kind == "keep_once" else "split otherwise"
    name, place = _name(made), module_of(made) or _op(made.meta.get("original_aten"))
    subject = f"{name} in {place}" if place not in ("", name) else name
    is_gradient = read.op == "output" and phase_of(value) == "backward"
    return f"{subject} is {before}, and {'a gradient' if is_gradient else _name(read)} needs it {after}"


def maker_of(node: fx.Node, axis: Axis | None) -> fx.Node:
    """The op behind views and casts or, for a partial sum, the first op whose result was partial."""
    while True:
        inputs = node.all_input_nodes
        if _is_view_or_cast(node):
            node = inputs[0]
        elif _is_partial(node, axis) and (partials := [x for x in inputs if _is_partial(x, axis)]):
            node = partials[0]
        else:
            return node


def reader_of(users: Sequence[fx.Node]) -> fx.Node:
    """The first reader past views and casts. The graph's output wins, since only its layout is fixed."""
    stack, readers = list(reversed(users)), []
    while stack:
        if _is_view_or_cast(node := stack.pop()) and node.users:
            stack += reversed(node.users)
        else:
            readers.append(node)
    readers.sort(key=reads_only_a_size)
    return next((node for node in readers if node.op == "output"), readers[0])


def _is_view_or_cast(node: fx.Node) -> bool:
    rule = info(node).rule
    return node.target in COPIES or (rule is not None and rule.is_view)


def _is_partial(node: fx.Node, axis: Axis | None) -> bool:
    return info(node).layout is not None and axis in layout_of(node).partial and not _follows_a_move(node)


def _follows_a_move(node: fx.Node) -> bool:
    """A move makes a value partial by zeroing it on all ranks but one, as for a bias."""
    return node.target is operator.getitem and arg(node, 0).target is move


def _state(layout: Layout, axis: Axis | None) -> str:
    if axis in layout.partial:
        return f"a partial {layout.reduction}"
    dims = dict.fromkeys(str(split.dim) for split in layout.splits if axis is None or axis in split.axes)
    return f"split on dim {' and '.join(dims)}" if dims else "whole"


def _name(node: fx.Node) -> str:
    if node.op != "call_function":
        return "the output" if node.op == "output" else "an input"
    if node.target in (FROM_SHARDS, TO_SHARDS):
        return _STORED[annotation_of(arg(node, 1)).kind][node.target is TO_SHARDS]
    if node.target is constrain:
        return "a mark"
    is_internal = name_of(node.target).startswith("_")
    return _op(node.meta.get("original_aten", node.target) if is_internal else node.target) or "an op"


def _op(target: object) -> str:
    return name_of(target).strip("_")
