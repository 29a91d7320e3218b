"""Each implementation of a collective and the op that it fuses with, on inputs whose results are exact."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tpcompile_kernels.collective  # noqa: F401  # registers the ops
from tpcompile.compat import collectives, tree_leaves
from tpcompile_kernels.runtime.ops import CALL_SITES

from . import symmetric

PROCESS_GROUP, KERNELS, SYMMETRIC = "the process group", "our kernels", "PyTorch's symmetric memory"
_ONES = 8  # in each row of a weight. Summed over 16 ranks, so few are still exact in bfloat16.

# Takes the name under which our kernels know the group. All results are exact, apart from a norm's.
Contender = Callable[[str], Sequence[Tensor]]


class RacedCollective(NamedTuple):
    """A collective of a graph, at any number of tokens."""

    kind: str
    dtype: torch.dtype
    width: int
    features: int  # of this rank's share of the matmul that it fuses with, or 0
    has_norm: bool = False  # after an all-reduce
    has_shadow: bool = False  # the weight's gradient is computed meanwhile, and hides an unfused collective

    def __str__(self) -> str:
        return f"{self.kind} of width {self.width}"


def contenders(site: RacedCollective, tokens: int, group: str, ranks: int, seed: int) -> dict[str, Contender]:
    generator = torch.Generator("cuda").manual_seed(seed)

    def signs(*shape: int) -> Tensor:
        return torch.randint(-1, 2, shape, generator=generator, device="cuda", dtype=site.dtype)

    def weight(rows: int, columns: int) -> Tensor:
        zeros = torch.zeros((rows, columns), device="cuda", dtype=site.dtype)
        chosen = torch.randint(max(1, columns), (rows, _ONES), generator=generator, device="cuda")
        return zeros.scatter_(1, chosen, 1) if columns else zeros

    rows = -(-tokens // ranks)
    if site.kind == "all_reduce":
        return _all_reduces(site, signs(tokens, site.width), group, ranks)
    if site.kind == "all_gather":
        return _gathers(signs(rows, site.width), weight(site.features, site.width), group, ranks)
    x = signs(ranks, rows, site.features or site.width)
    return _scatters(site, x, weight(site.width, site.features), group, ranks)


def _kernel(name: str, *arguments: object) -> Sequence[Any]:
    """Called as Inductor's code calls it."""
    key = tuple((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in tree_leaves(arguments))
    return CALL_SITES[name, (), key](*arguments)


def _all_reduces(site: RacedCollective, x: Tensor, group: str, ranks: int) -> dict[str, Contender]:
    norming = (torch.ones_like(x), torch.ones_like(x[0]), None, 1e-5, False, 0.0, x.dtype)

    def finished(total: Tensor) -> Sequence[Tensor]:
        return _kernel("norm_forward", total, *norming)[1::-1] if site.has_norm else [total]

    def in_kernels(peers: str) -> Sequence[Tensor]:
        if site.has_norm:
            return _kernel("all_reduce_norm", x, *norming, peers, ranks, None)[1::-1]
        return _kernel("all_reduce", x, peers, ranks, None)[:1]

    # A graph reduces in place. The sums grow from round to round, which changes no time.
    partial, wait = x.clone(), collectives.wait_tensor
    return {
        PROCESS_GROUP: lambda _: finished(wait(collectives.all_reduce_(partial, "sum", group))),
        KERNELS: in_kernels,
        SYMMETRIC: lambda _: finished(symmetric.all_reduce(x, group, ranks, None)[0]),
    }


def _gathers(x: Tensor, weight: Tensor, group: str, ranks: int) -> dict[str, Contender]:
    def by_process_group(_: str) -> Sequence[Tensor]:
        gathered = collectives.wait_tensor(collectives.all_gather_into_tensor(x, ranks, group))
        return [gathered.view(ranks, *x.shape) @ weight.T, gathered.view(ranks, *x.shape)]

    def fused(op: Callable[..., Any], name: str) -> Sequence[Tensor]:
        products, gathered, _ = op(x, [weight], [None], True, name, ranks, None)
        return [products[0], gathered]

    return {
        PROCESS_GROUP: by_process_group,
        KERNELS: functools.partial(fused, functools.partial(_kernel, "all_gather_gemm")),
        SYMMETRIC: lambda _: fused(symmetric.all_gather_gemm, group),
    }


def _scatters(
    site: RacedCollective, x: Tensor, weight: Tensor, group: str, ranks: int
) -> dict[str, Contender]:
    inputs = x.new_ones((ranks * x.shape[1], site.width * site.has_shadow))

    def overlapped(total: Tensor) -> Tensor:
        if site.has_shadow:
            torch.mm(x.flatten(0, 1).T, inputs)
        return total

    def by_process_group(_: str) -> Sequence[Tensor]:
        partial = (x @ weight.T if site.features else x).flatten(0, 1)
        started = collectives.reduce_scatter_tensor(partial, "sum", ranks, group)
        return [collectives.wait_tensor(overlapped(started))]

    def in_kernels(peers: str) -> Sequence[Tensor]:
        call = ("gemm_reduce_scatter", [x], [weight]) if site.features else ("reduce_scatter", x)
        return [overlapped(_kernel(*call, peers, ranks, None)[0])]

    def in_symmetric_memory(_: str) -> Sequence[Tensor]:
        if site.features:
            return [overlapped(symmetric.gemm_reduce_scatter([x], [weight], group, ranks, None)[0])]
        return [symmetric.reduce_scatter(x, group, ranks, None)[0]]

    return {PROCESS_GROUP: by_process_group, KERNELS: in_kernels, SYMMETRIC: in_symmetric_memory}
