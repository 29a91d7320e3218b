"""The precision in which kernels and their references compute."""

import torch
from torch import Tensor

from .runtime import Target


def full_precision(dtype: torch.dtype, target: Target) -> str:
    """The `input_precision` of `tl.dot`.

    Three tf32 products keep fp32's accuracy on NVIDIA's tensor cores. AMD's multiply fp32 itself.
    """
    return "tf32x3" if dtype == torch.float32 and not target.amd_architecture else "ieee"


def allows_tf32(dtype: torch.dtype) -> bool:
    # Unlike get_float32_matmul_precision, this getter works whichever API made the setting.
    return dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def matmul_precision(dtype: torch.dtype, target: Target) -> str:
    """One tf32 product where `torch.mm` may use one, and else `full_precision`."""
    return "tf32" if allows_tf32(dtype) else full_precision(dtype, target)


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
