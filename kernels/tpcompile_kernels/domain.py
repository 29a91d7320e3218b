"""The conditions that all kernels share. None of them adds a guard on a symbolic size."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

Size = int | torch.SymInt

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
MAX_ROWS = 2**30  # row numbers are 32-bit, with room for a tile past the end


def tensors_decline(dimensions: int, **tensors: Tensor) -> str | None:
    """Why the named tensors are not of one rank, one supported dtype and one supported device."""
    first_name, first = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        if tensor.layout != torch.strided or tensor.is_nested:
            return f"{name} is not a dense tensor"
        if tensor.ndim != dimensions:
            return f"{name} has {tensor.ndim} dimensions, not {dimensions}"
        if tensor.dtype != first.dtype:
            return f"{name} is {tensor.dtype} but {first_name} is {first.dtype}"
        if tensor.device != first.device:
            return f"{name} is on {tensor.device} but {first_name} is on {first.device}"
        if any(statically_known_true(size > MAX_ROWS) for size in tensor.shape):
            return f"{name} has a dimension longer than {MAX_ROWS}"
    return dtype_declines(first.dtype) or _device_declines(first.device)


def dtype_declines(dtype: torch.dtype) -> str | None:
    return None if dtype in DTYPES else f"{dtype} is not bfloat16, float16 or float32"


def _device_declines(device: torch.device) -> str | None:
    if device.type not in ("cuda", "cpu", "meta"):
        return f"the kernels do not run on {device.type} tensors"
    # A fake CUDA tensor can exist on a machine that has no GPU to ask.
    if device.type == "cuda" and torch.cuda.is_available():
        if torch.version.hip:
            architecture = torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0]
            if architecture != "gfx942":
                return f"the kernels have tiles for AMD's gfx942, and not for {architecture}"
        elif torch.cuda.get_device_capability(device) < (8, 0):
            return "the kernels need compute capability 8.0 or later"
    return None


def shape_declines(name: str, tensor: Tensor, expected: Sequence[Size]) -> str | None:
    """Symbolic sizes that are not known to differ pass here, and are compared again when the op runs."""
    pairs = zip(tensor.shape, expected, strict=False)
    if tensor.ndim != len(expected) or any(statically_known_true(size != wanted) for size, wanted in pairs):
        return f"{name} has shape {list(tensor.shape)}, not {list(expected)}"
    return None


def companion_declines(
    name: str, tensor: Tensor | None, shape: Sequence[Size], dtype: torch.dtype, device: torch.device
) -> str | None:
    """For an optional tensor whose shape, dtype and device follow from the other arguments."""
    if tensor is None:
        return None
    if tensor.dtype != dtype or tensor.device != device:
        return f"{name} is {tensor.dtype} on {tensor.device}, not {dtype} on {device}"
    return shape_declines(name, tensor, shape)


def require(op: str, reason: str | None) -> None:
    if reason is not None:
        raise ValueError(f"{op}: {reason}")
