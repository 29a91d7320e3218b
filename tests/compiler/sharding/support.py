"""Runs the solver on a traced function, with no mesh, process group or compile."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tpcompile.compiler.cost.layouts import cheapest_routes
from tpcompile.compiler.sharding.dataflow import read_dataflow
from tpcompile.compiler.sharding.propagate import Sweeps, reshard_costs
from tpcompile.compiler.sharding.refine import Refinement
from tpcompile.layout import Axis, Layout, Split
from tpcompile.rules import Strategy

TP = Axis("tp", 2)


def traced(function, *shapes, dynamic=False):
    inputs = [torch.empty(shape, device="meta") for shape in shapes]
    return make_fx(function, tracing_mode="symbolic" if dynamic else "fake")(*inputs).graph


def layout(shape, dim=None, axis=TP):
    """Split along `dim`, or replicated for None, or a sum for "partial"."""
    if dim == "partial":
        return Layout.of(shape, partial=[axis])
    return Layout.of(shape, [] if dim is None else [Split.chunked(dim, shape[dim], [axis])])


class Problem:
    """The inputs are laid out as `dims` say, and the outputs are replicated."""

    def __init__(self, graph, dims, axis=TP, weights=(), data_axes=()):
        self.flow = read_dataflow(graph)
        for number, (node, dim) in enumerate(zip(graph.find_nodes(op="placeholder"), dims, strict=True)):
            value = self.flow.values[node]
            value.producer.fixed = Strategy((), (layout(value.producer.fixed.results[0].shape, dim, axis),))
            value.resident_axes = frozenset([axis] if number in weights else [])
        self.costs = reshard_costs(self.flow.ops, data_axes, ())

    def solve(self):
        chosen = Sweeps(self.flow.ops, self.costs).run()
        Refinement(chosen, self.costs).run()
        return self.collectives(chosen)

    def collectives(self, chosen):
        """Each with the name of the node whose result it moves."""
        found = []
        for node, value in self.flow.values.items():
            wanted = tuple(chosen[user].operands[port] for user, port in value.uses)
            _, steps = cheapest_routes(
                self.costs[value], chosen[value.producer].results[value.number], wanted
            )
            found += [(step.kind, node.name) for step in steps.values() if step.communicates]
        return found
