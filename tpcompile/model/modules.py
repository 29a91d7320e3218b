"""Makes a module with DTensor parameters run as the one-device code that it was written as."""

import functools
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tpcompile.api.marks import read_whole
from tpcompile.compat import dynamo_traces_rnns, own_parameters, skip_code
from tpcompile.compat.higher_order_ops import caller_wants_the_gradient, leave_bodies, return_to_bodies
from tpcompile.integrations.transformers.kv_cache import call_with_split_caches
from tpcompile.runtime.annotation import Annotation, text_of
from tpcompile.runtime.boundary import ENTER
from tpcompile.runtime.mesh import MeshAxis

from .activations import Activations, whole_inputs
from .consistency.uncompiled import check_gradient, enter_model
from .gathered import GatheredWeight, ReplicatedWeight, watched
from .parameter.attributes import adopted
from .parameter.full_tensor import is_split
from .pickling import layouts_for_pickle, splitting_again

_ORIGIN = "_tpcompile_origin"


class Adaptation(NamedTuple):
    parameters: tuple[str, ...] = ()
    sequence_axis: str | None = None
    takes_shards: bool = False
    shards_caches: bool = False
    extend: Callable[[type, dict[str, Any]], None] | None = None  # adds to the class's members
    activations: Activations | None = None
    mesh_ndim: int = 0  # of the parameters when they were split
    entered: tuple[MeshAxis, ...] = ()  # for a whole model, the axes that split its weights
    replicas: tuple[MeshAxis, ...] = ()  # and the others of its mesh


def adapt(module: nn.Module, adaptation: Adaptation) -> None:
    """Replaces any earlier adaptation."""
    base: type = vars(type(module)).get(_ORIGIN, (type(module),))[0]
    meshes = [p.device_mesh for p in own_parameters(module).values() if isinstance(p, DTensor)]
    mesh_ndim = adaptation.mesh_ndim or max((mesh.ndim for mesh in meshes), default=0)
    module.__class__ = _adapted_class(base, adaptation._replace(mesh_ndim=mesh_ndim))


def adaptation_of(module: nn.Module) -> Adaptation | None:
    return getattr(type(module), _ORIGIN, (None, None))[1]


@functools.cache  # with a class per instance, Dynamo would compile each of a model's equal blocks anew
def _adapted_class(base: Any, adaptation: Adaptation) -> type:
    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_instance, (base, adaptation), self.__getstate__() | layouts_for_pickle(self)

    members: dict[str, Any] = {
        name: _parameter(name, adaptation.sequence_axis, adaptation.mesh_ndim)
        for name in adaptation.parameters
    }
    if adaptation.parameters:
        members["__setattr__"] = _keeping_the_type(base, adaptation.mesh_ndim)
        members["__setstate__"] = splitting_again(base.__setstate__)
    if adaptation.takes_shards or adaptation.shards_caches or adaptation.activations:
        members["forward"] = _forward(base, adaptation)
    if adaptation.extend:
        adaptation.extend(base, members)
    # Libraries look a model's class up by name and module.
    members |= {"__reduce_ex__": reduce, "__module__": base.__module__, "__qualname__": base.__qualname__}
    return type(base.__name__, (base,), members | {_ORIGIN: (base, adaptation)})


def _new_instance(base: type, adaptation: Adaptation) -> Any:
    return object.__new__(_adapted_class(base, adaptation))


def _keeping_the_type(base: Any, mesh_ndim: int) -> Callable[[nn.Module, str, Any], None]:
    """FSDP2 puts plain DTensors in the place of our parameters, several times in each step."""

    def set_attribute(self: nn.Module, name: str, value: Any) -> None:
        if isinstance(value, DTensor) and isinstance(value, nn.Parameter) and name in own_parameters(self):
            own_parameters(self)[name] = adopted(value, mesh_ndim) if type(value) is DTensor else value
        else:
            base.__setattr__(self, name, value)

    return set_attribute


