"""Makes a module with DTensor parameters run as the one-device code that it was written as."""

import contextvars
import functools
import json
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tpcompile.api.marks import read_full
from tpcompile.api.roles import NO_ROLES, Roles
from tpcompile.compat import dynamo_traces_rnns, own_parameters, skip_code
from tpcompile.compat.dtensors import is_checkpointing
from tpcompile.compat.guards import caller_wants_the_gradient, leave_bodies, return_to_bodies
from tpcompile.runtime.annotation import Annotation, text_of
from tpcompile.runtime.boundary import ENTER
from tpcompile.runtime.mesh import MeshAxis

from .activations import Activations
from .caches import with_full_caches
from .consistency.uncompiled import check_gradient, enter_model
from .containers import holds_any, mapped
from .gathered import GatheredWeight, ReplicatedWeight, watched
from .integration import INTEGRATIONS
from .parameter.attributes import adopted
from .parameter.full_tensor import is_split
from .pickling import from_plain, layouts_for_pickle, restore, to_plain
from .recompiling import run_layer
from .state.initialize import keeping_buffers
from .state.uninitialized import refusing_to_run, watch

_ORIGIN = "_tpcompile_origin"
# True while the forward of a parallelized module runs as Python, and not as part of a graph.
_in_forward = contextvars.ContextVar("in_forward", default=False)


class Adaptation(NamedTuple):
    """What the subclass that replaces a module's class adds to it. Pickled models store these fields."""

    parameters: tuple[str, ...] = ()  # each becomes a property
    roles: Roles = NO_ROLES
    has_weights: bool = False  # it has a forward that may read sharded weights, its own or its children's
    is_root: bool = False  # the user calls it as the model
    on_meta: bool = False  # it is a root that had no values, and refuses to run until it has
    wrapped_by: tuple[str, ...] = ()  # the integrations that wrap its forward
    activations: Activations | None = None
    mesh_ndim: int = 0  # of the parameters when they were sharded
    weight_axes: tuple[MeshAxis, ...] = ()  # for a root, the axes that shard its weights
    replica_axes: tuple[MeshAxis, ...] = ()  # and the other axes of its mesh
    caches: tuple[str, ...] = ()  # the paths of the split buffers that its forward reads as full tensors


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
        fields = {name: to_plain(value) for name, value in adaptation._asdict().items()}
        return load_module, (base, fields), self.__getstate__() | layouts_for_pickle(self)

    def set_state(self: nn.Module, state: dict[str, Any]) -> None:
        restore(self, state, base.__setstate__)
        if adaptation.on_meta:
            watch(self)

    roles = json.dumps(adaptation.roles.keywords())
    members: dict[str, Any] = {
        name: _parameter(name, roles, adaptation.mesh_ndim) for name in adaptation.parameters
    }
    if adaptation.parameters:
        members["__setattr__"] = _keeping_the_type(base, adaptation.mesh_ndim)
    if adaptation.has_weights or adaptation.wrapped_by or adaptation.activations:
        members["forward"] = _forward(base, adaptation)
    members |= {
        "to_empty": keeping_buffers(base.to_empty),
        "__reduce_ex__": reduce,
        "__setstate__": set_state,
    }
    for integration in INTEGRATIONS.values():
        members |= integration.members(base, adaptation.is_root)
    # Libraries look a model's class up by name and module.
    members |= {"__module__": base.__module__, "__qualname__": base.__qualname__}
    return type(base.__name__, (base,), members | {_ORIGIN: (base, adaptation)})


def load_module(base: type, fields: dict[str, Any]) -> Any:
    adaptation = Adaptation(**{name: from_plain(value) for name, value in fields.items()})
    return object.__new__(_adapted_class(base, adaptation))


