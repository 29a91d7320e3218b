"""Writes out each call of a `nested_compile_region`. Left as one op, it could be neither split nor fused."""

from typing import Any

import torch
from torch import fx

from tpcompile.api.report import Note
from tpcompile.compiler.ir.dynamo_graph import all_nodes, example_of, outputs_of, parts_of
from tpcompile.compiler.ir.source import source_line
from tpcompile.errors import ShardingError
from tpcompile.runtime.boundary import FROM_SHARDS, MARK

from .compilation import Compilation


def inline_regions(compilation: Compilation) -> None:
    notes = []
    for part in reversed(parts_of(compilation.module)):
        while calls := part.graph.find_nodes(
            op="call_function", target=torch.ops.higher_order.invoke_subgraph
        ):
            reason = "each call is compiled in its place, so that the passes see inside it"
            notes += [Note("nested_compile_region", reason, source_line(call)) for call in calls]
            for name in {_inline(part, call) for call in calls}:
                part.delete_submodule(name)
            part.recompile()
    compilation.result.declined += dict.fromkeys(notes)


def _inline(part: Any, call: Any) -> str:
    """Returns the name of the region's body."""
    attribute, _, *operands = call.args
    body = part.get_submodule(attribute.target)
    copies = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
    _check_placements(call, body, copies)
    with part.graph.inserting_before(call):
        for node in (node for node in body.graph.nodes if node.op not in ("placeholder", "output")):
            copies[node] = part.graph.node_copy(node, copies.__getitem__)
            if node.op == "get_attr":
                copies[node].target = f"{attribute.target}_{node.target}"
                setattr(part, copies[node].target, getattr(body, node.target))
    results = fx.map_arg(outputs_of(body), copies.__getitem__)
    for pick in list(call.users):
        pick.replace_all_uses_with(results[pick.args[1]])
        part.graph.erase_node(pick)
    part.graph.erase_node(call)
    if not attribute.users:
        part.graph.erase_node(attribute)
    return attribute.target


def _check_placements(call: fx.Node, body: fx.GraphModule, operands: dict[fx.Node, Any]) -> None:
    """Dynamo may trace a nested region for one layer and use it for all, with the first one's annotations."""
    if any(node.target in (FROM_SHARDS, MARK) for node in all_nodes(body)):
        for pair in operands.items():
            traced, given = (getattr(example_of(node), "placements", None) for node in pair)
            if traced != given:
                raise ShardingError(
                    f"The compile region at {source_line(call)} was traced with a weight stored as {traced}, "
                    f"and is used again with one stored as {given}. Split its layers alike, or remove "
                    "nested_compile_region."
                )
