"""Whether a difference is more than rounding explains.

There is no fixed tolerance. Each element may be off by `ROUNDINGS` roundings of its own size. An error beyond
that is compared with how far the result moves when the computation is repeated with other roundings. So an op
that cancels or amplifies gets the tolerance that it needs, and other ops do not.

Take a bfloat16 result that is 1.25 where it should be 1. One rounding is 2**-8 of a value, so 4 of them
explain 0.016 and leave an excess of 0.23.

- If the op is `0.5 + 0.5`, rounding its operands moves it by 0.004 at most. So 1.25 is wrong.
- If it is `129 - 128`, rounding either operand moves it by up to 0.5. So 1.25 passes.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

ROUNDINGS = 4  # of an element's own size, which are always allowed
MARGIN = 4  # times the largest error that rounding alone gave
# A sum accumulates in 32 or 64 bits, so in those types its order changes the result, and one rounding counts
# this many times. A 16-bit result is rounded only once.
ORDER_OF_SUMS = 8


class Mismatch(NamedTuple):
    """The errors are norms, relative to that of the right value."""

    error: float
    rounding: float  # the largest that rounding alone gave
    wrong: torch.Tensor  # a mask
    worst: tuple[int, ...]  # an index
    got: complex
    wanted: complex


def is_inexact(x: torch.Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def wide_type(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def widened(x: torch.Tensor) -> torch.Tensor:
    return x.to(wide_type(x.dtype))


def same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and (torch.equal(a, b) or bool(_equal(a, b).all()))


def unit_of(dtype: torch.dtype) -> float:
    """The relative error of one rounding."""
    kind = torch.finfo(dtype)
    return kind.eps / 2 * (ORDER_OF_SUMS if kind.bits >= 32 else 1)


def jittered(
    x: torch.Tensor, dtype: torch.dtype, generator: torch.Generator, scale: torch.Tensor | None = None
) -> torch.Tensor:
    """`x` in float64, as if rounded to `dtype` once more. Zeros and infinities stay."""
    x = widened(x)
    size = x.abs() if scale is None else scale
    size = torch.where((size > 0) & size.isfinite(), size.clamp_min(torch.finfo(dtype).tiny), 0)
    noise = torch.rand(x.shape, generator=generator, device="cpu", dtype=torch.float32).to(x.device)
    return x + (2 * noise - 1) * unit_of(dtype) * size


def compare(
    got: torch.Tensor,
    exact: torch.Tensor,
    one_device: torch.Tensor,
    samples: Iterable[torch.Tensor],
    scale: torch.Tensor | None = None,
) -> Mismatch | None:
    """`one_device` is what one device computes, and `exact` the best that is known. Either value is right.

    `samples` are the same computation rounded in other ways, and are drawn only while `got` is in doubt.
    """
    differs = ~(_equal(got, exact) | _equal(got, one_device))
    error = torch.where(differs, _distance(got, exact), 0)
    if not is_inexact(one_device):
        return _mismatch(got, exact, error, differs, 0.0) if differs.any() else None
    size = _finite(exact.abs()).double() if scale is None else _finite(scale)
    one_rounding = unit_of(one_device.dtype) * size.clamp_min(torch.finfo(one_device.dtype).tiny)
    # Subtracted per element, so that huge elements, such as a mask's, cannot hide an error in small ones.
    excess = (error - ROUNDINGS * one_rounding).clamp_min(0)
    if not excess.any():
        return None
    found, allowed, rounding = _norms(excess), torch.zeros(2, dtype=torch.float64), 0.0
    for sample in samples:
        noise = _finite(_distance(sample, exact))
        allowed = allowed.maximum(MARGIN * _norms((noise - ROUNDINGS / 2 * one_rounding).clamp_min(0)))
        rounding = max(rounding, float(noise.norm()))
        if (found <= allowed).all():
            return None
    wrong = excess > min(float(allowed[1]), float(found[1]) / 2)
    return _mismatch(got, exact, error, wrong, max(rounding, float(one_rounding.norm())))


def relative_error(got: torch.Tensor, exact: torch.Tensor) -> float:
    return _relative(float(torch.where(_equal(got, exact), 0, _distance(got, exact)).norm()), exact)


def _mismatch(
    got: torch.Tensor, exact: torch.Tensor, error: torch.Tensor, wrong: torch.Tensor, rounding: float
) -> Mismatch:
    index = tuple(map(int, torch.unravel_index(torch.where(wrong, error, -1).argmax(), error.shape or (1,))))
    index = index[: error.ndim]
    error_norm, rounding = _relative(float(error.norm()), exact), _relative(rounding, exact)
    return Mismatch(error_norm, rounding, wrong, index, got[index].item(), exact[index].item())


def _relative(error: float, exact: torch.Tensor) -> float:
    norm = float(_finite(exact.abs() if is_inexact(exact) else exact.double()).double().norm())
    return error / norm if norm else math.inf if error else 0.0


def _equal(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    a, b = widened(a), widened(b)
    return (a == b) | (a.isnan() & b.isnan())


def _distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    a, b = (widened(x) if is_inexact(x) else x.double() for x in (a, b))
    return (a - b).abs().nan_to_num(math.inf, math.inf)


def _finite(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x.isfinite(), x, 0)


def _norms(x: torch.Tensor) -> torch.Tensor:
    """The 2-norm catches a small error in all elements, and the maximum a large error in one."""
    return torch.stack([x.norm(), x.max()]).cpu()
