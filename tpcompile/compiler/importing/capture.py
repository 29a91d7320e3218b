"""Reads the annotations in the traced graph: finds the mesh, and turns marks into constraints."""

from collections import Counter

import torch
from torch import fx

from tpcompile.api.report import Note
from tpcompile.api.roles import NO_ROLES
from tpcompile.compat import aten, on_fake_tensors, tree_leaves
from tpcompile.compat.compilers import forward_outputs
from tpcompile.errors import ShardingError
from tpcompile.layout import Axis
from tpcompile.rules import shape_of
from tpcompile.runtime.annotation import annotation_of
from tpcompile.runtime.boundary import FROM_SHARDS, MARK, TO_SHARDS

from ..ir.node import info, set_info
from ..ir.ops import constrain
from ..ir.program import (
    Program,
    arg,
    has_data_dependent_size,
    insert_before,
    mutates,
    nodes_inside,
    phase_of,
    storage_of,
    value_of,
)
from ..ir.source import source_line
from ..ir.transient import is_checkpointed

_MODULES = "fwd_nn_module_stack"


def capture(program: Program) -> None:
    graph = program.graph
    _tag_phases(graph)
    _place_gradient_sums(graph)
    for node in graph.nodes:
        if node.target in (FROM_SHARDS, TO_SHARDS, MARK):
            _adopt_mesh(program, node)
        if node.target is TO_SHARDS:
            _fix_sharded_sizes(program, node)
        for inner in nodes_inside(node):
            _check_annotation_in_body(program, node, inner)
    if program.mesh.axes:
        for x in filter(torch.is_tensor, tree_leaves([value_of(node) for node in graph.nodes])):
            shape_of(x)  # this may fix a dynamic length, which must not happen between layouts
        _pin_aliases(graph)
        position = {node: i for i, node in enumerate(graph.nodes)}
        for mark in graph.find_nodes(op="call_function", target=MARK):
            _apply_mark(program, mark, position)
        if any(map(is_checkpointed, graph.nodes)) and program.has_backward:
            # The same bytes travel, and a rank keeps only its share of each checkpoint's input.
            axes = [axis for axis in program.mesh.axes if axis in program.tensor_axes()]
            name = NO_ROLES.tensor_axis([axis.name for axis in axes])
            program.sequence_axes.update(axis for axis in axes if axis.name == name)


def _tag_phases(graph: fx.Graph) -> None:
    """AOTAutograd's tags miss custom backward functions, and put writes in a backward that may not exist."""
    tags = {node: node.meta.pop("partitioner_tag", None) for node in graph.nodes}
    if "is_forward" in tags.values():
        forward = {node for node in forward_outputs(graph) if isinstance(node, fx.Node)}
        for node, tag in reversed(tags.items()):
            if node in forward or tag in ("is_forward", "must_be_in_forward"):
                forward.update([node, *node.all_input_nodes])
            found = "is_forward" if node in forward else "is_backward"
            node.meta["partitioner_tag"] = tag if tag and tag.startswith("must_be") else found


def _place_gradient_sums(graph: fx.Graph) -> None:
    """Autograd gives such a sum the source line of its last addend, but not the module, which causes name."""
    for node in graph.nodes:
        last = max(node.all_input_nodes, default=None) if node.meta.get("is_gradient_acc") else None
        if last and _MODULES in last.meta:
            node.meta[_MODULES] = last.meta[_MODULES]


def _adopt_mesh(program: Program, node: fx.Node) -> None:
    annotation, device = annotation_of(arg(node, 1)), value_of(arg(node, 0)).device
    if device.type != annotation.mesh[0].device_type:
        raise ShardingError(
            f"A tensor on {device} is annotated with a mesh of {annotation.mesh[0].device_type} devices "
            f"({source_line(node)}). Move the tensor to the mesh's device first."
        )
    axes, roles = program.mesh.adopt(annotation.mesh), annotation.roles

    def named(names: tuple[str, ...]) -> tuple[Axis, ...]:
        pairs = zip(annotation.mesh, axes, strict=True)
        return tuple(axis for given, axis in pairs if given.name in names and axis.size > 1)

    program.sequence_axes.update(named(roles.sequence_parallel))
    # Where two models of a graph give an axis different roles, the first decides.
    program.batch_axes += tuple(x for x in named(roles.batch_axes) if x not in program.token_axes)
    program.context_axes += tuple(x for x in named(roles.context_parallel) if x not in program.token_axes)


