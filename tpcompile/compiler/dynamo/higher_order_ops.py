"""Rewrites the bodies of higher-order ops that could not be compiled as Dynamo traced them."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from tpcompile.api.report import Note
from tpcompile.errors import ShardingError
from tpcompile.runtime.boundary import FROM_SHARDS, MARK

from ..ir.dynamo_graph import all_nodes, example_of, outputs_of, parts_of
from ..ir.source import source_line
from .compilation import Compilation

_REGION = torch.ops.higher_order.invoke_subgraph


def inline_regions(compilation: Compilation) -> None:
    """Writes out each call of a `nested_compile_region`. As one op, it could be neither split nor fused."""
    notes = []
    for part in reversed(parts_of(compilation.module)):
        while calls := part.graph.find_nodes(op="call_function", target=_REGION):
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


def separate_function_outputs(compilation: Compilation) -> None:
    """Repairs the body that torch 2.11 traces for an `autograd.Function` that writes its result in place.

    The body also returns the result of the write, which is the same tensor. Autograd gives the gradient to
    that output, which backward ignores, and so the function's inputs would get zeros.
    """
    for part in parts_of(compilation.module):
        for node in part.graph.nodes:
            if getattr(node.target, "__name__", "") == "autograd_function_apply":
                _separate(operator.attrgetter(node.args[0].target)(part))


def _separate(forward: fx.GraphModule) -> None:
    output: Any = forward.graph.output_node()
    (results, *others), firsts = output.args[0], dict[int, fx.Node]()
    if not isinstance(results, tuple | list):
        return
    separate = list(results)
    for i, node in enumerate(results):
        if isinstance(example_of(node), Tensor) and firsts.setdefault(id(example_of(node)), node) is not node:
            with forward.graph.inserting_before(output):
                separate[i] = forward.graph.call_method("clone", (node,))
    if separate != list(results):
        output.args = ((tuple(separate), *others),)
        forward.recompile()
