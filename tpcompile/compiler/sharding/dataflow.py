"""The graph as propagation sees it: ops with rules, and the tensors between them."""

import contextlib
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import torch
from torch import fx

from tpcompile.compat import OpOverload, aten
from tpcompile.layout import Axis, Inexpressible, Layout, Split
from tpcompile.rules import Rule, Strategy, has_rule, rule_for, shape_of
from tpcompile.rules.strategy import Choice
from tpcompile.runtime.annotation import annotation_of
from tpcompile.runtime.boundary import FROM_SHARDS, TO_SHARDS

from ..ir.node import info
from ..ir.ops import constrain
from ..ir.program import (
    Program,
    arg,
    call_of,
    has_data_dependent_size,
    is_tensor,
    mutates,
    tensor_operands,
    value_of,
)

_SIZE_QUERIES = (
    aten.sym_size.int,
    aten.sym_numel.default,
    aten.sym_stride.int,
    aten.sym_storage_offset.default,
)


@dataclass(eq=False)
class OpResult:
    """A tensor of the graph."""

    producer: "Op"
    number: int  # among the producer's results
    itemsize: int
    is_floating: bool
    uses: list[tuple["Op", int]] = field(default_factory=list)  # each with its number among the operands
    # The axes along which this is a split weight, the gradient of one, or a cache.
    resident_axes: frozenset[Axis] = frozenset()
    is_weight: bool = False  # computed from weights alone or, along a data axis, the gradient of such
    tokens: tuple[Split, ...] = ()  # how the roles split its batch and its sequence
    is_activation: bool = False  # made by a product with a weight, and not reduced since
    # The result of such a product, after the views that separate its batch from its sequence again.
    is_projection: bool = False
    # Between `to_shards` and `from_shards`, a tensor differs by rank though its layout says replicated.
    is_rank_local: bool = False


@dataclass(frozen=True)
class Constraint(Strategy):
    """A mark's layout. It binds only the `axes` of its own mesh. Others may split the other dimensions."""

    axes: tuple[Axis, ...] = ()

    def variants(self, proposals: Iterable[Layout]) -> list[Strategy]:
        (marked,) = self.results
        layouts, taken = {marked: None}, {split.dim for split in marked.splits}
        for proposal in proposals:
            free = [s for s in proposal.splits if s.dim not in taken and set(s.axes).isdisjoint(self.axes)]
            with contextlib.suppress(Inexpressible):
                layouts[Layout.of(marked.shape, (*marked.splits, *free), marked.partial)] = None
        return [Strategy((layout,), (layout,)) for layout in layouts]


@dataclass(eq=False)
class Op:
    """An op has a rule, or else one `fixed` strategy. Its ports are its operands, and then its results."""

    node: fx.Node
    operands: list[OpResult]
    rule: Rule | None = None
    fixed: Strategy | None = None
    required: tuple[Choice, ...] = ()  # what the axes that split tokens must do
    fallback_reason: str | None = None  # why it has no rule, if the user should hear of it
    results: list[OpResult] = field(default_factory=list)


@dataclass
class Dataflow:
    ops: list[Op] = field(default_factory=list)
    values: dict[fx.Node, OpResult] = field(default_factory=dict)


def reads_only_a_size(node: fx.Node) -> bool:
    return node.target in _SIZE_QUERIES and not has_data_dependent_size(value_of(arg(node, 0)))


def read_dataflow(graph: fx.Graph, program: Program | None = None) -> Dataflow:
    flow, ops, rules = Dataflow(), dict[fx.Node, Op](), dict[Rule, Rule]()
    for node in graph.nodes:
        if node.target is operator.getitem and (parent := ops.get(arg(node, 0))) and parent.rule:
            if is_tensor(node):
                flow.values[node] = parent.results[arg(node, 1)]
            continue
        operands = [] if reads_only_a_size(node) else tensor_operands(node)
        if not operands and not is_tensor(node):
            continue
        ops[node] = op = Op(node, [flow.values[operand] for operand in operands])
        if node.target in (FROM_SHARDS, TO_SHARDS, constrain):
            assert program is not None
            op.fixed = _boundary_strategy(program, node)
        elif (rule := _usable_rule(op, program)) is not None:
            op.rule = rules.setdefault(rule, rule)
        else:
            op.fixed = Strategy(
                tuple(map(_replicated, operands)), (_replicated(node),) if is_tensor(node) else ()
            )
        results = call_of(node).results if op.rule else [value_of(node)] if is_tensor(node) else []
        op.results = [
            OpResult(
                op, i, *((x.element_size(), x.is_floating_point()) if torch.is_tensor(x) else (0, False))
            )
            for i, x in enumerate(results)
        ]
        if is_tensor(node):
            flow.values[node] = op.results[0]
        for port, value in enumerate(op.operands):
            value.uses.append((op, port))
        _classify_results(op)
        flow.ops.append(op)
    for op in reversed(flow.ops):
        if op.node.meta.get("partitioner_tag") == "is_backward":
            _find_weight_gradients(op)
    return flow


