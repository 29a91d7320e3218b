"""Puts the experts' op in the place of each mixture that a forward graph spells out."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from tpcompile.api.report import Note
from tpcompile.compat import aten, detect_fake_mode
from tpcompile.experts.ops import experts_forward, sort_slots

from ...ir.program import mutates, provenance, storage_of
from ...ir.recorder import Recorder
from ...ir.source import source_line
from .match import ANY_FLOAT, GROUPED_PRODUCTS, Mixture, match
from .slots import Mismatch, forms, origin
from .values import Reader, Value, fake_of, grad_modes, spelling_of

_SUMS = ("sum", "bmm", "matmul", "index_add", "scatter_add", "index_put")
_INDEXING = ("getitem", "index", "index_select")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def replace_experts(module: fx.GraphModule) -> list[Note]:
    """Returns why the other grouped products stay. What the model spelt out is left behind, unused."""
    graph = module.graph
    products = [node for node in graph.nodes if _spelt(node, GROUPED_PRODUCTS)]
    if not products and not any(map(_indexes_weights, graph.nodes)):
        return []
    # Where autograd is switched on the way, the op would give other gradients. Indices have none.
    modes, found, reasons = grad_modes(graph), {}, dict[fx.Node, str]()
    tracked = [x for x in graph.nodes if any(map(_requires_grad, x.all_input_nodes))]
    readers = {on: Reader(graph, {x for x in tracked if modes[x] != on}) for on in (True, False)}
    for node in (x for x in graph.nodes if _spelt(x, _SUMS) and isinstance(fake_of(x), Tensor)):
        reader = readers[modes[node]]
        try:
            mixture = match(origin(reader.read(node, node.next), ANY_FLOAT))
            base = _node_of(mixture.base, reader, node, False) if mixture.base else None
            found[node] = *_as_function(mixture, reader, node), base
        except Mismatch as mismatch:
            reasons |= {node: str(mismatch)} if str(mismatch) else {}
    replaced: dict[fx.Node, fx.Node] = {}
    for node, (function, operands, base) in found.items():
        replaced[node] = _replace(node, function, *fx.map_arg((operands, base), lambda x: replaced.get(x, x)))
    if any("val" in node.meta for node in found):  # AOTAutograd does this for Dynamo's graph
        _drop_unused(graph)
    module.recompile()
    return _notes(products, list(found), reasons)


def _spelt(node: fx.Node, names: tuple[str, ...]) -> bool:
    return node.op in ("call_function", "call_method") and spelling_of(node).strip("_") in names


def _requires_grad(node: fx.Node) -> bool:
    return getattr(fake_of(node), "requires_grad", False)


def _indexes_weights(node: fx.Node) -> bool:
    is_batch = _spelt(node, _INDEXING) and getattr(fake_of(node), "ndim", 0) == 3
    return is_batch and any(getattr(fake_of(x), "ndim", 0) == 1 for x in node.all_input_nodes[1:])


def _drop_unused(graph: fx.Graph) -> None:
    """Also the writes to memory that nothing reads any more, which dead-code elimination keeps."""
    read = {storage_of(node) for node in graph.find_nodes(op="placeholder")}
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and not (mutates(node) and storage_of(node) in read):
            graph.erase_node(node)
        else:
            read.update(map(storage_of, node.all_input_nodes))


def _as_function(
    mixture: Mixture, reader: Reader, total: fx.Node
) -> tuple[Callable[..., Tensor], list[fx.Node]]:
    """What computes the experts' share of `total`, and from which nodes."""
    projections = [*mixture.inputs, mixture.output]
    biases = [each.bias for each in projections if each.bias]
    values = [mixture.x, mixture.ids, mixture.scores, *(each.weight for each in projections), *biases]
    like = fake_of(total)
    dtype = mixture.output.weight.fake.dtype
    packing, activation, choices = mixture.packing, mixture.activation, mixture.choices
    result_dtype, middle = like.dtype, like.shape[1:-1]
    kinds = [(each.is_by_output, each.bias is not None) for each in projections]
    if like.dtype not in _FLOATS or dtype not in _FLOATS:
        raise Mismatch(f"its weights are {dtype}")

    def mixture_of_experts(x: Tensor, ids: Tensor, scores: Tensor, *others: Tensor) -> Tensor:
        rest = iter(others)
        *w_in, w_out = (
            next(rest).to(dtype).transpose(1, 1 if is_by_output else 2) for is_by_output, _ in kinds
        )
        *b_in, b_out = (next(rest).to(dtype) if has_bias else None for _, has_bias in kinds)
        b_both = torch.cat(b_in, 1) if len(b_in) > 1 and kinds[0][1] else b_in[0]  # type: ignore[arg-type]
        x, ids = x.flatten(0, -2).to(dtype), ids.reshape(-1, choices)
        slots = sort_slots(ids, 0, w_out.shape[0], ids.numel())
        weights = w_in[0], w_in[1] if len(w_in) > 1 else None, b_both, w_out, b_out
        y = experts_forward(x, scores.reshape(-1, choices), *slots, *weights, packing, activation)[0]
        return (y.view(-1, *middle, y.shape[1]) if middle else y).to(result_dtype)

    is_reshaped = [False, True, True, *[False] * (len(values) - 3)]
    return mixture_of_experts, [
        _node_of(x, reader, total, each) for x, each in zip(values, is_reshaped, strict=True)
    ]


def _node_of(value: Value, reader: Reader, at: fx.Node, in_any_shape: bool) -> fx.Node:
    """With `in_any_shape` the earliest matrix, so that a reshape which the op does not need is left out."""
    found = [x for x in forms(value) if reader.is_intact(x, at)]
    if in_any_shape:
        found = [x for x in found if x.fake.is_floating_point() == value.fake.is_floating_point()]
        found = [x for x in found if len(x.shape) == 2][-1:] or found
    else:
        found = [x for x in found if str(x.shape) == str(value.shape)]
    if not found or found[0].node is None:
        raise Mismatch("one of its operands is overwritten, or is made inside another op")
    return found[0].node


def _replace(
    total: fx.Node, function: Callable[..., Tensor], operands: list[fx.Node], base: fx.Node | None
) -> fx.Node:
    graph = total.graph
    if "example_value" in total.meta:  # AOTAutograd traces the function
        with graph.inserting_before(total):
            new = graph.call_function(function, tuple(operands))
        new.meta.update(total.meta)
    else:
        mode: Any = detect_fake_mode([fake_of(total)])
        with graph.inserting_before(total):
            new = Recorder(graph, mode).call(function, *operands, meta=provenance(total))
    if base is not None:
        add = aten.add_.Tensor if spelling_of(total).endswith("_") else aten.add.Tensor
        with graph.inserting_before(total):
            new = graph.call_function(add, (base, new))
        new.meta.update(total.meta)
    total.replace_all_uses_with(new)
    graph.erase_node(total)
    return new


def _notes(products: list[fx.Node], sums: list[fx.Node], reasons: dict[fx.Node, str]) -> list[Note]:
    if len(products) <= 3 * len(sums) and not reasons:
        return []
    notes = [Note("experts", reason, source_line(node)) for node, reason in reasons.items()]
    return notes or [
        Note("experts", "no weighted sum follows its grouped products", source_line(products[0]))
    ]
