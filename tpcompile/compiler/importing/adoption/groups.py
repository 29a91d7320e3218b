"""Sorts the model's own collectives: a group that splits it becomes a mesh axis, and the rest is reported."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import fx

from tpcompile.api.report import Collective
from tpcompile.compat import aten, collectives, process_group_named
from tpcompile.layout import Axis
from tpcompile.rules import shape_of
from tpcompile.runtime.collectives import Group
from tpcompile.runtime.mesh import MeshAxis

from ...cost.ops import is_alias
from ...cost.products import is_matmul
from ...ir.node import replace_node
from ...ir.ops import CAST
from ...ir.plan import COLLECTIVE_KINDS
from ...ir.program import (
    Half,
    Program,
    arg,
    erase_with_users,
    has_data_dependent_size,
    is_foreign_call,
    is_wait,
    name_of,
    named_arguments,
    nodes_inside,
    phase_of,
    tensor_operands,
    value_of,
)
from ...ir.recorder import traced_bytes
from ...ir.source import source_line

ALL_REDUCE = collectives.all_reduce.default
ALL_GATHER = collectives.all_gather_into_tensor.default
REDUCE_SCATTER = collectives.reduce_scatter_tensor.default
_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32)
_COPIES = (aten.cat.default, aten.constant_pad_nd.default, aten.copy.default, CAST)


def adopt_groups(program: Program) -> None:
    """Other groups, such as one over which a metric is summed, are left alone."""
    for start in _understood(program.graph):
        name = group_of(start)
        if name not in axes_by_group(program) and (name in program.dtensors.axes or _sends_a_product(start)):
            _add_axis(program, name, value_of(start).device.type)
    program.is_adopted, axes = True, axes_by_group(program)
    scatters = (x for x in adopted(program) if x.target is REDUCE_SCATTER and _sends_a_product(x))
    program.sequence_axes |= {axes[group_of(x)] for x in scatters if phase_of(x) == "forward"}


def adopted(program: Program) -> list[fx.Node]:
    """The starts of the collectives that are taken over."""
    axes = axes_by_group(program)
    return [start for start in _understood(program.graph) if group_of(start) in axes]


def axes_by_group(program: Program) -> dict[str, Axis]:
    return {group.name: axis for axis, group in program.mesh.groups.items()}


def group_of(start: fx.Node) -> str:
    return named_arguments(start)["group_name"]


def reduction_of(start: fx.Node) -> str:
    return named_arguments(start).get("reduce_op", "sum")


def replace_collective(start: fx.Node, result: fx.Node) -> None:
    for wait in list(start.users):
        replace_node(wait, result)
    erase_with_users(start)


def _understood(graph: fx.Graph) -> Iterator[fx.Node]:
    """Judged by the collective's own arguments, which all ranks share."""
    for node in graph.nodes:
        if node.target in (ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER) and isinstance(group_of(node), str):
            x = value_of(arg(node, 0))
            is_plain = x.dtype in _DTYPES and not has_data_dependent_size(x) and 0 not in shape_of(x)
            is_awaited = bool(node.users) and all(map(is_wait, node.users))
            has_peers = process_group_named(group_of(node)).size() > 1
            if is_plain and is_awaited and has_peers and reduction_of(node) in ("sum", "max", "min"):
                yield node


def _sends_a_product(start: fx.Node) -> bool:
    """Looks through element-wise ops, in which ranks may differ: often one rank alone adds the bias."""
    seen, stack = set[fx.Node](), [arg(start, 0)]
    while stack:
        if is_matmul(node := stack.pop()):
            return True
        is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        if node not in seen and (is_pointwise or node.target in _COPIES or is_alias(node.target)):
            seen.add(node)
            stack += node.all_input_nodes
    return False


def _add_axis(program: Program, group_name: str, device_type: str) -> None:
    """The axes need not form a grid, since no tensor is given a layout over two of them."""
    group, name = process_group_named(group_name), axis_name(program, group_name)
    while any(axis.name == name for axis in program.mesh.axes):
        name += "'"
    ranks = tuple(dist.get_process_group_ranks(group))
    mesh_axis = MeshAxis(name, ranks, group.rank(), Group(group_name, tuple(range(len(ranks)))), device_type)
    program.mesh.axes[Axis(name, len(ranks))] = mesh_axis


def axis_name(program: Program, group_name: str) -> str:
    if axis := axes_by_group(program).get(group_name):
        return axis.name
    return program.dtensors.axes.get(group_name, f"group {group_name}")


def report_foreign(half: Half) -> None:
    """The collectives that no pass has taken over, which run as they were written."""
    program, phase, foreign = half.program, half.phase, half.program.result.plan.foreign
    for node in half.graph.nodes:
        for call in filter(is_foreign_call, (node, *nodes_inside(node))):
            name = name_of(call.target)
            spelt = name.replace("alltoall", "all_to_all")
            kind = next((kind for kind in COLLECTIVE_KINDS.values() if kind in spelt), name)
            size = max(traced_bytes(value_of(call)), traced_bytes(list(map(value_of, tensor_operands(call)))))
            axis = axis_name(program, str(named_arguments(call).get("group_name")))
            place = "" if call is node else f" in a body of {node.target}"
            cause = f"the model calls it{place}, and it runs as written"
            foreign.append(Collective(kind, phase, size, axis, source_line(call), cause))
