"""Adds partial sums before they are reduced: `reduce(a) + reduce(b)` becomes `reduce(a + b)`.

DTensor reduces the input's gradient once for each column-parallel layer, so three times behind q, k and v.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import fx

from tpcompile.compat import aten, prims
from tpcompile.rules import shape_of

from ...ir.node import info, set_info
from ...ir.program import Program, arg, erase_with_users, is_wait, phase_of, restore_order, value_of
from ...ir.recorder import Recorder, laid_out_like
from ..canonicalize import addends_of
from .groups import ALL_GATHER, adopted, group_of, reduction_of

_RESHAPES = (aten.view.default, aten.clone.default, aten.unsqueeze.default, aten.squeeze.dim)
_REARRANGEMENTS = (*_RESHAPES, aten.permute.default, aten.slice.Tensor, aten.constant_pad_nd.default)


class _Reduced(NamedTuple):
    """An addend that is a collective's result. `path` leads from the start to it, and has no other reader."""

    path: list[fx.Node]

    @property
    def start(self) -> fx.Node:
        return self.path[0]

    @property
    def kind(self) -> Hashable:
        """Equal for collectives that can merge: the same linear ops follow both."""
        sent, start = value_of(arg(self.start, 0)), self.start
        steps = tuple(_action(node) for node in self.path[2:] if node.target not in _RESHAPES)
        return start.target, group_of(start), str(sent.numel()), sent.dtype, steps


def merge_reductions(program: Program) -> None:
    graph = program.graph
    recorder = Recorder(graph, program.fake_mode)
    sums = {x for x in adopted(program) if x.target is not ALL_GATHER and reduction_of(x) == "sum"}
    for root in list(graph.nodes):
        addends, alike = addends_of(root), dict[Hashable, list[_Reduced]]()
        for addend in addends:
            reduced = _reduced(addend, phase_of(root)) if addends.count(addend) == 1 else None
            if reduced and reduced.start in sums:
                alike.setdefault(reduced.kind, []).append(reduced)
        absorbed = [each for group in alike.values() for each in _merge(recorder, group)]
        if absorbed:
            gone = {each.path[-1] for each in absorbed}
            kept = [addend for addend in addends if addend not in gone]
            recorder.rewrite(root, lambda *rest: functools.reduce(torch.add, rest), *kept)
            for each in absorbed:
                erase_with_users(each.start)
    restore_order(graph)
    graph.eliminate_dead_code()


def _reduced(addend: fx.Node, phase: str) -> _Reduced | None:
    path = [addend]
    while _rearranges(path[0]) or _casts_floats(path[0]) or is_wait(path[0]):
        path.insert(0, arg(path[0], 0))
    is_private = all(len(node.users) == 1 and phase_of(node) == phase for node in path)
    return _Reduced(path) if is_private and len(path) > 1 else None


def _rearranges(node: fx.Node) -> bool:
    adds_a_constant = node.target is aten.constant_pad_nd.default and any(node.args[2:])
    return node.target in _REARRANGEMENTS and not adds_a_constant


def _casts_floats(node: fx.Node) -> bool:
    is_cast = node.target is prims.convert_element_type.default
    return is_cast and all(value_of(x).is_floating_point() for x in (node, arg(node, 0)))


def _action(node: fx.Node) -> Hashable:
    settings = fx.map_arg((node.args[1:], node.kwargs), value_of)
    return node.target, shape_of(value_of(arg(node, 0))), repr(settings)


def _merge(recorder: Recorder, group: list[_Reduced]) -> list[_Reduced]:
    """Sends the sum through the last collective, and returns the others."""
    *others, last = sorted(group, key=lambda each: each.start)
    if others:
        reader, *_ = readers = _before_common_steps([each.start for each in (last, *others)])
        like, (total, *addends) = value_of(arg(reader, 0)), sorted(arg(each, 0) for each in readers)

        def add(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
            return laid_out_like(_shaped(a, like) + _shaped(b, like), like)

        for addend in addends:  # each addition follows its later operand, to free both early
            total = recorder.insert(max(addend, min(readers)).next, add, total, addend, like=last.start)
        reader.update_arg(0, total)
        set_info(last.start, merged_count=sum(info(each.start).merged_count for each in group))
    return others


def _shaped(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return x if shape_of(x) == shape_of(like) else x.reshape(like.shape)


def _before_common_steps(readers: Sequence[fx.Node]) -> Sequence[fx.Node]:
    """Steps back over the views that all addends share, so that only their sum goes through them."""
    while True:
        makers = [arg(reader, 0) for reader in readers]
        are_private_views = all(_rearranges(x) and len(x.users) == 1 for x in makers)
        if not are_private_views or len(set(map(_action, makers))) > 1:
            return readers
        readers = makers
