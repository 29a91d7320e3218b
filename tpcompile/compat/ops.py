"""Operators, their schemas, and the tensors and modules that they work on."""

import functools
import importlib
import importlib.util
from typing import Any

import torch
import torch._inductor.inductor_prims  # registers prims.fma and others that the decompositions emit
from torch._ops import OpOverload, OpOverloadPacket
from torch.multiprocessing.reductions import StorageWeakRef

from tpcompile.errors import ShardingError

aten, prims = torch.ops.aten, torch.ops.prims
collectives = torch.ops._c10d_functional

# Each backend's fused attention, and its backward.
ATTENTION_OPS = {
    getattr(aten, name).default: getattr(aten, name + "_backward").default
    for name in (
        "_scaled_dot_product_flash_attention_for_cpu",
        "_scaled_dot_product_flash_attention",
        "_scaled_dot_product_efficient_attention",
        "_scaled_dot_product_cudnn_attention",
    )
}
BOTTOM_RIGHT_CAUSAL_OPS = (aten._scaled_dot_product_flash_attention.default,)


def schema_of(op: OpOverload) -> Any:
    return op._schema


@functools.cache
def is_only_composite(op: OpOverload) -> bool:
    """Whether `op` is just a name for other ops, with no kernel of its own."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return op._can_decompose() and not has_kernel("CPU") and not has_kernel("CompositeExplicitAutograd")


@functools.cache
def tags_of(name: str) -> set[torch.Tag]:
    """Of all overloads of the ATen op of this name, if there is one."""
    packet = getattr(aten, name, None)
    overloads = packet.overloads() if isinstance(packet, OpOverloadPacket) else ()
    return {tag for overload in overloads for tag in getattr(packet, overload).tags}


def aten_ops() -> list[OpOverload]:
    names = sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    parts = (name.removeprefix("aten::").partition(".") for name in names)
    return [getattr(getattr(aten, op), overload or "default") for op, _, overload in parts]


def memory_of(x: object) -> StorageWeakRef | None:
    """Equal for a dense tensor and its views, also inside `vmap` and `grad`. None for anything else."""
    with torch._C.DisableTorchFunctionSubclass():
        if not isinstance(x, torch.Tensor) or x.layout != torch.strided:
            return None
        while torch._C._functorch.is_functorch_wrapped_tensor(x):
            x = torch._C._functorch.get_unwrapped(x)
        return StorageWeakRef(x.untyped_storage())


def write_count(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The table behind a module's parameter attributes."""
    return module._parameters


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def own_modules(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def base_of(x: torch.Tensor) -> torch.Tensor:
    return x if x._base is None else x._base


def op_infos() -> list[Any]:
    """PyTorch's own samples of its ops, from the installed package. Loading them takes seconds."""
    if importlib.util.find_spec("expecttest") is None:
        raise ShardingError("PyTorch's OpInfo samples need expecttest. Run `pip install expecttest`.")
    # The import would forbid the whole process to set the flags in torch.backends.
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        return list(importlib.import_module("torch.testing._internal.common_methods_invocations").op_db)
