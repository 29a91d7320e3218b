"""Replaces FlexAttention's higher-order ops with the ops of `rules/flex.py`, and back."""

import ast
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate

from tpcompile.compat import prims
from tpcompile.compat.flex import FLEX_ATTENTION, FLEX_ATTENTION_BACKWARD
from tpcompile.rules import shape_of
from tpcompile.rules.flex import FLEX, FLEX_BACKWARD

from ...ir.node import replace_node
from ...ir.program import (
    Program,
    insert_before,
    is_tensor,
    is_view,
    named_arguments,
    nodes_in,
    provenance,
    results_of,
    tensor_operands,
    value_of,
)
from ...ir.recorder import Recorder
from ...lowering.partitioning import kept_copy
from .functions import Function

# PyTorch's ops take their tensors, the score function (and its backward), and then these.
_BLOCK_MASK, _SCORE_CAPTURES, _MASK_CAPTURES = -5, -2, -1
# In the text of the arguments, these stand for the next tensor, the next size, and the graph of a function.
_TENSOR, _SIZE, _GRAPH = "<tensor>", "<size>", "<graph>"


def hide_flex(program: Program) -> None:
    recorder = Recorder(program.graph, program.fake_mode)
    for node in [x for x in program.graph.nodes if x.target in (FLEX_ATTENTION, FLEX_ATTENTION_BACKWARD)]:
        others = (x for x in node.all_input_nodes if x.op != "get_attr" and not is_tensor(x))
        if all(isinstance(value_of(x), int | torch.SymInt) for x in others):
            _hide(program.module, node, recorder)


def _hide(module: fx.GraphModule, node: fx.Node, recorder: Recorder) -> None:
    args: Any = node.args
    is_backward = node.target is FLEX_ATTENTION_BACKWARD
    captures = [*args[_SCORE_CAPTURES], *args[_MASK_CAPTURES]]
    numbers = [number for number, x in enumerate(captures) if is_tensor(x)]
    results = [results_of(node).get(i) for i in range(3)]
    trained = []
    if is_backward and (gradients := results_of(node).get(3)):
        given = [number for number in numbers if number < len(args[_SCORE_CAPTURES])]
        trained = [i for i, number in enumerate(given) if is_tensor(value_of(gradients)[number])]
        results += [results_of(gradients).get(given[i]) for i in trained]
    words = _indexed_dimensions(module, args, is_backward)
    settings = [words[number] for number in numbers], repr(_plain(fx.map_arg(args, _marker)))

    def call(tensors: list[Any], blocks: list[Tensor], captured: list[Tensor], sizes: list[Any]) -> Any:
        query = tensors[0]
        dtype = torch.int64 if query.is_cpu else torch.int32  # as the functions get them on one device
        indices = [torch.arange(size, dtype=dtype, device=query.device) for size in query.shape[:2]]
        operands = (*tensors, blocks, captured, *indices, sizes, *settings)
        return FLEX_BACKWARD(*operands, trained) if is_backward else FLEX(*operands)

    sizes = [x for x in nodes_in(args) if x.op != "get_attr" and not is_tensor(x)]
    blocks = [x for x in args[_BLOCK_MASK] if is_tensor(x)]
    tensors = list(args[: 7 if is_backward else 3])
    made = recorder.insert(node, call, tensors, blocks, [captures[number] for number in numbers], sizes)
    for old, new in zip(results, made, strict=True):
        if old is not None:
            replace_node(old, new)
    _erase(node)


def _marker(node: fx.Node) -> str:
    return _TENSOR if is_tensor(node) else f"{_GRAPH}{node.target}" if node.op == "get_attr" else _SIZE


def _plain(value: Any) -> Any:
    """With FX's containers as Python's own."""
    if isinstance(value, dict):
        return {key: _plain(x) for key, x in value.items()}
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value


def _erase(node: fx.Node) -> None:
    for user in list(node.users):
        _erase(user)
    attributes = [x for x in node.all_input_nodes if x.op == "get_attr" and len(x.users) == 1]
    for each in (node, *attributes):
        each.graph.erase_node(each)


def _functions(module: fx.GraphModule, args: Sequence[Any], is_backward: bool) -> dict[int, list[Function]]:
    """By the place of what they capture among the arguments."""

    def graph(node: fx.Node) -> fx.GraphModule:
        return operator.attrgetter(str(node.target))(module)

    scores = [Function(graph(args[7]), True), Function(graph(args[8]), True, True)] if is_backward else []
    return {
        _SCORE_CAPTURES: scores or [Function(graph(args[3]), True)],
        _MASK_CAPTURES: [Function(graph(args[_BLOCK_MASK][-1]), False)],
    }


