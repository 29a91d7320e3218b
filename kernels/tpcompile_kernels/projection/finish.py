"""A second launch for what one tile cannot finish: a split-K sum, or RoPE with partners in other tiles.

Partial sums are added in a fixed order, so results are deterministic. One launch would need atomics on
the result, or a counter that another launch has cleared.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..operands import block_covering, ceil_div, padded_empty
from ..runtime import Runner, Target
from ..tile_access import add_bias
from .main_loop import count_tiles, locate
from .rotary import Rotary, load_angles, partner_columns, rotary_arguments, rotate


def empty_partials(result: Tensor, splits: int) -> Tensor:
    """Room for the fp32 partial sums of `result`, with the first dimension over the splits."""
    return padded_empty(result, (splits, *result.shape), torch.float32)


def finishing_tile(target: Target, tokens: int, features: int) -> dict[str, int]:
    """Small on a GPU, where a few rows must still spread over many multiprocessors."""
    if target.is_cpu:
        return {"ROWS": min(256, block_covering(tokens)), "COLUMNS": min(256, block_covering(features))}
    return {"ROWS": 4, "COLUMNS": 128, "num_warps": 2}


@triton.jit
def sum_partials(
    partials: tl.tensor,
    pitch: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    tokens: tl.tensor,
    inside: tl.tensor,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """`partials` is `[SPLITS, tokens, pitch]`. The loop is unrolled so that its loads overlap."""
    addresses = partials + rows.to(tl.int64)[:, None] * pitch + columns[None, :]
    total = tl.load(addresses, mask=inside, other=0.0).to(tl.float32)
    for _ in tl.static_range(1, SPLITS):
        addresses += tokens.to(tl.int64) * pitch
        total += tl.load(addresses, mask=inside, other=0.0)
    return total


@triton.jit(do_not_specialize=["tokens", "period", "rotated"])
def projection_finish_kernel(
    partials: tl.tuple,
    pitches: tl.tuple,
    biases: tl.tuple,
    results: tl.tuple,
    features: tl.tuple,
    cos: tl.tensor,
    sin: tl.tensor,
    tokens: tl.tensor,
    period: tl.tensor,
    rotated: tl.tensor,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEAD: tl.constexpr,
    ROTARY: tl.constexpr,
    DISTANCE: tl.constexpr,
) -> None:
    column_tiles = count_tiles(features, COLUMNS)
    which, column = locate(tl.program_id(0) % column_tiles, features, COLUMNS)
    rows = tl.program_id(0) // column_tiles * ROWS + tl.arange(0, ROWS)
    columns = column + tl.arange(0, COLUMNS)
    for index in tl.static_range(len(results)):
        if which == index:
            inside = (rows < tokens)[:, None] & (columns < features[index])[None, :]
            values = sum_partials(partials[index], pitches[index], rows, columns, tokens, inside, SPLITS)
            values = add_bias(values, biases[index], columns, features[index])
            if cos is not None:
                angles = load_angles(cos, sin, period, rows, columns, index < rotated, HEAD, ROTARY)
                others = partner_columns(columns, HEAD, ROTARY, DISTANCE)
                needed = inside & angles[2]
                partners = sum_partials(partials[index], pitches[index], rows, others, tokens, needed, SPLITS)
                values = rotate(values, add_bias(partners, biases[index], others, features[index]), angles)
            offsets = rows.to(tl.int64)[:, None] * features[index] + columns[None, :]
            tl.store(results[index] + offsets, values, mask=inside)


def launch_finish(
    runner: Runner,
    partials: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    rotary: Rotary | None,
    results: Sequence[Tensor],
) -> None:
    splits, tokens, _ = partials[0].shape
    features = tuple(result.shape[1] for result in results)
    tile = finishing_tile(runner.target, tokens, max(features))
    runner.launch(
        projection_finish_kernel,
        ceil_div(tokens, tile["ROWS"]) * sum(ceil_div(size, tile["COLUMNS"]) for size in features),
        partials=tuple(partials),
        pitches=tuple(partial.shape[2] for partial in partials),
        biases=tuple(biases),
        results=tuple(results),
        features=features,
        tokens=tokens,
        SPLITS=splits,
        **rotary_arguments(rotary),
        **tile,
    )
