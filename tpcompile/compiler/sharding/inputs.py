"""Has a training graph split a plain activation as it comes in, and keep only this rank's tokens of it.

A slice of an input would keep the whole input alive until backward. Under sequence parallelism nothing would
even slice it, since the first projection wants it whole.
"""

import contextlib

from torch import fx

from tpcompile.layout import Inexpressible, Layout
from tpcompile.rules import Strategy

from ..cost.layouts import ReshardCost, cheapest_routes
from ..ir.node import info, set_info
from ..ir.ops import constrain, own_tokens
from ..ir.program import Program, insert_before, phase_of, value_of
from .dataflow import Dataflow, OpResult
from .sequence import scatter_tokens


def assume_split_inputs(program: Program, flow: Dataflow) -> list[fx.Node]:
    """Tells propagation that these inputs arrive split. `split_inputs` then makes that true."""
    if not (program.token_axes or program.sequence_axes) or not program.has_backward:
        return []
    projections = (value for op in flow.ops for value in op.results if value.is_projection)
    residuals = {rule.results[x.number].shape for x in projections if (rule := x.producer.rule)}
    inputs = []
    for node in program.graph.find_nodes(op="placeholder"):
        value = flow.values.get(node)
        if value is None or value.producer.fixed is None or not _is_activation(node, value):
            continue
        with contextlib.suppress(Inexpressible):
            layout = Layout.of(value.producer.fixed.results[0].shape, value.tokens)
            if program.sequence_axes and layout.shape in residuals and _joins_the_residual(value):
                layout = scatter_tokens(layout, tuple(sorted(program.sequence_axes))) or layout
            if layout.splits:
                value.producer.fixed = Strategy((), (layout,))
                inputs.append(node)
    return inputs


def _is_activation(node: fx.Node, value: OpResult) -> bool:
    is_read_by_rules = all(op.rule or op.node.target is constrain for op, _ in value.uses)
    is_plain = value.is_floating and not value.is_weight and not info(node).shares_memory
    return is_plain and is_read_by_rules and phase_of(node) == "forward"


def _joins_the_residual(value: OpResult) -> bool:
    pointwise = (op for op, _ in value.uses if op.rule and not op.rule.is_contraction)
    return any(operand.is_activation for op in pointwise for operand in op.operands)


def split_inputs(program: Program, inputs: list[fx.Node]) -> None:
    first = program.graph.find_nodes(op="placeholder")[-1].next if inputs else None
    for node in inputs:
        assert first is not None
        known, users = info(node), list(node.users)
        assert known.layout is not None
        own = insert_before(first, own_tokens, (node,), value_of(node), node)
        whole = Layout.of(known.layout.shape)
        strategy = Strategy((known.layout,), (known.layout,))
        set_info(own, strategy=strategy, layout=known.layout, routes=known.routes)
        routes = cheapest_routes(ReshardCost(value_of(node).element_size()), whole, (known.layout,))[1]
        set_info(node, strategy=Strategy((), (whole,)), layout=whole, routes=routes)
        for user in users:
            user.replace_input_with(node, own)
