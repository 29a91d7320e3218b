"""How gate and up lie among the columns of `hidden`, and among the rows of the first weight."""

import triton
import triton.language as tl
from torch import Tensor

PACKINGS = ("plain", "halves", "interleaved")  # no up; gate and then up; gate, up, gate, up


def hidden_width(features: int, packing: str) -> int:
    return features if packing == "plain" else 2 * features


def dense_parts(packed: Tensor, packing: str) -> list[Tensor]:
    """Gate and up where each is a range of dimension 1. Otherwise the whole, which a kernel takes apart."""
    return list(packed.chunk(2, 1)) if packing == "halves" else [packed]


def gate_and_up(hidden: Tensor, packing: str) -> list[Tensor]:
    return [hidden[:, ::2], hidden[:, 1::2]] if packing == "interleaved" else dense_parts(hidden, packing)


@triton.jit
def even_and_odd_columns(tile: tl.tensor) -> tl.tuple:
    """It moves no data in an accumulator, where a thread holds pairs of neighbouring columns."""
    even, odd = tl.split(tile.reshape(tile.shape[0], tile.shape[1] // 2, 2))
    return even, odd
