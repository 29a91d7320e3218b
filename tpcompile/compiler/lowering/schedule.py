"""Describes a graph's collectives as all ranks see them, before `localize` makes the graph one rank's."""

import itertools
import zlib
from collections.abc import Iterator

import torch
from torch import fx

from tpcompile.compat import aten
from tpcompile.layout import Layout, Size, Split, Step
from tpcompile.layout.ranges import Ranges, chunks
from tpcompile.layout.sizes import plain
from tpcompile.runtime.boundary import FROM_SHARDS
from tpcompile.runtime.consistency.facts import tensor_text
from tpcompile.runtime.mesh import MeshAxis

from ..ir.node import info, layout_of
from ..ir.ops import communicates, move
from ..ir.plan import CollectiveRecord, CollectiveSchedule
from ..ir.program import (
    Program,
    is_foreign_collective,
    name_of,
    named_arguments,
    phase_of,
    tensor_operands,
    value_of,
)
from ..ir.source import source_line
from ..ir.turns import Turn, turns_of


def record_schedule(program: Program) -> None:
    turns = turns_of(program.graph)
    foreign = list(filter(is_foreign_collective, program.graph.nodes))
    records, origins = [_record(program, turn) for turn in turns], frozenset[str]()
    if program.is_adopted:
        axes = {axis.group.name: axis for axis in program.mesh.axes.values()}
        groups = ((node, str(named_arguments(node)["group_name"])) for node in foreign)
        records += [_foreign_record(node, axes[name]) for node, name in groups if name in axes]
    elif (sources := _behind_split_values(program.graph)).isdisjoint(foreign):
        origins = frozenset(origin.name for node in sources for origin in node.meta.get("from_node", ()))
    has_own_collectives = program.is_adopted or bool(foreign)
    if not has_own_collectives:
        lineages = _lineages(program.graph)
        sent = (tuple(lineages[x] for x in tensor_operands(turn.node)) for turn in turns)
        records = [record._replace(lineages=own) for record, own in zip(records, sent, strict=True)]
    program.result.schedule = CollectiveSchedule(records, program.is_adopted, origins, has_own_collectives)


def _record(program: Program, turn: Turn) -> CollectiveRecord:
    moves = info(node := turn.node).moves
    step, tensors, sizes = moves[0].step, [], list[Size]()
    for each, value in zip(moves, value_of(node), strict=True):
        tensors.append(tensor_text(value.dtype, len(each.step.source.shape)))
        sizes += each.step.source.shape
    for each in moves:
        sizes += [*_numbers_of(each.step.source, each.step), *_numbers_of(each.step.target, each.step)]
    reduction = f" ({step.source.reduction})" if step.reduces and step.source.reduction != "sum" else ""
    axis = "" if program.is_adopted else f" over {moves[0].axis.name}"
    text = f"a {turn.phase} {step.kind}{reduction}{axis} of {' and '.join(tensors)}"
    layouts = "" if program.is_adopted else f", from [{step.source}] to [{step.target}]"
    return CollectiveRecord(program.mesh.axes[moves[0].axis], text, tuple(sizes), moves[0].source + layouts)


def _numbers_of(layout: Layout, step: Step) -> Iterator[Size]:
    """A checksum of who holds what. A static and a dynamic layout that agree have the same one."""
    for split in layout.splits:
        digit = split.digit
        weighted = sum(
            bound * zlib.crc32(f"{rank} {i}".encode())
            for rank, ranges in enumerate(_as_sent(split, step))
            for i, bound in enumerate(itertools.chain(*ranges))
        )
        yield from (split.dim, digit.period, plain(weighted * digit.block * digit.slot_rows))


def _as_sent(split: Split, step: Step) -> tuple[Ranges, ...]:
    """A gather or a scatter pads uneven chunks to the longest, so on the wire they match a dynamic length."""
    assert step.axis is not None
    ranks, extent = step.axis.size, split.digit.extent
    is_only_split = step.source.splits_on(step.axis) + step.target.splits_on(step.axis) == (split,)
    is_chunked = split.axes == (step.axis,) and split.ranges == chunks(extent, ranks)
    if step.kind in ("all_gather", "reduce_scatter") and is_only_split and is_chunked:
        return chunks(-(-extent // ranks) * ranks, ranks)
    return split.ranges


def _lineages(graph: fx.Graph) -> dict[fx.Node, int]:
    """For each value, a checksum of the ops that made it since the last replicated value or collective.

    A static and a dynamic graph may put one collective before and after a norm, where all shapes are equal.
    """
    found: dict[fx.Node, int] = {}
    for node in graph.nodes:
        is_replicated = info(node).layout is not None and layout_of(node).is_replicated
        is_size = isinstance(value_of(node), torch.SymInt)
        if is_replicated or is_size or communicates(node) or node.target is FROM_SHARDS:
            found[node] = 0
            continue
        found[node] = sum(found[x] for x in node.all_input_nodes) % 2**32
        rule, op = info(node).rule, getattr(node.target, "overloadpacket", None)
        if rule is not None and not rule.is_view and op is not aten.clone:  # strides decide about copies
            found[node] = zlib.crc32(str(op).encode(), found[node])
    return found


def _foreign_record(node: fx.Node, axis: MeshAxis) -> CollectiveRecord:
    """Without its sizes, which in an all-to-all differ by rank."""
    dtypes = " and ".join(str(value_of(x).dtype) for x in tensor_operands(node))
    text = f"the model's own {phase_of(node)} {name_of(node.target)} of {dtypes}"
    return CollectiveRecord(axis, text, (), source_line(node))


def _behind_split_values(graph: fx.Graph) -> set[fx.Node]:
    """The forward ops that make values which are split or partial, and all that those are computed from."""
    found: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        layout = info(node).layout
        is_split = node.target is move or (layout is not None and not layout.is_replicated)
        is_read = any(user in found and user.target is not FROM_SHARDS for user in node.users)
        is_size = isinstance(value_of(node), torch.SymInt)
        if (is_split or is_read) and not is_size and phase_of(node) == "forward":
            found.add(node)
    return found
