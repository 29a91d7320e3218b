"""Device functions for tiles of whole rows: `[ROWS, BLOCK]`, where `BLOCK` is at least `WIDTH`."""

import triton
import triton.language as tl
from torch import Tensor


def strided_rows(matrix: Tensor | None) -> tuple[Tensor, int] | None:
    """The argument that `load_rows` takes. Only a matrix whose rows are not dense is copied."""
    if matrix is None:
        return None
    dense = matrix if matrix.stride(1) == 1 else matrix.contiguous()
    return dense, dense.stride(0)


@triton.jit
def load_rows(
    matrix: tl.tuple, rows: tl.tensor, columns: tl.tensor, inside: tl.tensor, EVICTION: tl.constexpr
) -> tl.tensor:
    """In fp32, and zero where not `inside`. `rows` is a column of 64-bit row numbers."""
    addresses = matrix[0] + rows * matrix[1] + columns
    return tl.load(addresses, mask=inside, other=0.0, eviction_policy=EVICTION).to(tl.float32)


@triton.jit
def load_parameter(
    vector: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EVICTION: tl.constexpr
) -> tl.tensor:
    columns = tl.arange(0, BLOCK)[None, :]
    return tl.load(vector + columns, mask=columns < WIDTH, other=0.0, eviction_policy=EVICTION).to(tl.float32)


@triton.jit
def normalize_rows(
    values: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    weight_offset: tl.tensor,
    WIDTH: tl.constexpr,
    CENTERED: tl.constexpr,
) -> tl.tuple:
    """The normed rows, and their means and reciprocal deviations as `[ROWS, 1]`, all in fp32.

    `values` is fp32, and zero from column `WIDTH` on. `weight` and `bias` are pointers or None.
    """
    BLOCK: tl.constexpr = values.shape[1]
    # Loaded first, the parameters arrive during the reductions.
    if weight is not None:
        scale = load_parameter(weight, WIDTH, BLOCK, "")
    if bias is not None:
        shift = load_parameter(bias, WIDTH, BLOCK, "")
    mean = tl.zeros((values.shape[0], 1), tl.float32)
    if CENTERED:
        mean = tl.sum(values, 1, keep_dims=True) / WIDTH
        values = tl.where(tl.arange(0, BLOCK)[None, :] < WIDTH, values - mean, 0.0)
    rstd = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    normed = values * rstd
    if weight is not None:
        normed *= scale + weight_offset
    if bias is not None:
        normed += shift
    return normed, mean, rstd