def _replicated(node: fx.Node) -> Layout:
    return Layout.of(shape_of(value_of(node)))


def _boundary_strategy(program: Program, node: fx.Node) -> Strategy:
    operand, text = arg(node, 0), arg(node, 1)
    full, axes = value_of(operand if node.target is TO_SHARDS else node), annotation_of(text).mesh
    annotated = program.mesh.arranged(program.annotated_layout(text, full), axes)
    if node.target is constrain:
        return Constraint((annotated,), (annotated,), axes=program.mesh.adopt(axes))
    return Strategy(
        (_replicated(operand) if node.target is FROM_SHARDS else annotated,),
        (_replicated(node) if node.target is TO_SHARDS else annotated,),
    )


def _usable_rule(op: Op, program: Program | None) -> Rule | None:
    """Also sets `op.fallback_reason`."""
    node = op.node
    if node.op != "call_function" or mutates(node) or any(value.is_rank_local for value in op.operands):
        return None
    if not has_rule(node.target):
        if not isinstance(node.target, OpOverload) or any(map(torch.is_tensor, call_of(node).results)):
            op.fallback_reason = "it has no sharding rule"
        return None
    if info(node).is_pinned:
        return None
    call = call_of(node)
    tensors = [x for x in (*call.operands, *call.results) if isinstance(x, torch.Tensor)]
    if any(has_data_dependent_size(x) or x.layout != torch.strided for x in tensors):
        op.fallback_reason = "a size depends on data"
    elif program and any(x.ndim and x.device.type != program.mesh.device_type for x in tensors):
        op.fallback_reason = "it leaves the mesh's device"
    elif (rule := rule_for(call)) is None:
        op.fallback_reason = "its rule does not cover this form"
    else:
        return replace(rule, linear=((0,),)) if info(node).rounds_partial else rule
    return None


def _annotated_axes(op: Op, layout: Layout, roles: tuple[str, ...]) -> frozenset[Axis]:
    return frozenset(layout.axes if annotation_of(arg(op.node, 1)).kind in roles else ())


def _classify_results(op: Op) -> None:
    target, operands = op.node.target, op.operands
    resident: frozenset[Axis] = frozenset()
    is_projection = False
    is_activation = target is constrain and operands[0].is_activation
    if op.fixed and target in (FROM_SHARDS, constrain):
        resident = _annotated_axes(op, op.fixed.results[0], ("weight", "cache"))
    elif op.rule and operands:
        resident = frozenset.intersection(*(value.resident_axes for value in operands))
        if op.rule.is_contraction or target is aten.embedding.default:
            is_projection = is_activation = any(value.resident_axes for value in operands) and not resident
        elif not op.rule.reduced:
            is_activation = any(value.is_activation for value in operands)
            if op.rule.is_view and operands[0].is_projection:
                is_projection, operands[0].is_projection = True, False
    is_local = target is TO_SHARDS or (
        target is not FROM_SHARDS and any(value.is_rank_local for value in operands)
    )
    if target is FROM_SHARDS:
        is_weight = annotation_of(arg(op.node, 1)).kind == "weight"
    else:
        is_weight = info(op.node).is_weight or (bool(operands) and all(x.is_weight for x in operands))
    for value in op.results:
        value.resident_axes, value.is_rank_local, value.is_weight = resident, is_local, is_weight
        value.is_activation, value.is_projection = is_activation, is_projection


def _find_weight_gradients(op: Op) -> None:
    """Goes back from where a gradient is stored, through its views and casts, to the op that sums it."""
    resident: frozenset[Axis] = frozenset()
    if op.fixed and op.node.target in (TO_SHARDS, constrain):
        resident = _annotated_axes(op, op.fixed.operands[0], ("weight",))
    elif op.rule and not op.rule.reduced and len(op.results) == 1:
        resident = op.results[0].resident_axes
    for value in op.operands:
        if len(value.uses) == 1:
            value.resident_axes |= resident
