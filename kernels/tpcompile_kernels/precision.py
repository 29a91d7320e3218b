"""The precision in which kernels and their twins compute."""

from typing import Literal

import torch
from torch import Tensor

Arithmetic = Literal["half", "tf32", "fp32"]


def arithmetic_for(dtype: torch.dtype) -> Arithmetic:
    """How matrices of `dtype` are multiplied: tf32 only where PyTorch's own products may use it."""
    if dtype != torch.float32:
        return "half"
    # Unlike get_float32_matmul_precision, this getter works whichever API made the setting.
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "fp32"


def dot_precision(arithmetic: Arithmetic) -> str:
    """The `input_precision` of `tl.dot`, whose default would be tf32."""
    return "tf32" if arithmetic == "tf32" else "ieee"


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
