"""Calls that exercise every rule. Sizes that are multiples of DYNAMIC are also tried as symbolic."""

from collections.abc import Callable
from typing import Any

import torch

from tpcompile.blockwise.formula import Step, formula_text, value_number
from tpcompile.blockwise.ops import BLOCKWISE, BLOCKWISE_BACKWARD
from tpcompile.compat import aten, prims
from tpcompile.rules import Call

DYNAMIC = L = 7
FP8 = torch.float8_e4m3fn
SAMPLES: dict[str, Callable[[], Call]] = {}


def f(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float64)


def exact(*shape: int) -> torch.Tensor:
    """For ops that lack fp64: small whole numbers, whose sums no order rounds."""
    return ints(-9, 9, *shape).float()


def ints(low: int, high: int, *shape: int) -> torch.Tensor:
    return torch.randint(low, high, shape)


def sample(op: Any, make: Callable[..., list[Any]], **kwargs: Any) -> None:
    def call() -> Call:
        args = tuple(make())
        return Call(op, args, kwargs, op(*args, **kwargs))

    SAMPLES[f"{op}-{len(SAMPLES)}"] = call


op: Any
for op in (aten.alias, aten.detach, aten.clone, aten.lift_fresh_copy, aten.neg, aten.exp, aten.silu):
    sample(op.default, lambda: [f(L, 4)])
sample(aten._to_copy.default, lambda: [f(L, 4)], dtype=torch.float32)
sample(prims.convert_element_type.default, lambda: [f(L, 4), torch.int64])
sample(prims.device_put.default, lambda: [f(L, 4), torch.device("cpu")])
sample(prims.fma.default, lambda: [f(L, 4), f(L, 4), f(L, 4)])
sample(aten.copy.default, lambda: [f(L, 4), f(4)])
sample(aten.add.Tensor, lambda: [f(2, L, 4), f(L, 1)], alpha=2)
sample(aten.add.Tensor, lambda: [f(L, 4), 5])
sample(aten.sub.Tensor, lambda: [f(1, 6), f(1, 6)])
sample(aten.mul.Tensor, lambda: [f(L, 6), f(6)])
sample(aten.mul.Scalar, lambda: [f(L, 6), 3])
sample(aten.div.Tensor, lambda: [f(L, 6), f(L, 1)])
sample(aten.div.Tensor_mode, lambda: [f(L, 6), 2], rounding_mode="floor")
sample(aten.floor_divide.default, lambda: [ints(0, 99, L, 2), ints(1, 9, L, 2)])
sample(aten.where.self, lambda: [f(L, 1) > 0, f(L, 4), f()])
for op in (aten.complex, aten.polar):
    sample(op.default, lambda: [f(L, 4), f(L, 4)])
sample(aten._conj.default, lambda: [torch.complex(f(L, 4), f(L, 4))])
sample(aten.silu_backward.default, lambda: [f(L, 4), f(L, 4)])

for before, after in [
    ((2, L, 12), (2 * L, 12)),
    ((2 * L, 12), (2, L, 3, 4)),
    ((2, 2, 3, L), (2, 6, L)),
    ((6, 4), (4, 6)),
    ((3, 5, 4), (5, 3, 2, 2)),
    ((2, 1, 6), (2, 6)),
    ((1, L, 4), (L, 1, 4, 1)),
    ((L, 3), (3, L)),
    ((1, 1), ()),
]:
    sample(aten.view.default, lambda before=before, after=after: [f(*before), after])
sample(aten._unsafe_view.default, lambda: [f(2, L, 4), [2 * L, 4]])
sample(aten.reshape.default, lambda: [f(4, L).t(), [-1]])
sample(aten.unsqueeze.default, lambda: [f(L, 4), -2])
sample(aten.squeeze.default, lambda: [f(1, 4, 1, 2)])
sample(aten.squeeze.dim, lambda: [f(2, 1, L), 1])
sample(aten.squeeze.dims, lambda: [f(2, 1, 4), [0, 1]])
sample(aten.permute.default, lambda: [f(2, L, 4), [2, 0, -2]])
sample(aten.transpose.int, lambda: [f(2, L, 4), -1, 0])
sample(aten.t.default, lambda: [f(L, 4)])
sample(aten.expand.default, lambda: [f(2, 1, L), [3, 2, 4, -1]])
sample(aten.repeat.default, lambda: [f(L, 3), [1, 1, 2]])
sample(aten.unfold.default, lambda: [f(L, 6, 2), 1, 3, 2])
sample(aten.diagonal.default, lambda: [f(3, L, 4, 2), 1, 0, -2])
sample(aten.diagonal_scatter.default, lambda: [f(L, 3, 3), f(L, 2), -1, 1, 2])
sample(aten.view_as_complex.default, lambda: [f(L, 4, 2)])
sample(aten.view_as_real.default, lambda: [torch.view_as_complex(f(L, 4, 2))])
for dtype in (torch.int64, torch.complex128):
    sample(aten.view.dtype, lambda dtype=dtype: [f(L, 4), dtype])