def _keeping_the_type(base: Any, mesh_ndim: int) -> Callable[[nn.Module, str, Any], None]:
    """FSDP2 puts plain DTensors in the place of our parameters, several times in each step."""

    def set_attribute(self: nn.Module, name: str, value: Any) -> None:
        if isinstance(value, DTensor) and isinstance(value, nn.Parameter) and name in own_parameters(self):
            own_parameters(self)[name] = adopted(value, mesh_ndim) if type(value) is DTensor else value
        else:
            base.__setattr__(self, name, value)

    return set_attribute


def _parameter(name: str, roles: str, mesh_ndim: int) -> property:
    """Inside forward the parameter reads as a plain full tensor, and elsewhere as the DTensor that it is."""

    def is_ours(parameter: DTensor) -> bool:
        """With more axes it is FSDP's to gather. A gather here would mix replicas that see different data."""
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
            if caller_wants_the_gradient():  # the full tensor's `.grad` would be None
                return parameter
            has_left = leave_bodies()  # a branch of `cond`, say, is handed the full weight
            weight = read_full(parameter, "weight", roles) if is_ours(parameter) else parameter
            if has_left:
                return_to_bodies()
            return weight
        # A checkpoint's recomputation must save what its first run saved, so both count as forward.
        if is_ours(parameter) and (_in_forward.get() or is_checkpointing()):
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
    full = read_full(parameter, "weight")
    check_gradient(full, parameter, f"an uncompiled {layer}")
    return watched(full, GatheredWeight if is_split(parameter) else ReplicatedWeight)


def _forward(base: Any, adaptation: Adaptation) -> Callable[..., Any]:
    """It also lets `embedding.compile()` work: Dynamo starts no graph in torch's own layers."""
    inner, has_weights = base.forward, adaptation.has_weights
    if adaptation.activations:
        inner = _named(adaptation.activations.around(base), base)
    if adaptation.caches:
        inner = with_full_caches(inner, adaptation.caches)
    if issubclass(base, nn.RNNBase):
        inner = _recurrent(inner)
    for name in adaptation.wrapped_by:
        inner = INTEGRATIONS[name].wrap_forward(inner)
    inner = _setting_in_forward(inner)
    entry = text_of(Annotation(adaptation.weight_axes)) if adaptation.weight_axes else None

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if entry is not None and torch.compiler.is_dynamo_compiling():
            ENTER(entry)
        elif entry is not None:
            enter_model(self, adaptation.weight_axes, adaptation.replica_axes, args, kwargs)
        if has_weights and holds_any((*args, *kwargs.values()), DTensor):
            args, kwargs = mapped((args, kwargs), DTensor, read_full, "value")
        return inner(self, *args, **kwargs)

    outer = _named(refusing_to_run(_named(forward, base)) if adaptation.on_meta else forward, base)
    return functools.wraps(base.forward)(outer)


def _named(forward: Callable[..., Any], base: type) -> Callable[..., Any]:
    """Gives `forward` a code object and a name of its own.

    Dynamo's cache and recompile limit belong to the object. Its record of which sizes have changed goes by
    the name, so under one name each kind of layer would make the others' sizes dynamic.
    """
    name = f"{base.__name__}_forward"
    forward.__code__ = forward.__code__.replace(co_name=name, co_qualname=name)
    return forward


def _setting_in_forward(inner: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo inlines this wrapper, but never starts a graph in it.

    So it runs as Python exactly when `inner` is not all inside one graph: in eager mode, or because `inner`
    has a graph break. The variable is then set for all of `inner`, the frames that Dynamo skips included.
    """

    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return inner(*args, **kwargs)
        token = _in_forward.set(True)
        try:
            return run_layer(inner, *args, **kwargs)
        finally:
            _in_forward.reset(token)

    skip_code(run.__code__)
    return run


def _recurrent(inner: Callable[..., Any]) -> Callable[..., Any]:
    """By default Dynamo leaves an RNN's frames uncompiled, but torch 2.16 crashes at `super()` in one."""
    untraced = torch.compiler.disable(inner, recursive=False)
    return lambda *args, **kwargs: (inner if dynamo_traces_rnns() else untraced)(*args, **kwargs)
