"""Products of 8-bit floats, with a scale for each tensor, each row, or each block of 128."""

from typing import Any

import torch

from tpcompile.compat import aten
from tpcompile.layout import Size
from tpcompile.layout.sizes import product
from tpcompile.shards import pad_end

from .call import Call, shape_of
from .local import Local
from .rule import Rule, rule, trailing

BLOCK = 128
# The values of `torch.nn.functional.ScalingType`. The others have scales in a layout of the hardware's.
_TENSOR, _ROW, _BLOCK_1X128, _BLOCK_128X128 = 0, 1, 4, 5
# What each dimension of the two scales runs along, in `_scaled_mm_v2`. In `_scaled_mm` it is "mk" and "kn".
_SCALE_DIMS = {
    _TENSOR: ("", ""),
    _ROW: ("mk", "kn"),
    _BLOCK_1X128: ("mk", "nk"),
    _BLOCK_128X128: ("km", "kn"),
}


@rule(aten._scaled_mm.default, "aten::_scaled_mm_v2")
def scaled_matmul(call: Call) -> Rule | None:
    """Where a scale has blocks, k is the two factors K and k, and only K, the block's number, can split."""
    if (scale_dims := _scale_dims(call)) is None:
        return None
    a, b, *scales = call.operands[:4]
    sizes: dict[str, Size] = dict(zip("mkn", (*shape_of(a), shape_of(b)[1]), strict=True))
    dims: dict[str, Any] = {name: name for name in sizes}
    whole = set[str]()

    def scale_label(name: str, size: Size) -> str | None:
        if size in (1, sizes[name]):
            return name if size == sizes[name] else None
        whole.add(name)
        if not isinstance(size, int) or size * BLOCK != sizes[name]:  # a short or a spare block
            whole.add(name.upper())
            return None
        dims[name] = [name.upper(), name]
        return name.upper()

    others: list[Any] = [
        [*map(scale_label, names, shape_of(x))] if names else [None] * x.ndim
        for x, names in zip(scales, scale_dims, strict=True)
    ]
    m, k, n = dims.values()
    bias, result_scale = call.named["bias"], call.named.get("scale_result")
    others += [] if bias is None else [trailing([None, n], bias)]
    others += [] if result_scale is None else [[None] * result_scale.ndim]
    if call.result.element_size() == 1 or result_scale is not None:  # no partial sum is rounded to 8 bits
        whole |= {"K", "k"}
    return Rule.of(
        call,
        [[m, k], [k, n], *others],
        [[m, n]],
        sizes={name: BLOCK for name, dim in dims.items() if dim != name},
        whole=whole,
        addend=None if bias is None else 4,
        local=_multiply_aligned,
        is_contraction=True,
    )


def _scale_dims(call: Call) -> tuple[str, str] | None:
    """None for a form that is not covered, such as 4-bit floats or MX scales."""
    a, _, *scales = call.operands[:4]
    bias = call.named["bias"]
    if "float8" not in str(a.dtype) or any(x.dtype != torch.float32 for x in scales):
        return None
    if bias is not None and shape_of(bias)[-1:] != shape_of(call.result)[1:]:
        return None
    if "recipe_a" not in call.named:
        found = ("", "") if all(set(shape_of(x)) <= {1} for x in scales) else ("mk", "kn")
    else:
        recipes = [*call.named["recipe_a"], *call.named["recipe_b"]]
        is_plain = list(call.named["contraction_dim"]) in ([], [1, 0]) and len(recipes) == 2
        if not is_plain or not set(recipes) <= _SCALE_DIMS.keys():
            return None
        found = _SCALE_DIMS[recipes[0]][0], _SCALE_DIMS[recipes[1]][1]
    return found if all(x.ndim == 2 or not names for x, names in zip(scales, found, strict=True)) else None


def _multiply_aligned(local: Local) -> torch.Tensor:
    """A GPU takes only certain strides and sizes, which a shard need not have."""
    call, ports = local.call, local.rule.operands
    padding, operands = _padding(local), []
    for i, (x, port) in enumerate(zip(call.operands, ports, strict=True)):
        for number, dim in enumerate(port.dims or ()):
            if dim.factors and dim.factors[0] in padding:
                inner = product(local.rule.sizes[factor] for factor in dim.factors[1:])
                x = pad_end(x, number, padding[dim.factors[0]] * inner)
        if i < 2:
            operands.append(x.mT.contiguous().mT if i else x.contiguous())
        else:
            operands.append(_dense_scale(local, i - 2, x) if i < 4 else x.contiguous())
    rows, columns = local.shape()
    result = call.with_operands(operands).run()
    return result.narrow(0, 0, rows).narrow(1, 0, columns) if padding else result


def _padding(local: Local) -> dict[int, Any]:
    """The zeros to add to each factor that is split: k and n come in 16s, and with blocks m in 4s."""
    a, b = local.rule.operands[:2]
    assert a.dims and b.dims
    is_blocked = any(len(dim.factors) > 1 for dim in (*a.dims, *b.dims))
    has_tiles = "recipe_a" not in local.call.named and any(_has_tiles(local, i) for i in range(2))
    split, padding = {each.dim for each in local.strategy.factors.splits}, {}
    sizes = (*local.x.shape, local.call.operands[1].shape[1])
    for dim, size, multiple in zip(
        (*a.dims, b.dims[1]), sizes, (4 if is_blocked else 1, 16, 16), strict=True
    ):
        if len(dim.factors) > 1:
            # cuBLAS reads the scales of square blocks in fours along k. `_scaled_mm` takes no spare ones.
            size, multiple = size // BLOCK, 4 if has_tiles and dim is a.dims[1] else 1
        if multiple > 1 and dim.factors[0] in split and not (isinstance(size, int) and size % multiple == 0):
            padding[dim.factors[0]] = -size % multiple
    return padding


def _has_tiles(local: Local, i: int) -> bool:
    """Whether the first or the second scale of `_scaled_mm` is one of square blocks."""
    matrix, scale = local.rule.operands[i].shape, local.rule.operands[2 + i].shape
    return len(scale) == 2 and not set(scale) <= {1} and scale[i] != matrix[i]


def _dense_scale(local: Local, i: int, x: torch.Tensor) -> torch.Tensor:
    """A copy, since a slice may start at an address that is not aligned."""
    if x.ndim != 2 or not any(port.factors for port in local.rule.operands[2:4]):
        return x
    if recipe := local.call.named.get(("recipe_a", "recipe_b")[i]):
        by_columns = recipe[0] in (_BLOCK_1X128, _BLOCK_128X128)
        x = pad_end(x, 0, -x.shape[0] % 4) if recipe[0] == _BLOCK_128X128 else x
    else:
        by_columns = 1 not in shape_of(x) and _has_tiles(local, i) == bool(i)
    x = x.mT if by_columns else x
    # Inductor would drop a plain copy, and give a single column any stride. The op checks that one too.
    dense = pad_end(x.reshape(-1), 0, 1).as_strided(x.shape, (x.shape[1], 1), 0)
    return dense.mT if by_columns else dense
