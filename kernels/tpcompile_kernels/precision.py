"""The precision in which kernels and their twins compute."""

import torch
from torch import Tensor


def full_precision(dtype: torch.dtype) -> str:
    """The `input_precision` of `tl.dot`. Three tf32 products keep fp32's accuracy on tensor cores."""
    return "tf32x3" if dtype == torch.float32 else "ieee"


def matmul_precision(dtype: torch.dtype) -> str:
    """One tf32 product where `torch.mm` may use one, and else `full_precision`."""
    # Unlike get_float32_matmul_precision, this getter works whichever API made the setting.
    allowed = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed else full_precision(dtype)


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
