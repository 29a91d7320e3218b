"""The inside of a DTensor, for a subclass that works on shards itself."""

import gc
import operator
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._guards import TracingContext
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.optim import optimizer
from torch.utils import _foreach_utils

# These run no Python, since an optimizer's step calls them thousands of times.
local_tensor: Callable[[Any], torch.Tensor] = operator.attrgetter("_local_tensor")
spec_of: Callable[[Any], Any] = operator.attrgetter("_spec")
layout_of: Callable[[Any], Any] = operator.attrgetter(
    "_spec.placements", "_spec.tensor_meta.shape", "_spec.mesh"
)
new_dtensor: Callable[..., Any] = torch.Tensor._dtensor__new__
foreach_norm = torch._foreach_norm
with_subclass_overrides = torch._C._EnableTorchFunction

PARAMETER_FLAG = "_is_param"  # what makes an instance of a tensor subclass an nn.Parameter
_FSDP_PARAMETERS: weakref.WeakValueDictionary[int, FSDPParam] = weakref.WeakValueDictionary()


def shard_of(x: Any) -> Any:
    """Anything but a DTensor is returned as it is. Unlike `to_local`, this runs no op."""
    return x._local_tensor if isinstance(x, DTensor) else x


def new_spec(
    mesh: DeviceMesh, placements: Sequence[Placement], shape: torch.Size, stride: Any, dtype: torch.dtype
) -> DTensorSpec:
    return DTensorSpec(mesh, tuple(placements), TensorMeta(shape, stride, dtype))


def rebind(x: DTensor, value: DTensor) -> None:
    """`x.data = value`. On a DTensor, PyTorch changes the shape and leaves the shard."""
    with torch._C.DisableTorchFunctionSubclass():
        torch.Tensor.data.__set__(x, value)  # type: ignore[attr-defined]
    x._local_tensor, x._spec = value._local_tensor, value._spec


def fsdp_parameter_of(x: DTensor) -> FSDPParam | None:
    """FSDP2 reads the shard through a view of its own, and a parameter does not point back to it."""
    if getattr(_FSDP_PARAMETERS.get(id(x)), "sharded_param", None) is not x:
        everything = (each for each in gc.get_referrers(FSDPParam) if type(each) is FSDPParam)
        _FSDP_PARAMETERS.update({id(getattr(each, "sharded_param", None)): each for each in everything})
    found = _FSDP_PARAMETERS.get(id(x))
    return found if getattr(found, "sharded_param", None) is x else None


def allow_foreach(kind: type) -> None:
    """Optimizers and gradient clipping use foreach ops only on the types in these lists."""
    for supported in (optimizer._foreach_supported_types, _foreach_utils._foreach_supported_types):
        supported.append(kind)  # type: ignore[arg-type]


def key_caches_on_the_rank(kind: type) -> None:
    """Under other backends, ranks with uneven shards would share an entry of AOTAutograd's cache."""

    def key(x: Any) -> str:
        return f"{DTensor._stable_hash_for_caching(x)} on rank {torch.distributed.get_rank()}"

    if hasattr(DTensor, "_stable_hash_for_caching"):  # not in torch 2.11
        kind._stable_hash_for_caching = key  # type: ignore[attr-defined]


def never_compile(function: Callable[..., Any]) -> None:
    """Dynamo skips `function` and all that it calls. Unlike `torch.compiler.disable`, it is free."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def is_tracing() -> bool:
    """Whether Dynamo or a backend is at work in this thread, and may look at real tensors."""
    return TracingContext.try_get() is not None


def is_checkpointing() -> bool:
    """Whether this thread is in a function that the non-reentrant `checkpoint` runs or recomputes."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


never_compile(is_checkpointing)


def file_being_saved() -> str | None:
    """The real path of the ordinary file that `torch.save` is writing.

    Neither pickle nor torch tells an object where it is going, so this reads the running call's argument.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    target = next((x.f_locals["f"] for x in frames if x.f_code is torch.serialization.save.__code__), None)
    path = target if isinstance(target, str) else getattr(target, "name", None)
    return os.path.realpath(path) if isinstance(path, str) and os.path.isfile(path) else None
