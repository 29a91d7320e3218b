"""Matrix products, also in groups as a mixture of experts has them."""

import torch

from tpcompile.shards import pad_end

from .call import Call
from .local import Local
from .rule import Rule, rule, trailing

aten = torch.ops.aten


@rule(aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)
def matmul(call: Call) -> Rule:
    batch = "b" * (call.result.ndim - 2)
    factors, result = [batch + "mk", batch + "kn"], batch + "mn"
    if len(call.operands) == 2:
        return Rule.of(call, factors, [result], linear=[[0], [1]], is_contraction=True)
    return Rule.of(
        call,
        [trailing(result, call.operands[0]), *factors],
        [result],
        whole="" if call.named["beta"] == 1 else "k",
        linear=[[0, 1], [0, 2]],
        addend=0,
        is_contraction=True,
    )


@rule(aten.linalg_solve_triangular.default)
def solve(call: Call) -> Rule:
    labels = [*range(call.result.ndim - 2), None, None]
    return Rule.of(call, [trailing(labels, x) for x in call.operands], [labels])


@rule(aten._grouped_mm.default)
def grouped_matmul(call: Call) -> Rule:
    a, b, *offsets = call.operands
    ragged = {(2, 3): "gm", (3, 2): "gn", (2, 2): "gk"}.get((a.ndim, b.ndim), "")  # what the offsets divide
    return Rule.of(
        call,
        ["gmk"[-a.ndim :], "gkn"[-b.ndim :], *["g"] * len(offsets)],
        ["gmn"[-call.result.ndim :]],
        whole=ragged,
        linear=[[0], [1]],
        local=_multiply_aligned,
        is_contraction=True,
    )


def _multiply_aligned(local: Local) -> torch.Tensor:
    """The op takes only strides that are multiples of 16 bytes, which a shard need not have."""
    operands = list(local.call.operands)
    for i, (x, port) in enumerate(zip(operands[:2], local.rule.operands, strict=False)):
        ragged = [not local.rule.whole.isdisjoint(dim.factors) for dim in port.dims or ()]
        for dim in (dim for dim in (x.ndim - 2, x.ndim - 1) if not ragged[dim]):
            x = pad_end(x, dim, -x.shape[dim] % (16 // x.element_size()))
        by_columns = ragged[-1] or (not ragged[-2] and x.stride(-1) != 1)
        operands[i] = x.mT.contiguous().mT if by_columns else x.contiguous()
    product, (*_, rows, columns) = local.call.with_operands(operands).run(), local.shape()
    return product.narrow(-2, 0, rows).narrow(-1, 0, columns)