def _parameter(name: str, sequence_axis: str | None, mesh_ndim: int) -> property:
    def is_ours(parameter: DTensor) -> bool:
        """With more axes it is FSDP's to gather. Read here, it would mix replicas with different data."""
        return parameter.device_mesh.ndim <= mesh_ndim

    def get(self: nn.Module) -> Any:
        parameters = own_parameters(self)
        if name not in parameters:  # as after torch.nn.utils.prune
            if name in self.__dict__:
                return self.__dict__[name]
            raise AttributeError(name)
        parameter = parameters[name]
        if not isinstance(parameter, DTensor):
            return parameter
        if torch.compiler.is_dynamo_compiling():
            if caller_wants_the_gradient():  # which the whole tensor would give as None
                return parameter
            has_left = leave_bodies()  # a branch of `cond`, say, is handed the whole weight
            weight = read_whole(parameter, "weight", sequence_axis) if is_ours(parameter) else parameter
            if has_left:
                return_to_bodies()
            return weight
        if is_ours(parameter) and _inside_forward():
            return _read_eagerly(parameter, type(self).__name__)
        return parameter

    def store(self: nn.Module, value: Any) -> None:
        self.__dict__[name] = value

    def delete(self: nn.Module) -> None:
        del self.__dict__[name]

    skip_code(get.__code__)
    skip_code(is_ours.__code__)
    return property(get, store, delete)


@torch.compiler.disable
def _read_eagerly(parameter: DTensor, layer: str) -> torch.Tensor:
    if is_split(parameter) and parameter.device_mesh.size() > 1:
        warnings.warn(
            f"A split {layer} runs uncompiled, so each call gathers its weights. Compile it too, as with "
            "module.compile(backend='tpcompile', fullgraph=True), which also names any graph break.",
            stacklevel=1,  # one place, so that it is said once for each kind of layer
        )
    whole = read_whole(parameter, "weight", None)
    check_gradient(whole, parameter, f"an uncompiled {layer}")
    return watched(whole, GatheredWeight if is_split(parameter) else ReplicatedWeight)


def _inside_forward() -> bool:
    """Read off the call stack, which unlike hooks or counters survives graph breaks and exceptions."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("torch.distributed.fsdp"):
            return False
        if frame.f_code.co_name == "forward" or module == "torch.utils.checkpoint":
            return True
        frame = frame.f_back
    return False


skip_code(_inside_forward.__code__)


def _forward(base: Any, adaptation: Adaptation) -> Callable[..., Any]:
    """It also lets `embedding.compile()` work: Dynamo starts no graph in torch's own layers."""
    takes_shards, shards_caches = adaptation.takes_shards, adaptation.shards_caches
    inner = adaptation.activations.around(base) if adaptation.activations else base.forward
    if issubclass(base, nn.RNNBase):
        inner = _recurrent(inner)
    entry = text_of(Annotation(adaptation.entered)) if adaptation.entered else None

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if entry is not None and torch.compiler.is_dynamo_compiling():
            ENTER(entry)
        elif entry is not None:
            enter_model(self, adaptation.entered, adaptation.replicas, args, kwargs)
        if takes_shards:
            args, kwargs = whole_inputs(args, kwargs)
        if shards_caches:
            return call_with_split_caches(inner, self, args, kwargs)
        return inner(self, *args, **kwargs)

    # Dynamo's cache and its recompile limit belong to the code object.
    forward.__code__ = forward.__code__.replace(co_qualname=f"{base.__qualname__}.forward")
    return functools.wraps(base.forward)(forward)


def _recurrent(inner: Callable[..., Any]) -> Callable[..., Any]:
    """By default Dynamo leaves an RNN's frames uncompiled, but torch 2.16 crashes at `super()` in one."""
    untraced = torch.compiler.disable(inner, recursive=False)
    return lambda *args, **kwargs: (inner if dynamo_traces_rnns() else untraced)(*args, **kwargs)
