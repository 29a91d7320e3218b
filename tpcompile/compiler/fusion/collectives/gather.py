"""An all-gather, with the projections of the gathered rows."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from tpcompile.compat import aten
from tpcompile_kernels import collective as kernels
from tpcompile_kernels.mlp.reference import activate, activation_gradients
from tpcompile_kernels.projection.main_loop import MAX_PROJECTIONS
from tpcompile_kernels.projection.reference import rotate_some

from ...ir.program import arg, is_tensor, nodes_in, results_of, value_of
from ..matching import FusionDeclined, as_rows, outlives, readers
from ..projections import PRODUCTS, projection_at
from .chain import Chain, KernelGroup
from .rows import has_padding, moved_alike, moves_rows, sources_of

_OPS = torch.ops.tpcompile_kernels


class Reader(NamedTuple):
    """An op that is `epilogue` of the products of `x` by `weights`, and of `extras`."""

    node: fx.Node
    x: fx.Node
    weights: list[fx.Node]
    biases: list[fx.Node | None]
    inputs_first: bool = False  # of the weights' two dimensions
    epilogue: Callable[..., Sequence[Any]] = list
    extras: Sequence[Any] = ()


def _reader(node: fx.Node) -> Reader | None:
    """A kernel's own epilogue is left to Inductor: hiding the gather is worth more than keeping that."""
    args: Any = node.args
    if node.target in (aten.mm.default, aten.addmm.default):
        found = projection_at(node)
        return found and Reader(node, found.x, [found.weight], [found.bias], inputs_first=True)
    if node.target is _OPS.skinny_forward.default:
        return Reader(node, args[0], [args[1]], [args[2]])
    if node.target is _OPS.qkv_forward.default:
        return Reader(node, args[0], args[1], args[2], epilogue=rotate_some, extras=args[3:])
    if node.target is _OPS.mlp_forward.default:
        count = 1 + (args[2] is not None)
        return Reader(node, args[0], [*args[1:3][:count]], [*args[3:5][:count]], False, _activated, args[5:6])
    return Reader(
        node, args[0], [args[1]], [None], True, lambda ys, *xs: activation_gradients(*ys, *xs), args[2:]
    )


def _activated(products: list[Tensor], activation: str) -> list[Tensor]:
    return [activate(products[0], next(iter(products[1:]), None), activation), *products]


_READERS = (
    *PRODUCTS,
    *(op.default for op in (_OPS.skinny_forward, _OPS.qkv_forward, _OPS.mlp_forward, _OPS.mlp_backward)),
)


def _readers(chain: Chain, start: fx.Node, wait: fx.Node, ranks: int) -> list[Reader]:
    chosen: list[Reader] = []
    for reader in filter(None, map(_reader, readers(wait, *_READERS, through=moves_rows))):
        fits = sum(len(each.weights) for each in (*chosen, reader)) <= MAX_PROJECTIONS
        if fits and sources_of(reader.x) == {wait} and not has_padding(reader.x):
            weights, biases = _kernel_operands([*chosen, reader], lambda x: fx.map_arg(x, value_of))
            with contextlib.suppress(FusionDeclined):
                if not kernels.all_gather_gemm_declines(value_of(reader.x), weights, biases, ranks):
                    chain.fuser.bring_before(start, [reader.weights, reader.biases])
                    chosen.append(reader)
    return chosen


def _kernel_operands(chosen: list[Reader], values: Callable[[Any], Any]) -> tuple[list[Tensor], list[Any]]:
    weights = [w.t() if each.inputs_first else w for each in chosen for w in values(each.weights)]
    biases = [None if bias is None else bias.flatten() for each in chosen for bias in values(each.biases)]
    return weights, biases


def lower(chain: Chain, start: fx.Node, wait: fx.Node, group: KernelGroup) -> None:
    fuser, chosen = chain.fuser, _readers(chain, start, wait, group.ranks)
    keep = outlives(wait.users, [each.node for each in chosen])
    factors = nodes_in([(each.weights, each.biases) for each in chosen])

    def kernel(x: Tensor, values: list[Tensor], after: Any) -> Any:
        known = dict(zip(factors, values, strict=True))
        weights, biases = _kernel_operands(chosen, lambda nodes: fx.map_arg(nodes, known.get))
        if not chosen:
            weights, biases = [x.new_zeros((0, x.shape[-1]))], [None]
        products, gathered, token = group.ops.all_gather_gemm(
            as_rows(x), weights, biases, keep, group.name, group.ranks, after
        )
        return gathered, *products[: len(weights) * bool(chosen)], token

    count = sum(len(each.weights) for each in chosen)
    name = group.kernel_name("all_gather_gemm" if chosen else "all_gather")
    gathered, *products = chain.insert(name, start, kernel, [arg(start, 0), factors], [None] * (1 + count))
    for each in chosen:
        own = [moved_alike(fuser, each.x, wait, products.pop(0), each.node) for _ in each.weights]
        results = fuser.emit(each.node, each.epilogue, own, *each.extras)
        for i, old in ({0: each.node} if is_tensor(each.node) else results_of(each.node)).items():
            if old.users:
                fuser.substitute(old, results[i])
        fuser.withdraw(each.node)
    if keep:
        fuser.substitute(wait, gathered)
