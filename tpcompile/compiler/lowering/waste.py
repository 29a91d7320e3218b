"""Names the products that several ranks compute alike, and the weights that travel against their plan.

Backward mirrors forward, so only forward is listed.
"""

import math

from torch import fx

from tpcompile.api.report import Note
from tpcompile.runtime.annotation import Annotation, annotation_of
from tpcompile.runtime.boundary import FROM_SHARDS

from ..cost.products import is_heavy_op
from ..ir.node import info, move_of, strategy_of
from ..ir.ops import communicates
from ..ir.program import Program, arg, name_of, phase_of, value_of
from ..ir.source import module_of, source_line


def find_waste(program: Program) -> None:
    forward = [node for node in program.graph.nodes if phase_of(node) == "forward"]
    program.result.moved_weights += _moved_weights(forward)
    program.result.repeated_work += filter(None, (_repeated(program, node) for node in forward))


def _moved_weights(nodes: list[fx.Node]) -> list[Note]:
    gathering: dict[fx.Node, set[str]] = {}  # for what is made of weights alone, the axes that may move it
    notes = []
    for node in nodes:
        inputs = node.all_input_nodes
        if node.target is FROM_SHARDS and (annotation := annotation_of(arg(node, 1))).kind == "weight":
            gathering[node] = _gathering_axes(annotation, value_of(node).ndim)
        elif any(x in gathering for x in inputs) and all(x in gathering or info(x).is_weight for x in inputs):
            gathering[node] = set[str]().union(*(gathering.get(x, ()) for x in inputs))
            if communicates(node) and (each := move_of(node)).axis.name not in gathering[node]:
                reason = f"it takes an {each.step.kind} over {each.axis.name}: {each.cause}"
                notes += [Note(_reading_module(node), reason, each.source)] * (not each.step.reduces)
    return notes


def _gathering_axes(weight: Annotation, ndim: int) -> set[str]:
    by_expert = {weight.mesh[shard.axis].name for shard in weight.shards if shard.dim == 0 and ndim > 2}
    return {*weight.roles.fully_shard} - by_expert.intersection(weight.roles.expert_parallel)


def _reading_module(node: fx.Node) -> str:
    while not module_of(node) and node.users:
        node = next(iter(node.users))
    return module_of(node) or "the model"


def _repeated(program: Program, node: fx.Node) -> Note | None:
    """Along the axes that split none of a product's operands."""
    if info(node).strategy is None or not is_heavy_op(node) or _is_outer_product(node):
        return None
    used = {axis for layout in strategy_of(node).operands for axis in layout.axes}
    if not (idle := [axis for axis in program.mesh.axes if axis not in used and axis.size > 1]):
        return None
    ranks, names = math.prod(axis.size for axis in idle), " and ".join(axis.name for axis in idle)
    reason = f"{ranks} ranks along {names} each compute the same {name_of(node.target).strip('_')}"
    return Note(module_of(node) or "the model", reason, source_line(node))


def _is_outer_product(node: fx.Node) -> bool:
    """Such as that of RoPE's angles, which is as light as a pointwise op."""
    rule = info(node).rule
    return rule is not None and {rule.sizes[factor] for factor in rule.reduced} == {1}
