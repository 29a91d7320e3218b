"""Gives each mixture of the joint graph its own sorted rows, which only its ops read."""

import operator

from tpcompile.compat import aten
from tpcompile.experts.ops import EXPERT_OPS, EXPERTS_FORWARD

from ...ir.mixtures import mixture_of
from ...ir.program import Program, arg, named_arguments


def group_experts(program: Program) -> None:
    graph = program.graph
    for node in list(graph.nodes):
        # Autograd saves an op's own result through an alias.
        if node.target in (aten.alias.default, aten.detach.default):
            source = arg(node, 0)
            if (arg(source, 0) if source.target is operator.getitem else source).target in EXPERT_OPS:
                node.replace_all_uses_with(source)
                graph.erase_node(node)
    # Two mixtures with one router share a sort by now, and their experts may lie on different ranks.
    sorts = set()
    for forward in graph.find_nodes(op="call_function", target=EXPERTS_FORWARD):
        picks = [named_arguments(forward)[name] for name in ("order", "offsets")]
        if (sort := arg(picks[0], 0)) in sorts:
            members = mixture_of(forward).readers
            with graph.inserting_before(forward):
                own = graph.node_copy(sort)
                for pick in picks:
                    copy = graph.node_copy(pick, lambda _: own)  # noqa: B023
                    for member in members:
                        member.replace_input_with(pick, copy)
        sorts.add(sort)
