"""A reduce-scatter, with the products whose sum it takes."""

from typing import Any

import torch
from torch import Tensor, fx

from tpcompile_kernels import collective as kernels
from tpcompile_kernels.projection.main_loop import MAX_PROJECTIONS

from ...ir.program import arg, value_of
from ..fuser import Fuser
from ..matching import constant_of, outlives
from ..projections import PRODUCTS, projection_at, terms_of
from .chain import Chain, KernelGroup
from .rows import moved_alike, sources_of

_SUM_OF_PRODUCTS = torch.ops.tpcompile_kernels.projection_backward_input.default
_SKINNY = torch.ops.tpcompile_kernels.skinny_forward.default

Pair = tuple[fx.Node, fx.Node]  # `x @ weight`


def _pairs(fuser: Fuser, term: fx.Node, start: fx.Node) -> list[Pair] | None:
    if term.target is _SUM_OF_PRODUCTS:
        return list(zip(arg(term, 0), arg(term, 1), strict=True))
    if term.target is _SKINNY:
        x, weight, bias = arg(term, 0), fuser.emit(start, torch.t, arg(term, 1)), arg(term, 2)
    elif term.target in PRODUCTS and (found := projection_at(term)):
        x, weight, bias = found.x, found.weight, found.bias
    else:
        return None
    if bias is None or constant_of(bias) == 0:
        return [(x, weight)]
    # One rank adds the bias, as one more product.
    ones_and_bias = fuser.emit(start, lambda x, b: (x.new_ones((x.shape[0], 1)), b.reshape(1, -1)), x, bias)
    return [(x, weight), ones_and_bias]


def lower(chain: Chain, start: fx.Node, wait: fx.Node, group: KernelGroup) -> None:
    fuser, stacked = chain.fuser, arg(start, 0)

    def by_rank(x: Tensor) -> Tensor:
        return x.reshape(group.ranks, *x.shape[1:]).flatten(1, -2)

    def plain(x: Tensor, after: Any) -> Any:
        return group.ops.reduce_scatter(by_rank(x), group.name, group.ranks, after)

    def fused(xs: list[Tensor], weights: list[Tensor], after: Any) -> Any:
        return group.ops.gemm_reduce_scatter(xs, [w.t() for w in weights], group.name, group.ranks, after)

    if len(sources := sources_of(stacked)) == 1:
        terms = terms_of(total := sources.pop())
        found = [_pairs(fuser, term, start) for term in terms]
        pairs = [pair for each in found for pair in each or ()]
        same_dtype = all(value_of(x).dtype == value_of(stacked).dtype for x, _ in pairs)
        if all(found) and len(pairs) <= MAX_PROJECTIONS and same_dtype and not outlives(terms, [start]):
            xs = [fuser.emit(start, by_rank, moved_alike(fuser, stacked, total, x, start)) for x, _ in pairs]
            weights = [weight for _, weight in pairs]
            values = [value_of(x) for x in xs], [value_of(weight).t() for weight in weights]
            if not kernels.gemm_reduce_scatter_declines(*values, group.ranks):
                chain.insert(group.kernel_name("gemm_reduce_scatter"), start, fused, [xs, weights], [wait])
                for term in terms:
                    fuser.withdraw(term)
                return
    chain.insert(group.kernel_name("reduce_scatter"), start, plain, [stacked], [wait])
