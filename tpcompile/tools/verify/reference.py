"""Computes one value of the graph of full tensors, from the nearest values that the ranks computed."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.node import map_aggregate

from tpcompile.compat import aten, collectives, tree_map_only
from tpcompile.compiler.importing.randomness import is_random
from tpcompile.compiler.ir.ops import constrain, move
from tpcompile.compiler.ir.program import arg, is_tensor, mutates, tensor_operands, value_of
from tpcompile.compiler.ir.recorder import laid_out_like
from tpcompile.runtime.boundary import FROM_SHARDS

from .assembly import Assembled
from .rounding import is_inexact, jittered, wide_type, widened
from .watch import UNINITIALIZED

_READ_MEMORY = (aten.as_strided.default, aten.as_strided_scatter.default)


class OpGroup(NamedTuple):
    """`ops` lead from `inputs` to the last of them. There are several if a kernel has fused them."""

    ops: list[fx.Node]
    inputs: dict[fx.Node, Any]  # a tensor is an `Assembled`

    @staticmethod
    def ending_in(last: fx.Node, known: Callable[[fx.Node], Any]) -> "OpGroup":
        """`known` gives a node's value, or None if it must be computed."""
        ops, inputs, stack = {last}, {}, list(last.all_input_nodes)
        while stack:
            if (node := stack.pop()) in ops or node in inputs:
                continue
            if (value := known(node)) is not None:
                inputs[node] = value
            else:
                ops.add(node)
                stack += node.all_input_nodes
        return OpGroup(sorted(ops), dict(sorted(inputs.items(), key=operator.itemgetter(0))))

    def as_on_one_device(self) -> torch.Tensor:
        return self._evaluate(_run, lambda node, x, scale: x.to(value_of(node).dtype))

    def in_float64(self) -> torch.Tensor:
        return self._evaluate(_run_wide, lambda node, x, scale: widened(x))

    def with_random_rounding(self, generator: torch.Generator) -> torch.Tensor:
        """In float64, with each input and each op's result moved by up to one rounding of its own type."""

        def convert(node: fx.Node, x: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
            is_rounded = is_inexact(x) and (node in self.inputs or not computes_nothing(node))
            return jittered(x, value_of(node).dtype, generator, scale) if is_rounded else widened(x)

        return self._evaluate(_run_wide, convert)

    def _evaluate(self, run: Callable[..., Any], convert: Callable[..., torch.Tensor]) -> torch.Tensor:
        values = dict(self.inputs)
        for node, x in self.inputs.items():
            if isinstance(x, Assembled):
                values[node] = convert(node, laid_out_like(x.value, value_of(node)), x.scale)
        for node in self.ops:
            result = run(node, *fx.map_arg((node.args, node.kwargs), values.__getitem__))
            values[node] = convert(node, result, None) if is_tensor(node) else result
        return values[self.ops[-1]]


def computes_nothing(node: fx.Node) -> bool:
    """Whether the node only passes on its operand's elements, as a view or a move does."""
    if node.target is operator.getitem:
        return computes_nothing(arg(node, 0))
    return node.target in (move, constrain) or getattr(node.target, "is_view", False)


def maker_of(node: fx.Node) -> fx.Node:
    return arg(node, 0) if node.target is operator.getitem else node


def is_given(node: fx.Node) -> bool:
    """Whether a value cannot be computed from its operands. It is then only compared between the ranks."""
    maker = maker_of(node)
    communicates = maker.target is FROM_SHARDS or getattr(maker.target, "namespace", "") == collectives.name
    is_undecided = _is_uninitialized(maker) or maker.target in _READ_MEMORY or is_random(maker)
    return communicates or is_undecided or maker.op != "call_function"


def _is_uninitialized(op: fx.Node) -> bool:
    """Also after a move, for which a rank may not have made the tensor at all."""
    return (
        _is_uninitialized(maker_of(op.all_input_nodes[0]))
        if op.target is move
        else op.target in UNINITIALIZED
    )


def _run(node: fx.Node, args: Any, kwargs: Any) -> Any:
    if is_given(node):
        raise LookupError(f"it needs {node.name}, which a rank did not keep")
    if mutates(node):
        args, kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
    op: Any = aten.reshape.default if node.target is aten.view.default else node.target
    return op(*args, **kwargs)


def _run_wide(node: fx.Node, args: Any, kwargs: Any) -> Any:
    if node.target is not aten.view.dtype:
        try:
            wide = map_aggregate((args, kwargs), lambda x: wide_type(x) if isinstance(x, torch.dtype) else x)
            return _run(node, *wide)
        except Exception:  # such as an op with no kernel for float64
            pass
    dtypes = (value_of(operand).dtype for operand in tensor_operands(node))
    return _run(
        node, *map_aggregate((args, kwargs), lambda x: x.to(next(dtypes)) if torch.is_tensor(x) else x)
    )
