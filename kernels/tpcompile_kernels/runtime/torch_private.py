"""Every private torch name that the kernels use. They cannot import the compiler's `compat`."""

# ruff: noqa: F401

from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# What Inductor's own code calls, since none of them goes through the dispatcher.
_guards: Any = torch._C._dynamo.guards  # its stubs lack them
empty_strided_cuda = _guards._empty_strided_cuda
reinterpret_tensor = _guards._reinterpret_tensor
# A build without CUDA lacks these.
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
allocate: Any = getattr(torch._C, "_cuda_cudaCachingAllocator_raw_alloc", None)
free: Any = getattr(torch._C, "_cuda_cudaCachingAllocator_raw_delete", None)


def writes_in_place(op: OpOverload) -> bool:
    return op._schema.is_mutable