def _indexed_dimensions(module: fx.GraphModule, args: Sequence[Any], is_backward: bool) -> list[str]:
    """A word for each capture, as `rules/flex.py` describes. A bias for each head can then stay split."""
    counts = dict(zip("bh", shape_of(value_of(args[0])), strict=False))
    words = []
    for place, functions in _functions(module, args, is_backward).items():
        for number, capture in enumerate(args[place]):
            shape = shape_of(value_of(capture)) if is_tensor(capture) else ()
            word = ["."] * len(shape)
            # A function's graph has no names for the sizes of a share of a dynamic tensor.
            for letter in counts if all(isinstance(size, int) for size in shape) else ():
                for dim in (dim for dim, size in enumerate(shape) if size == counts[letter] != 1):
                    if letter not in word and all(f.always_indexes(number, dim, letter) for f in functions):
                        word[dim] = letter if word[dim] == "." else word[dim]
            words.append("".join(word))
    return words


def restore_flex(program: Program) -> None:
    nodes = [node for node in program.graph.nodes if node.target in (FLEX, FLEX_BACKWARD)]
    recorder = Recorder(program.graph, program.fake_mode)
    for node in nodes:
        call = _restore(program.module, node)
        if program.options.codegen == "inductor" and program.mesh.device_type == "cpu":
            _store_operands(call, recorder)
    if nodes:
        program.graph.eliminate_dead_code()


def _store_operands(call: fx.Node, recorder: Recorder) -> None:
    """Inductor's CPU kernel fails on views of queries and keys, and on captures that it has not stored."""

    def stored(x: fx.Node) -> fx.Node:
        if not is_tensor(x) or x.op == "placeholder":
            return x
        return recorder.insert(call, lambda x: kept_copy(x.contiguous()), x)

    heads = [recorder.insert(call, kept_copy, x) if is_view(x) else x for x in nodes_in(call.args[:2])]
    call.args = (*heads, *call.args[2:_BLOCK_MASK], *fx.map_arg(call.args[_BLOCK_MASK:], stored))


def _restore(module: fx.GraphModule, node: fx.Node) -> fx.Node:
    named, is_backward = named_arguments(node), node.target is FLEX_BACKWARD
    tensors, sizes = iter(tensor_operands(node)), iter(named["sizes"])

    def attribute(name: str) -> fx.Node:
        with module.graph.inserting_before(node):
            found = module.graph.create_node("get_attr", name)
        found.meta.update(provenance(node))
        return found

    def fill(x: Any) -> Any:
        if isinstance(x, str) and x.startswith(_GRAPH):
            return attribute(x.removeprefix(_GRAPH))
        return next(tensors) if x == _TENSOR else next(sizes) if x == _SIZE else x

    args = list(map_aggregate(ast.literal_eval(named["arguments"]), fill))
    places = [number for number, x in enumerate(args[_SCORE_CAPTURES]) if is_tensor(x)]
    words = iter(named["indexed"])
    tables = {letter: named[name] for letter, name in (("b", "batches"), ("h", "heads"))}
    tables = {letter: table for letter, table in tables.items() if not _counts_from_zero(table)}
    graphs = []
    for place, functions in _functions(module, args, is_backward).items():
        own = [next(words) if is_tensor(x) else "" for x in args[place]]
        copies = [function.on_a_share([*map(value_of, args[place])], own) for function in functions]
        for letter, table in tables.items():
            if any(uses[letter] for _, uses in copies):
                args[place] = (*args[place], table)
                for function, uses in copies:
                    function.look_up(letter, value_of(table), uses[letter])
        graphs += [attribute(_register(module, function.module)) for function, _ in copies]
    args[_BLOCK_MASK] = (*args[_BLOCK_MASK][:-1], graphs.pop())
    args[_BLOCK_MASK - len(graphs) : _BLOCK_MASK] = graphs
    values = list(value_of(node))
    if is_backward:
        trained = {places[number]: 3 + i for i, number in enumerate(named["trained"])}
        count = len(args[_SCORE_CAPTURES])
        values[3:] = [tuple(values[trained[i]] if i in trained else None for i in range(count))]
    target = FLEX_ATTENTION_BACKWARD if is_backward else FLEX_ATTENTION
    call = insert_before(node, target, tuple(args), tuple(values))
    for number, result in results_of(node).items():
        if number < 3:
            result.args = (call, number)
        else:
            gradients = insert_before(node, operator.getitem, (call, 3), values[3])
            result.args = (gradients, places[named["trained"][number - 3]])
    module.graph.erase_node(node)
    return call


def _counts_from_zero(indices: fx.Node) -> bool:
    """Whether a rank's own indices are the global ones."""
    is_range = indices.target is prims.iota.default
    return is_range and (indices.kwargs["start"], indices.kwargs["step"]) == (0, 1)


def _register(module: fx.GraphModule, function: fx.GraphModule) -> str:
    function.recompile()
    names = (f"flex_function_{number}" for number in itertools.count())
    name = next(name for name in names if not hasattr(module, name))
    module.add_submodule(name, function)
    return name