sample(aten.cat.default, lambda: [[f(L, 8), f(L, 2), f(L, 2)], -1])
sample(aten.cat.default, lambda: [[f(L, 4), f(1, 4)]])
sample(aten.split.Tensor, lambda: [f(L, 12), 4, 1])
sample(aten.split_with_sizes.default, lambda: [f(12, L), [8, 2, 2]])
sample(aten.slice.Tensor, lambda: [f(L, 12), 1, 2, -4])
sample(aten.slice.Tensor, lambda: [f(L, 12), 1, 1, None, 2])
sample(aten.slice.Tensor, lambda: [f(L, 4), 0, 1])
sample(aten.slice.Tensor, lambda: [f(L, 4), 0, 0, 2**63 - 1])
sample(aten.slice.Tensor, lambda: [f(L, 4), 1])
sample(aten.slice_scatter.default, lambda: [f(L, 12), f(L, 4), 1, 8])
sample(aten.slice_scatter.default, lambda: [f(L, 4), f(L, 4), 0, 0, 2**63 - 1])
sample(aten.select.int, lambda: [f(3, L, 4), 0, -1])
sample(aten.unbind.int, lambda: [f(L, 3, 4), 1])
sample(aten.select_scatter.default, lambda: [f(3, L, 4), f(3, L), 2, 1])
sample(aten.constant_pad_nd.default, lambda: [f(L, 4, 3), [1, -1, 0, 0]])
sample(aten.constant_pad_nd.default, lambda: [f(L, 4), [1, 1], 2.0])

for op in (aten.sum, aten.mean, aten.max, aten.min, aten.prod, aten.argmax, aten.argmin, aten.amin):
    sample(op.default, lambda: [f(L, 3)])
for op in (aten.sum.dim_IntList, aten.mean.dim, aten.amax.default):
    sample(op, lambda: [f(2, L, 5), [0, -2], True])
    sample(op, lambda: [f(2, L, 1), [2]])
sample(aten.sum.dim_IntList, lambda: [f(L, 4) > 0, [0]])
sample(aten.histc.default, lambda: [f(L, 3), 4, -1, 1.5])
sample(aten.any.default, lambda: [f(L, 3) > 1.5])
sample(aten.any.dim, lambda: [f(L, 3) > 1, 0])
sample(aten.any.dims, lambda: [f(L, 3) > 1, [1], True])
for op in (aten.var.correction, aten.var_mean.correction):
    sample(op, lambda: [f(L, 5), [1]], keepdim=True)
for op in (aten.prod.dim_int, aten.max.dim, aten.min.dim, aten.sort.default, aten.median.dim):
    sample(op, lambda: [f(L, 5), 1])
for op in (aten.cumsum, aten.cumprod, aten.logcumsumexp, aten.cummax, aten.cummin):
    sample(op.default, lambda: [f(L, 5), -1])
sample(aten.sort.stable, lambda: [f(L, 5)], stable=True)
sample(aten.searchsorted.Tensor, lambda: [f(L, 5).sort().values, f(L, 4)], right=True)
sample(aten.searchsorted.Tensor, lambda: [f(5).sort().values, f(L, 4)])
sample(aten.bucketize.Tensor, lambda: [f(L, 4), f(5).sort().values])
for op in (aten.topk, aten.kthvalue):
    sample(op.default, lambda: [f(L, 5), 2])
sample(aten.glu.default, lambda: [f(L, 6)])
sample(aten.flip.default, lambda: [f(L, 5), [1]])
sample(prims.rev.default, lambda: [f(L, 5), [1]])


def positive_definite(*batch: int) -> torch.Tensor:
    root = f(*batch, 3, 3)
    return root @ root.mT + torch.eye(3)


for op in (aten.linalg_inv_ex, aten.linalg_cholesky_ex, aten.linalg_lu_factor_ex):
    sample(op.default, lambda: [positive_definite(L, 2)])
