"""The type of a sharded parameter, and of its gradient and optimizer state."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from tpcompile.api.marks import own_shard
from tpcompile.compat import StridedShard, without_subclass_overrides
from tpcompile.compat.dtensors import (
    PARAMETER_FLAG,
    allow_foreach,
    is_tracing,
    key_caches_on_the_rank,
    local_tensor,
    never_compile,
    new_dtensor,
    new_spec,
    spec_of,
)
from tpcompile.compat.placements import has_sections
from tpcompile.runtime.context import WriteCount, mesh_context

Handler: TypeAlias = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # of func, args and kwargs
Chooser: TypeAlias = Callable[[str], Handler | None]  # by the name of func

OTHERWISE, TRACED = "any other op", "any op while it is traced"
TRACED_GRADIENT = "grad while it is traced"
_GRADIENT: Any = torch.Tensor.grad
_BY_NAME: dict[str, Handler] = {}
_FAMILIES: list[Chooser] = []
_NO_KEYWORDS: dict[str, Any] = {}
_REPLICATE, _STORED = Replicate(), frozenset([Replicate, Shard, StridedShard])
_weight_flags = operator.attrgetter(PARAMETER_FLAG, "is_weight_alias")


def handles(*names: str) -> Callable[[Handler], Handler]:
    """Registers the meaning of the functions and methods of these names. A setter is called `name=`."""

    def register(handler: Handler) -> Handler:
        _BY_NAME.update(dict.fromkeys(names, handler))
        return handler

    return register


def handles_family(choose: Chooser) -> Chooser:
    """`choose` is given each name that has no handler of its own, and may return one."""
    _FAMILIES.append(choose)
    return choose


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        return getattr(func.__self__, "__name__", "") + {"__get__": "", "__set__": "="}.get(name, " deleted")
    return name


@functools.lru_cache(4096)
def _handler_of(func: Any) -> Handler:
    name = name_of(func)
    if handler := _BY_NAME.get(name) or next(filter(None, (choose(name) for choose in _FAMILIES)), None):
        return handler
    is_attribute = getattr(func, "__name__", "") in ("__get__", "__set__", "__delete__")
    return on_dtensor if is_attribute else _BY_NAME[OTHERWISE]


def on_dtensor(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What a plain DTensor would do."""
    with without_subclass_overrides():
        return func(*args, **kwargs)


def _handled(name: str) -> Callable[..., Any]:
    """For a method that DTensor defines, and that so never reaches `__torch_function__`."""

    def method(*args: Any, **kwargs: Any) -> Any:
        inherited = getattr(DTensor, name, None)
        is_torchs = (
            inherited and is_tracing() and not (name == "redistribute" and has_sections(args[0].placements))
        )
        return (on_dtensor if is_torchs else _BY_NAME[name])(inherited, args, kwargs)

    never_compile(method)
    return method


def _gradient_of(x: DTensor) -> Any:
    """Gives our class to the plain DTensors of autograd and FSDP2. For speed, it bypasses the handlers."""
    with without_subclass_overrides():
        gradient = _GRADIENT.__get__(x)
    if gradient is not None and is_tracing():
        return _BY_NAME[TRACED_GRADIENT](_GRADIENT.__get__, (x,), _NO_KEYWORDS)
    return as_global(gradient) if type(gradient) is DTensor else gradient


never_compile(_gradient_of)


class GlobalTensor(DTensor):
    """A DTensor on which every op means what it means on the full tensor on one device."""

    # No `__slots__` of its own: the stager of `dcp.async_save` copies those that it finds under that name.
    is_weight_alias = False  # such as `weight.data`: a write to it counts as a write to the weight
    is_borrowed = False  # it stands for a tensor that something else holds, such as a KV cache

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (handler := _handler_of(func)) is on_dtensor:
            with without_subclass_overrides():
                return func(*args, **kwargs) if kwargs else func(*args)
        return (_BY_NAME[TRACED] if is_tracing() else handler)(func, args, kwargs or _NO_KEYWORDS)

    never_compile(__torch_function__.__func__)  # type: ignore[attr-defined]

    grad = property(_gradient_of, _GRADIENT.__set__, _GRADIENT.__delete__)

    @staticmethod
    def __tensor_unflatten__(*parts: Any) -> Any:
        x = DTensor.__tensor_unflatten__(*parts)
        x.__class__ = GlobalTensor
        return x

    never_compile(__tensor_unflatten__.__func__)  # type: ignore[attr-defined]

    __repr__ = _handled("__repr__")
    __copy__ = _handled("__copy__")
    redistribute = _handled("redistribute")
    __create_write_items__ = _handled("__create_write_items__")
    __create_chunk_list__ = _handled("__create_chunk_list__")
    __get_tensor_shard__ = _handled("__get_tensor_shard__")


setattr(GlobalTensor, PARAMETER_FLAG, False)
allow_foreach(GlobalTensor)
key_caches_on_the_rank(GlobalTensor)


def as_global(x: Any) -> Any:
    """Gives a plain DTensor our class in place, after reducing a partial sum. Other values pass through."""
    if type(x) is DTensor:
        if not _STORED.issuperset(map(type, spec_of(x).placements)):
            x = x.redistribute(placements=[Replicate() if p.is_partial() else p for p in x.placements])
        x.__class__ = GlobalTensor
    return x


def wrap(local: torch.Tensor, spec: Any, kind: type = GlobalTensor) -> Any:
    """A tensor with this shard and the placements of `spec`. Gradients flow back to `local`."""
    meta = spec.tensor_meta
    if local.dtype is not meta.dtype:
        spec = new_spec(spec.mesh, spec.placements, meta.shape, meta.stride, local.dtype)
    if not local.requires_grad:
        return new_dtensor(kind, local, spec, requires_grad=False)
    if local.grad_fn is None:
        return new_dtensor(kind, local.detach(), spec, requires_grad=True)
    x = DTensor.from_local(local, spec.mesh, spec.placements, shape=meta.shape, stride=meta.stride)
    x.__class__ = kind
    return x


def replicated_spec(like: torch.Tensor, mesh: DeviceMesh) -> Any:
    return new_spec(mesh, (_REPLICATE,) * mesh.ndim, like.shape, like.stride(), like.dtype)


def replicated(full: torch.Tensor, mesh: DeviceMesh, kind: type = GlobalTensor) -> Any:
    return wrap(full, replicated_spec(full, mesh), kind)


def needs_gradient(x: torch.Tensor) -> bool:
    if not torch.is_grad_enabled():
        return False
    with without_subclass_overrides():
        return x.requires_grad


def shard_for_ops(x: DTensor) -> torch.Tensor:
    """The shard, through which gradients flow if `x` needs them."""
    if not needs_gradient(x):
        return local_tensor(x)
    with without_subclass_overrides():
        return own_shard(x) if has_sections(x.placements) else x.to_local()


def is_weight(x: Any) -> bool:
    return isinstance(x, GlobalTensor) and any(_weight_flags(x))


def writes_on(mesh: DeviceMesh) -> WriteCount:
    return mesh_context(mesh).writes


def note_writes(*targets: Any) -> None:
    """Counts writes to weights. The ranks compare the counts, to find a write that one made alone."""
    for x in targets:
        if isinstance(x, GlobalTensor) and True in _weight_flags(x):
            mesh_context(spec_of(x).mesh).writes.count += 1
