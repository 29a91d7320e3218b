"""The ops that context parallelism puts in the place of SDPA. A rank may hold only some of the queries.

`spans` lists the positions of the rows of `q`, as `[start, stop, start, stop, ...]`. Those from `length` on
are padding. Query i sees the keys from `i + lowest` to `i + highest`, where None sets no bound. The result of
`formula` on `terms` is added to its scores. A term has four dimensions, and the rows of `q` or a single one.

For example, rank 0 of 2 holds the first and the last quarter of 4,096 causal queries. It runs them in blocks
of 512. The block at 3,072 reads keys 0 to 3,584, under a mask of 512 x 3,584 that is dropped at once.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tpcompile.shards import accumulator_type
from tpcompile_kernels.flash import flash_takes_window, window_backward, window_forward

from .backends import backend_for
from .formula import evaluate

LEAST_BLOCKS = 8  # so that a causal block wastes little on its diagonal
MASK_ELEMENTS = 2**26  # of one block, for each sequence
KEY_ALIGNMENT = 256  # of a block's first key, under a mask


class _Block(NamedTuple):
    rows: slice  # of `q`
    first: int  # the position of the first of them
    keys: slice


class _Problem(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    terms: Sequence[Tensor]
    formula: str
    spans: Sequence[int]
    length: int
    lowest: int | None
    highest: int | None
    scale: float

    def flash_window(self) -> int | None:
        """The keys that each query sees, if FlashAttention can do without a mask."""
        is_causal = self.highest is not None and 0 <= self.highest <= self.k.shape[2] - self.length
        if self.terms or not is_causal or not flash_takes_window(self.q, self.k, self.v):
            return None
        assert self.highest is not None
        window = self.k.shape[2] if self.lowest is None else self.highest - self.lowest + 1
        return window if window > 0 else None

    def blocks(self, is_masked: bool) -> Iterator[_Block]:
        """Those that see any key."""
        keys, offset = self.k.shape[2], 0
        rows = max(1, min(-(-keys // LEAST_BLOCKS), MASK_ELEMENTS // keys) if is_masked else self.length)
        alignment = KEY_ALIGNMENT if is_masked else 1
        for start, stop in zip(self.spans[::2], self.spans[1::2], strict=True):
            for first in range(start, end := min(stop, self.length), rows):
                last, row = min(first + rows, end), offset + first - start
                low = 0 if self.lowest is None else max(0, first + self.lowest) // alignment * alignment
                high = keys if self.highest is None else min(keys, last + self.highest)
                if low < high:
                    yield _Block(slice(row, row + last - first), first, slice(low, high))
            offset += stop - start

    @property
    def has_mask(self) -> bool:
        return bool(self.terms) or (self.lowest, self.highest) != (None, None)

    def operands(self, block: _Block) -> tuple[Tensor, Tensor, Tensor]:
        return self.q[:, :, block.rows], self.k[:, :, block.keys], self.v[:, :, block.keys]

    def bias(self, block: _Block) -> Tensor | None:
        if not self.has_mask:
            return None
        size = block.rows.stop - block.rows.start, block.keys.stop - block.keys.start
        terms = [x[:, :, block.rows] if x.shape[2] > 1 else x for x in self.terms]
        terms = [x[..., block.keys] if x.shape[3] > 1 else x for x in terms]
        bias = evaluate(self.formula, terms).to(self.q.dtype) if terms else self.q.new_zeros(1, 1, 1, 1)
        seen, shift = self.q.new_ones(size, dtype=torch.bool), block.first - block.keys.start
        seen = seen if self.highest is None else seen.tril_(shift + self.highest)
        seen = seen if self.lowest is None else seen.triu_(shift + self.lowest)
        return torch.where(seen, bias, -math.inf)


def _by_token(like: Tensor, dtype: torch.dtype | None = None, size: int | None = None) -> Tensor:
    """Zeros whose heads lie side by side, as the products around attention have them."""
    batch, heads, length, head_size = like.shape
    return like.new_zeros(batch, length, heads, size or head_size, dtype=dtype).transpose(1, 2)


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _forward_outputs(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return _by_token(q, size=v.shape[3]), q.new_zeros(q.shape[:3], dtype=accumulator_type(q.dtype))


@torch.library.custom_op("tpcompile::blockwise_attention", mutates_args=())
def blockwise_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    terms: Sequence[Tensor],
    formula: str,
    spans: Sequence[int],
    length: int,
    lowest: int | None,
    highest: int | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of each query's scores."""
    q, k, v = map(_dense_rows, (q, k, v))
    problem = _Problem(q, k, v, terms, formula, spans, length, lowest, highest, scale)
    (out, lse), window = _forward_outputs(q, k, v), problem.flash_window()
    for block in problem.blocks(problem.has_mask and not window):
        if window:
            results = window_forward(*problem.operands(block), window, scale)[:2]
        else:
            results = backend_for(q).forward(*problem.operands(block), problem.bias(block), scale)
        out[:, :, block.rows], lse[:, :, block.rows] = results
    return out, lse


@torch.library.custom_op("tpcompile::blockwise_attention_backward", mutates_args=())
def blockwise_attention_backward(
    grad_out: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    terms: Sequence[Tensor],
    formula: str,
    spans: Sequence[int],
    length: int,
    lowest: int | None,
    highest: int | None,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `q`, `k` and `v`. The last two count only these queries."""
    grad_out, out, q, k, v = map(_dense_rows, (grad_out, out, q, k, v))
    problem = _Problem(q, k, v, terms, formula, spans, length, lowest, highest, scale)
    dq, dk, dv = _by_token(q), _by_token(k, lse.dtype), _by_token(v, lse.dtype)
    window = problem.flash_window()
    for block in problem.blocks(problem.has_mask and not window):
        own_grad, own_out, own_lse = (x[:, :, block.rows] for x in (grad_out, out, lse))
        tensors = own_grad, *problem.operands(block), own_out, own_lse.contiguous()
        if window:
            no_seed = q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64)
            results = window_backward(*tensors, *no_seed, window, scale)
        else:
            results = backend_for(q).backward(*tensors, bias=problem.bias(block), scale=scale)
        dq[:, :, block.rows] = results[0]
        dk[:, :, block.keys] += results[1]
        dv[:, :, block.keys] += results[2]
        del results  # as large as the keys, so they must be gone before the next block's are made
    return dq, dk.to(k.dtype), dv.to(v.dtype)


blockwise_attention.register_fake(_forward_outputs)
blockwise_attention_backward.register_fake(lambda *args: tuple(map(_by_token, args[3:6])))
BLOCKWISE = torch.ops.tpcompile.blockwise_attention.default
BLOCKWISE_BACKWARD = torch.ops.tpcompile.blockwise_attention_backward.default
