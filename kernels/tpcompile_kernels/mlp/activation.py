"""The activations, as PyTorch functions and on the device."""

import functools
from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


@triton.jit
def activate(gate: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tuple:
    """The activation and its derivative. Each activation is gate * cdf(gate), for some distribution."""
    if ACTIVATION == "silu":
        cdf = tl.sigmoid(gate)
        density = cdf * (1 - cdf)
    elif ACTIVATION == "gelu":
        cdf = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
        density = 0.3989422804014327 * tl.exp(-0.5 * gate * gate)
    else:
        # (1 + tanh(u)) / 2 is sigmoid(2u), which takes one exponential. The factor is 2 * sqrt(2 / pi).
        cubic = 0.044715 * gate * gate
        cdf = tl.sigmoid(1.5957691216057308 * gate * (1 + cubic))
        density = cdf * (1 - cdf) * 1.5957691216057308 * (1 + 3 * cubic)
    return gate * cdf, cdf + gate * density
