"""Invariants whose breach would be a wrong number or a hang."""

import operator

from torch import fx

from tpcompile.api.report import Phase
from tpcompile.errors import CompilerError

from ..ir.node import info, strategy_of
from ..ir.ops import move
from ..ir.plan import CollectivePlan
from ..ir.program import Program, arg, is_wait, mutates, starts_collective, storage_of, tensor_operands


def verify_layouts(program: Program) -> None:
    """Every op reads its operands in the layouts that they have."""
    program.graph.lint()
    for node in program.graph.nodes:
        if node.target is move:
            wanted = tuple(each.step.source for each in info(node).moves)
        elif node.target is operator.getitem and arg(node, 0).target is move:
            _expect(node, node, info(arg(node, 0)).moves[arg(node, 1)].step.target)
            continue
        elif info(node).strategy is not None:
            wanted = strategy_of(node).operands
        else:
            continue
        operands = [x for x in tensor_operands(node) if x is not node.kwargs.get("route")]
        for operand, layout in zip(operands, wanted, strict=True):
            _expect(node, operand, layout)


def _expect(user: fx.Node, node: fx.Node, layout: object) -> None:
    if info(node).layout != layout:
        raise CompilerError(f"{user.name} takes {node.name} as [{layout}], but it is [{info(node).layout}].")


def verify_half(graph: fx.Graph, plan: CollectivePlan, phase: Phase) -> None:
    """The half has the planned collectives in the planned order, and none is disturbed in flight."""
    graph.lint()
    planned = [each.number for each in plan.collectives if each.phase == phase]
    found = [each.number for node in graph.nodes if (each := info(node).collective)]
    if found != planned:
        raise CompilerError(f"The {phase} graph runs the collectives {found}, and the plan says {planned}.")
    in_flight: dict[fx.Node, set[object]] = {}
    for node in graph.nodes:
        if info(node).collective:
            if len(node.users) != 1 or not starts_collective(node):
                raise CompilerError(f"The result of {node.name} is used without a wait.")
            in_flight[node] = {storage_of(node), storage_of(arg(node, 0))}
        elif is_wait(node):
            in_flight.pop(arg(node, 0), None)
        elif mutates(node) and any(storage_of(arg(node, 0)) in buffers for buffers in in_flight.values()):
            raise CompilerError(f"{node.name} writes to a buffer that a collective is using.")
