"""Names the products that several ranks compute alike, and the weights that travel against their plan."""

import math
from collections.abc import Iterable

from torch import fx

from tpcompile.api.report import Note
from tpcompile.layout import Axis
from tpcompile.runtime.annotation import annotation_of
from tpcompile.runtime.boundary import FROM_SHARDS

from ..cost.products import is_heavy_op
from ..ir.node import info, move_of, strategy_of
from ..ir.ops import communicates
from ..ir.program import Program, arg, name_of, phase_of
from ..ir.source import module_of, source_line


def find_waste(program: Program) -> None:
    """Backward mirrors forward, so only forward is listed."""
    stored: dict[fx.Node, frozenset[str]] = {}  # of what follows from weights alone: the axes that may gather it
    axes = [axis for axis in program.mesh.axes if axis.size > 1]
    for node in (node for node in program.graph.nodes if phase_of(node) == "forward"):
        if node.target is FROM_SHARDS and (annotation := annotation_of(arg(node, 1))).kind == "weight":
            roles = annotation.roles
            by_expert = {annotation.mesh[x.axis].name for x in annotation.shards if x.dim == 0}
            is_expert = len(strategy_of(node).results[0].shape) > 2
            stored[node] = frozenset(roles.fully_shard) - (by_expert & {*roles.expert_parallel} if is_expert else set())
        elif (inputs := node.all_input_nodes) and all(x in stored or info(x).is_weight for x in inputs):
            if sources := [stored[x] for x in inputs if x in stored]:
                stored[node] = frozenset[str]().union(*sources)
        if communicates(node) and node in stored:
            each = move_of(node)
            if each.axis.name not in stored[node] and not each.step.reduces:
                reason = f"an {each.step.kind} over {each.axis.name} moves it, since {each.cause}"
                program.result.moved_weights.append(Note(_reader(node), reason, each.source))
        elif info(node).strategy and _sums_products(node) and (idle := _repeating_axes(node, axes)):
            ranks, names = math.prod(axis.size for axis in idle), " and ".join(axis.name for axis in idle)
            reason = f"{ranks} ranks along {names} each compute the same {name_of(node.target).strip('_')}"
            program.result.repeated_work.append(Note(module_of(node) or "the model", reason, source_line(node)))


def _sums_products(node: fx.Node) -> bool:
    """An outer product, such as that of RoPE's angles, is as light as any pointwise op."""
    rule = info(node).rule
    return is_heavy_op(node) and not (rule and rule.reduced and all(rule.sizes[x] == 1 for x in rule.reduced))


def _repeating_axes(node: fx.Node, axes: Iterable[Axis]) -> list[Axis]:
    """Those along which no operand of an op is split."""
    used = {axis for layout in strategy_of(node).operands for split in layout.splits for axis in split.axes}
    return [axis for axis in axes if axis not in used]


def _reader(node: fx.Node) -> str:
    while not module_of(node) and node.users:
        node = next(iter(node.users))
    return f"a weight of {module_of(node) or 'the model'}"