sample(aten.linalg_matrix_exp.default, lambda: [f(L, 3, 3)])
sample(aten._linalg_solve_ex.default, lambda: [positive_definite(L), f(L, 3, 4)])
sample(aten.linalg_lu_solve.default, lambda: [*torch.linalg.lu_factor(positive_definite(L)), f(L, 3, 4)])
sample(aten.cholesky_solve.default, lambda: [f(L, 3, 4), positive_definite(L)])

sample(aten.mm.default, lambda: [f(2 * L, 6), f(6, 5)])
sample(aten.mm.default, lambda: [f(1, 2 * L), f(2 * L, 4)])
sample(aten.bmm.default, lambda: [f(6, 3, L), f(6, L, 4)])
sample(aten.addmm.default, lambda: [f(4), f(3, L), f(L, 4)], alpha=2)
sample(aten.addmm.default, lambda: [f(L, 4), f(L, 6), f(6, 4)], beta=0.5)
sample(aten.baddbmm.default, lambda: [f(2, 1, 4), f(2, L, 3), f(2, 3, 4)])
sample(aten.linalg_solve_triangular.default, lambda: [f(L, 1, 3, 3), f(L, 2, 3, 4)], upper=True)

GROUP_ENDS = torch.tensor([3, 3, 16], dtype=torch.int32)
sample(aten._grouped_mm.default, lambda: [exact(16, 4), exact(3, 12, 4).mT, GROUP_ENDS])
sample(aten._grouped_mm.default, lambda: [exact(16, 4).mT, exact(16, 12), GROUP_ENDS])
sample(aten._grouped_mm.default, lambda: [exact(3, 6, 4), exact(4, 16), GROUP_ENDS])
sample(aten._grouped_mm.default, lambda: [exact(3, L, 4), exact(3, 4, 8)])
sample(
    aten._scaled_mm.default,
    lambda: [exact(L, 32).to(FP8), exact(48, 32).to(FP8).mT, torch.tensor(2.0), torch.tensor(0.5), exact(48)],
    out_dtype=torch.float32,
)

WINDOW = [[2, 2], [0, 0], [1, 1], False, [0, 0], 1]
sample(aten.convolution.default, lambda: [f(L, 3, 4, 4), f(6, 3, 2, 2), f(6), *WINDOW])
sample(
    aten.convolution_backward.default,
    lambda: [f(L, 6, 2, 2), f(L, 3, 4, 4), f(6, 3, 2, 2), [6], *WINDOW, [True, True, True]],
)
IN_GROUPS = [[1], [2], [1], False, [0], 3]
sample(aten.convolution.default, lambda: [f(2, 6, L), f(6, 2, 3), None, *IN_GROUPS])
sample(
    aten.convolution_backward.default,
    lambda: [f(2, 6, L + 2), f(2, 3, L), f(6, 1, 3), [6], *IN_GROUPS, [True, True, True]],
)

sample(aten.avg_pool2d.default, lambda: [f(L, 3, 4, 4), [2, 2]])
sample(
    aten.avg_pool2d_backward.default,
    lambda: [f(L, 3, 2, 2), f(L, 3, 4, 4), [2, 2], [], [0, 0], False, True, None],
)
sample(aten._adaptive_avg_pool2d.default, lambda: [f(3, 5, 4), [2, 3]])
sample(aten._adaptive_avg_pool2d_backward.default, lambda: [f(L, 3, 2, 3), f(L, 3, 5, 4)])

ATTEND = aten._scaled_dot_product_flash_attention_for_cpu.default


def attention_backward(heads: int, kv_heads: int) -> list[Any]:
    inputs = f(3, heads, 5, 8), f(3, kv_heads, 5, 8), f(3, kv_heads, 5, 8)
    return [f(3, heads, 5, 8), *inputs, *ATTEND(*inputs, 0.0, True), 0.0, True]


for heads, kv in [(4, 2), (9, 3), (6, 6), (4, 1)]:
    sample(ATTEND, lambda h=heads, kv=kv: [f(L, h, 5, 8), f(L, kv, 5, 8), f(L, kv, 5, 8), 0.0, True])
    sample(
        aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
        lambda h=heads, kv=kv: attention_backward(h, kv),
    )
for mask in [(2, 1, 3, 5), (1, 4, 3, 5), (3, 5)]:
    bias = torch.linspace(-1, 1, torch.Size(mask).numel(), dtype=torch.float64).square().view(mask)
    sample(ATTEND, lambda: [f(2, 4, 3, 8), f(2, 2, 5, 8), f(2, 2, 5, 8)], attn_mask=bias)

