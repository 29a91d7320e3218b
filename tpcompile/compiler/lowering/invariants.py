"""Invariants whose breach would be a wrong number or a hang."""

import operator

from torch import fx

from tpcompile.api.report import Phase, Report
from tpcompile.compiler.ir.program import (
    Program,
    arg,
    is_wait,
    mutates,
    starts_collective,
    storage_of,
    tensor_operands,
)
from tpcompile.errors import CompilerError

from .reshard import move


def verify_layouts(program: Program) -> None:
    """Every op reads its operands in the layouts that they have."""
    program.graph.lint()
    for node in program.graph.nodes:
        if node.target is move:
            wanted = [each.step.source for each in node.meta["moves"]]
        elif node.target is operator.getitem and arg(node, 0).target is move:
            _expect(node, node, arg(node, 0).meta["moves"][arg(node, 1)].step.target)
            continue
        elif "strategy" in node.meta:
            wanted = node.meta["strategy"].operands
        else:
            continue
        for operand, layout in zip(tensor_operands(node), wanted, strict=True):
            _expect(node, operand, layout)


def _expect(user: fx.Node, node: fx.Node, layout: object) -> None:
    if node.meta.get("layout") != layout:
        raise CompilerError(
            f"{user.name} takes {node.name} as [{layout}], but it is [{node.meta.get('layout')}]."
        )


def verify_half(graph: fx.Graph, report: Report, phase: Phase) -> None:
    """The half has the planned collectives in the planned order, and none is disturbed in flight."""
    graph.lint()
    planned = [i for i, collective in enumerate(report.collectives) if collective.phase == phase]
    found = [node.meta["collective"] for node in graph.nodes if "collective" in node.meta]
    if found != planned:
        raise CompilerError(f"The {phase} graph runs the collectives {found}, and the plan says {planned}.")
    in_flight: dict[fx.Node, set[object]] = {}
    for node in graph.nodes:
        if "collective" in node.meta:
            if len(node.users) != 1 or not starts_collective(node):
                raise CompilerError(f"The result of {node.name} is used without a wait.")
            in_flight[node] = {storage_of(node), storage_of(arg(node, 0))}
        elif is_wait(node):
            in_flight.pop(arg(node, 0), None)
        elif mutates(node) and any(storage_of(arg(node, 0)) in buffers for buffers in in_flight.values()):
            raise CompilerError(f"{node.name} writes to a buffer that a collective is using.")
