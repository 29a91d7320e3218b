"""Reads the gate and up weights where they lie, whether they are stored as [N, K] or as [K, N]."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tpcompile_kernels.operands import is_aligned, readable, tiled
from tpcompile_kernels.runtime import Target
from tpcompile_kernels.tile_access import load_tile


def weight_arguments(gate: Tensor, up: Tensor, depth: int, columns: int, target: Target) -> dict[str, Any]:
    """The kernel arguments for two right-hand factors, read in tiles of `[depth, columns]`."""
    # Staging keeps the order in memory, since a transposing copy is the slower one.
    transposed = not is_aligned(gate) and gate.stride(0) <= gate.stride(1)
    if transposed:
        gate, up, depth, columns = gate.T, up.T, columns, depth
    return {
        "w_gate": tiled(readable(gate), depth, columns, target),
        "w_up": tiled(readable(up), depth, columns, target),
        "TRANSPOSED": transposed,
    }


@triton.jit
def load_weight(
    weight: tl.tensor_descriptor,
    term: tl.tensor,
    column: tl.tensor,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    if TRANSPOSED:
        tile = load_tile(weight, (), column, term, COLUMNS, DEPTH).T
    else:
        tile = load_tile(weight, (), term, column, DEPTH, COLUMNS)
    return tile
