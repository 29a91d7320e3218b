"""Uniform random numbers as a function of a key and the global index, so that no layout changes them."""

from collections.abc import Sequence

import torch

from tpcompile.shards import accumulator_type, global_indices

from .call import Call
from .local import Local
from .rule import Rule, numbered, rule

KEY_WORDS = 2
WORD = 2**32


def _mix(x: torch.Tensor) -> torch.Tensor:
    """A 32-bit bijection with the constants of Wellons's hash prospector. No product overflows int64."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD & (WORD - 1)
    x = (x ^ (x >> 15)) * 0x735A2D97 & (WORD - 1)
    return x ^ (x >> 15)


def _uniform_at(
    key: torch.Tensor, indices: Sequence[torch.Tensor], shape: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    index = key.new_zeros(())
    for along, size in zip(indices, shape, strict=True):
        index = index.unsqueeze(-1) * size + along
    word = _mix(_mix((index & (WORD - 1)) ^ key[0]) ^ (index >> 32) ^ key[1])
    steps = round(2 / torch.finfo(dtype).eps)  # the multiples of 1 / steps below 1 are exact in `dtype`
    if steps > WORD:
        return (((word << 21) | (_mix(word ^ key[0]) >> 11)).to(dtype)) / steps
    return ((word >> (33 - steps.bit_length())).to(accumulator_type(dtype)) / steps).to(dtype)


@torch.library.custom_op("tpcompile::keyed_uniform", mutates_args=())
def keyed_uniform(key: torch.Tensor, size: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return _uniform_at(key, [torch.arange(n, device=key.device) for n in size], size, dtype)


keyed_uniform.register_fake(lambda key, size, dtype: key.new_empty(size, dtype=dtype))
KEYED_UNIFORM = torch.ops.tpcompile.keyed_uniform.default


def _draw_locally(local: Local) -> torch.Tensor:
    layout, key = local.strategy.results[0], local.x
    indices = [global_indices(layout, dim, local.rank, key.device) for dim in range(len(layout.shape))]
    return _uniform_at(key, indices, local.rank.sizes(layout.shape), local.call.result.dtype)


@rule(KEYED_UNIFORM)
def uniform(call: Call) -> Rule:
    return Rule.of(call, [[None]], [numbered(call.result)], local=_draw_locally)
