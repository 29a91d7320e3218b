"""Matrix products over groups of rows, each group with a matrix of its own."""

import torch
from torch import Tensor
from torch.nn import functional as F


def has_grouped_kernel(*matrices: Tensor) -> bool:
    """Whether PyTorch multiplies all groups at once. Elsewhere it loops too, and wants all rows gathered."""
    is_fast = all(x.is_cuda and x.dtype == torch.bfloat16 for x in matrices)
    return is_fast and torch.cuda.get_device_capability(matrices[0].device)[0] in (9, 10)


def _is_aligned(*matrices: Tensor) -> bool:
    steps = (max(x.stride()[-2:]) * x.element_size() for x in matrices)
    is_dense = all(x.numel() and 1 in x.stride()[-2:] and x.data_ptr() % 16 == 0 for x in matrices)
    return is_dense and all(step % 16 == 0 for step in steps)


class Groups:
    """`order` and `offsets`, read on the host."""

    def __init__(self, order: Tensor, offsets: Tensor, choices: int) -> None:
        ends = offsets.tolist()
        self.offsets, self.rows = offsets, ends[-1] if ends else 0
        self.sizes = [end - start for start, end in zip([0, *ends], ends, strict=False)]
        self.slots = order[: self.rows].long()
        self.tokens = self.slots // choices

    def multiply(self, x: Tensor, weights: Tensor, out: Tensor, gathers: bool = False) -> Tensor:
        """Writes each row of `x` times its group's matrix to `out`. With `gathers`, `x` has the tokens."""
        if self.rows and has_grouped_kernel(x, weights) and _is_aligned(x, weights):
            rows = x[self.tokens] if gathers else x[: self.rows]
            return out[: self.rows].copy_(F.grouped_mm(rows, weights, offs=self.offsets))
        used = {group: size for group, size in enumerate(self.sizes) if size}
        inputs, outputs = (
            y[: self.rows].split([*used.values()]) for y in (self.tokens if gathers else x, out)
        )
        for group, rows, result in zip(used, inputs, outputs, strict=True):
            torch.mm(x.index_select(0, rows) if gathers else rows, weights[group], out=result)
        return out[: self.rows]

    def each_row(self, vectors: Tensor) -> Tensor:
        """For each row, its group's vector."""
        return vectors.repeat_interleave(self._counts(), 0, output_size=self.rows)

    def _counts(self) -> Tensor:
        return self.offsets.diff(prepend=self.offsets.new_zeros(1))

    def outer(self, rows: Tensor, tokens: Tensor, transposed: bool) -> Tensor:
        """For each group, its `rows`, transposed, times their `tokens`. A product over no rows is zero."""
        if self.rows and has_grouped_kernel(rows, tokens) and _is_aligned(rows, tokens):
            left, right = (rows[: self.rows], tokens[self.tokens])[:: -1 if transposed else 1]
            is_empty = (self._counts() == 0)[:, None, None]  # which the kernel may leave unwritten
            return F.grouped_mm(left.T, right, offs=self.offsets).masked_fill(is_empty, 0).contiguous()
        sizes = rows.shape[1], tokens.shape[1]
        result = rows.new_empty(len(self.sizes), *sizes[:: -1 if transposed else 1])
        groups = rows[: self.rows].split(self.sizes), self.tokens.split(self.sizes), result
        for own, numbers, matrix in zip(*groups, strict=True):
            left, right = (own, tokens.index_select(0, numbers))[:: -1 if transposed else 1]
            torch.mm(left.T, right, out=matrix)
        return result


def add_by_token(rows: Tensor, tokens: Tensor, count: int, weights: Tensor | None = None) -> Tensor:
    """For each of `count` tokens, the sum of its rows. Unlike `index_add` it adds in a fixed order."""
    if not rows.numel():
        return rows.new_zeros(count, rows.shape[1])
    tokens, by_token = tokens.sort(stable=True)
    starts = torch.searchsorted(tokens, torch.arange(count, device=rows.device))
    weights = None if weights is None else weights[by_token].to(rows.dtype)
    return F.embedding_bag(by_token, rows, starts, mode="sum", per_sample_weights=weights)