# Terms 0 and 1 are the documents of the queries and of the keys. Within a document, term 2 is the bias.
WITHIN_DOCUMENTS = formula_text(
    [
        Step("ne.Tensor", [value_number(0), value_number(1)], {}),
        Step("masked_fill.Scalar", [value_number(2), value_number(3), -torch.inf], {}),
    ]
)


def blockwise(heads: int, kv_heads: int, band: tuple[int | None, int | None], has_formula: bool) -> list[Any]:
    documents = ints(0, 2, 2, 1, L, 1).cumsum(2)
    mask = ([documents, documents.mT, f(1, heads, 1, L)], WITHIN_DOCUMENTS) if has_formula else ([], "[]")
    return [f(2, heads, L, 4), f(2, kv_heads, L, 4), f(2, kv_heads, L, 4), *mask, [0, L], L, *band, 0.5]


def blockwise_backward(*problem: Any) -> list[Any]:
    inputs = blockwise(*problem)
    return [f(*inputs[0].shape), *BLOCKWISE(*inputs), *inputs]


for problem in [(2, 2, (None, None), False), (4, 1, (-2, 1), False), (4, 2, (None, 0), True)]:
    sample(BLOCKWISE, lambda problem=problem: blockwise(*problem))
    sample(BLOCKWISE_BACKWARD, lambda problem=problem: blockwise_backward(*problem))

sample(aten.full.default, lambda: [[L, 4], 3.0])
sample(aten.empty.memory_format, lambda: [[L, 4]])
sample(aten.empty_strided.default, lambda: [[L, 4], [1, L]])
sample(aten.new_empty_strided.default, lambda: [f(L, 4), [L, 4], [1, L]])
sample(aten.new_empty_strided.default, lambda: [f(L, 3, 2), [L, 4], [4, 1]], dtype=torch.int64)
for length in (12, 2 * L):
    counting = dict(start=3, step=2, dtype=torch.int64, device="cpu", requires_grad=False)
    sample(prims.iota.default, lambda length=length: [length], **counting)

for dtype in (torch.float32, torch.float64):
    sample(torch.ops.tpcompile.keyed_uniform.default, lambda dtype=dtype: [ints(0, 2**32, 2), [L, 4], dtype])

sample(aten.embedding.default, lambda: [f(12, 4), ints(0, 12, 2, L), 3])
sample(aten.embedding.default, lambda: [f(L, 4), ints(0, L, 5)])
sample(aten.gather.default, lambda: [f(L, 12), 1, ints(0, 12, L, 1)])
sample(aten.gather.default, lambda: [f(L, 4, 3), 0, ints(0, L, 5, 2, 3)])
sample(aten.scatter.value, lambda: [f(L, 12), 1, ints(0, 12, L, 1), -1.0])
sample(aten.scatter.src, lambda: [f(L, 4), 0, ints(0, L, 1, 4), f(2, 4)])
sample(aten.scatter_add.default, lambda: [f(L, 6), 1, ints(0, 6, L, 5), f(L, 5)])
sample(aten.scatter_add.default, lambda: [f(4), 0, ints(0, 4, 2 * L), f(2 * L)])
sample(aten.scatter_add.default, lambda: [f(4, 3), 0, ints(0, 4, L, 2), f(L, 3)])
sample(aten.scatter_add.default, lambda: [f(4, 3), 0, ints(0, 4, 2, 3), f(5, 3)])
sample(aten.scatter_reduce.two, lambda: [f(L, 6), 1, ints(0, 6, L, 5), f(L, 5), "mean"], include_self=False)
sample(aten.index.Tensor, lambda: [f(4, 6, 3), [None, ints(-6, 6, 2, L)]])
sample(aten.index.Tensor, lambda: [f(2, 4, 3, L), [None, ints(0, 4, 5, 1), None, ints(0, L, 2)]])
sample(aten._unsafe_index.Tensor, lambda: [f(4, 6, 3), [ints(0, 4, L), ints(0, 6, 1)]])
sample(aten.index_put.default, lambda: [f(12, 4), [ints(-12, 12, 2, L)], f(2, L, 4), True])
sample(aten.index_put.default, lambda: [f(6, 4), [ints(0, 6, L)], f(4), True])
sample(aten.index_put.default, lambda: [f(2, 4, 9, 3), [None, None, torch.tensor([5, 2])], f(2, 4, 2, 3)])
sample(aten._unsafe_index_put.default, lambda: [f(3, 6), [None, ints(0, 6, L)], f(3, L), True])
sample(
    aten._unsafe_masked_index_put_accumulate.default,
    lambda: [f(12, 4), f(2, L, 1) > -1, [ints(0, 12, 2, L)], f(2, L, 4)],
)
