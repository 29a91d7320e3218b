"""Computes one value of the graph of whole tensors, from the nearest values that the ranks computed."""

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

from .assembly import Whole
from .rounding import is_inexact, jittered, wide_type, widened
from .watch import UNINITIALIZED

_READ_MEMORY = (aten.as_strided.default, aten.as_strided_scatter.default)


class OpGroup(NamedTuple):
    """`ops` lead from `inputs` to the last of them. They are several where a kernel fused them."""

    ops: list[fx.Node]
    inputs: dict[fx.Node, Any]  # tensors as `Whole`s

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

    def plain(self) -> torch.Tensor:
        """As one device computes it."""
        return self._evaluate(_run, lambda node, x, scale: x.to(value_of(node).dtype))

    def exact(self) -> torch.Tensor:
        return self._evaluate(_run_wide, lambda node, x, scale: widened(x))

    def rounded_afresh(self, generator: torch.Generator) -> torch.Tensor:
        """In float64, with each input and each op's result moved by up to one rounding of its own type."""

        def settle(node: fx.Node, x: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
            is_rounded = is_inexact(x) and (node in self.inputs or not only_renames(node))
            return jittered(x, value_of(node).dtype, generator, scale) if is_rounded else widened(x)

        return self._evaluate(_run_wide, settle)

    def _evaluate(self, run: Callable[..., Any], settle: Callable[..., torch.Tensor]) -> torch.Tensor:
        values = {
            node: settle(node, laid_out_like(x.value, value_of(node)), x.scale) if isinstance(x, Whole) else x
            for node, x in self.inputs.items()
        }
        for node in self.ops:
            result = run(node, *fx.map_arg((node.args, node.kwargs), values.__getitem__))
            values[node] = settle(node, result, None) if is_tensor(node) else result
        return values[self.ops[-1]]


def only_renames(node: fx.Node) -> bool:
    """Whether the node has the elements of its operand."""
    if node.target is operator.getitem:
        return only_renames(arg(node, 0))
    return node.target in (move, constrain) or getattr(node.target, "is_view", False)


def maker_of(node: fx.Node) -> fx.Node:
    return arg(node, 0) if node.target is operator.getitem else node


def is_given(node: fx.Node) -> bool:
    """Inputs, and results that the operands' values do not decide. They are only compared between ranks."""
    maker = maker_of(node)
    communicates = maker.target is FROM_SHARDS or getattr(maker.target, "namespace", "") == collectives.name
    is_undecided = maker.target in (*UNINITIALIZED, *_READ_MEMORY) or is_random(maker)
    return communicates or is_undecided or maker.op != "call_function"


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
