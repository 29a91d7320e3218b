"""Traces FlexAttention as an op with a sharding rule, so that plan inference finds its heads."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tpcompile.compat.flex import FLEX_ATTENTION
from tpcompile.rules.flex import FLEX


class FlexAsOneOp(TorchFunctionMode):
    """Of the score function it keeps only the tensors that it looks up by head, such as a learned bias."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not FLEX_ATTENTION:
            return func(*args, **kwargs or {})
        query, key, value, score_function = args[:4]
        indices = [query.new_zeros((), dtype=torch.int32) for _ in range(4)]
        with _Lookups(indices[1], query.shape[1]) as lookups:
            score_function(query.new_zeros(()), *indices)
        batches, heads = (torch.arange(size, device=query.device) for size in query.shape[:2])
        return FLEX(query, key, value, [], lookups.tensors, batches, heads, [], lookups.indexed, "")


class _Lookups(TorchFunctionMode):
    """Only Dynamo can list what a function captures, so this watches one call of it."""

    def __init__(self, head: Tensor, heads: int) -> None:
        super().__init__()
        self.head, self.heads = head, heads
        self.tensors: list[Tensor] = []
        self.indexed: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__getitem__:
            return func(*args, **kwargs or {})
        tensor, indices = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
        if not any(map(torch.is_tensor, indices)):
            return tensor[indices]
        dim = next((dim for dim, index in enumerate(indices) if index is self.head), None)
        if dim is not None and dim < tensor.ndim and tensor.shape[dim] == self.heads:
            self.tensors.append(tensor)
            self.indexed.append("".join("h" if each == dim else "." for each in range(tensor.ndim)))
        like = torch.empty(tensor.shape, device="meta")[
            tuple(0 if torch.is_tensor(x) else x for x in indices)
        ]
        return torch.zeros(like.shape, dtype=tensor.dtype, device=self.head.device)