def _fix_sharded_sizes(program: Program, node: fx.Node) -> None:
    """A gradient's static size may be traced as a formula, and would then be sharded as a dynamic length."""
    full, sizes = arg(node, 0), dict(annotation_of(arg(node, 1)).sizes)
    like = value_of(full)
    if not all(isinstance(shape_of(like)[dim], int) for dim in sizes):
        with on_fake_tensors(program.fake_mode):
            pinned = like.new_empty([sizes.get(dim, size) for dim, size in enumerate(like.shape)])
        shape = [sizes.get(dim, -1) for dim in range(like.ndim)]
        node.update_arg(0, insert_before(node, aten.expand.default, (full, shape), pinned))


def _check_annotation_in_body(program: Program, op: fx.Node, inner: fx.Node) -> None:
    """No pass enters a body, so it runs on full tensors."""
    if inner.target in (FROM_SHARDS, TO_SHARDS):
        raise ShardingError(
            f"The body of {op.target} reads or makes a DTensor or a split KV cache ({source_line(inner)}). "
            "Do that outside the body, and pass plain tensors in and out."
        )
    if inner.target is MARK:
        _adopt_mesh(program, inner)
        note = Note("mark_sharding", f"the body of {op.target} runs on full tensors", source_line(inner))
        if annotation_of(arg(inner, 1)).shards and phase_of(op) == "forward":
            program.result.fallbacks.append(note)


def _apply_mark(program: Program, mark: fx.Node, position: dict[fx.Node, int]) -> None:
    marked, text, *on_gradient = mark.args
    assert isinstance(marked, fx.Node)
    if annotation_of(str(text)).kind == "weight":
        set_info(marked, is_weight=True)
    if has_data_dependent_size(value_of(marked)):
        reason = "its tensor's size depends on data, so it stays replicated"
        program.result.fallbacks.append(Note("mark_sharding", reason, source_line(mark)))
    elif on_gradient != [False]:
        constraint = insert_before(mark, constrain, (marked, text), value_of(marked))
        position[constraint] = position[mark]
        for user in [user for user in marked.users if position[user] > position[mark]]:
            if not _needs_the_same_memory(user, marked):
                user.replace_input_with(marked, constraint)
    program.graph.erase_node(mark)


def _needs_the_same_memory(user: fx.Node, node: fx.Node) -> bool:
    if user.op == "output":
        return info(node).shares_memory
    return info(user).is_pinned or (mutates(user) and arg(user, 0) is node)


def _pin_aliases(graph: fx.Graph) -> None:
    """Pins the views whose place in memory matters. They run on the full tensor, laid out as traced."""
    outputs = graph.output_node().all_input_nodes
    holders = Counter(storage_of(node) for node in {*outputs, *graph.find_nodes(op="placeholder")})
    shared = [x for x in outputs if storage_of(x) and (x.op == "placeholder" or holders[storage_of(x)] > 1)]
    strided = [
        x for x in graph.nodes if x.target in (aten.as_strided.default, aten.as_strided_scatter.default)
    ]
    for node in strided:
        set_info(node, is_pinned=True)
    for node in (*shared, *(arg(node, 0) for node in strided)):
        set_info(node, shares_memory=True)
        storage = storage_of(node)
        while node.args and isinstance(base := arg(node, 0), fx.Node) and _holds(base, storage):
            set_info(node, is_pinned=True)
            node = base


def _holds(node: fx.Node, storage: object) -> bool:
    value = value_of(node)
    if isinstance(value, list | tuple):  # a view only if the op that made the list was one
        return bool(node.args) and _holds(arg(node, 0), storage)
    return storage_of(node) == storage
