"""The precision in which kernels and their twins compute."""

import torch
from torch import Tensor


def dot_precision(dtype: torch.dtype) -> str:
    """The `input_precision` of `tl.dot`, which matters for fp32 factors only.

    Three tf32 products keep fp32's accuracy on tensor cores. One is used where PyTorch's may use one.
    """
    if dtype != torch.float32:
        return "ieee"
    # Unlike get_float32_matmul_precision, this getter works whichever API made the setting.
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
