"""How a model's weights are stored, and what decided it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.tensor import DTensor

from tpcompile.api.marks import recorded_mark
from tpcompile.api.parallelize import plan_of
from tpcompile.api.plan import Plan, folded, matching
from tpcompile.compat.dtensors import shard_of
from tpcompile.runtime.mesh import axes_of

from ..loading.loader import LoadedModel


class Weight(NamedTuple):
    name: str
    elements: int
    bytes: int
    shard_bytes: int  # on the first rank
    axes: Mapping[str, int]  # that split it, with their sizes
    origin: str  # what decided how it is stored


def weights_of(model: nn.Module, origins: Mapping[str, str]) -> list[Weight]:
    return [
        Weight(name, p.numel(), p.numel() * p.element_size(), shard_of(p).nbytes, _axes(p), origins[name])
        for name, p in model.named_parameters()
    ]


def _axes(parameter: nn.Parameter) -> dict[str, int]:
    if not isinstance(parameter, DTensor):
        return {}
    pairs = zip(axes_of(parameter.device_mesh), parameter.placements, strict=True)
    return {axis.name: len(axis.ranks) for axis, x in pairs if len(axis.ranks) > 1 and not x.is_replicate()}


def stored_plan(model: nn.Module) -> Plan:
    """Like `plan_of`, but also after `parallelize_module`, which leaves some parameters plain."""

    def entry(parameter: nn.Parameter) -> Any:
        if isinstance(parameter, DTensor):
            return next(iter(plan_of(nn.ParameterList([parameter])).values()))
        return (None,) * parameter.ndim

    return folded({name: entry(parameter) for name, parameter in model.named_parameters()})


def origins_of(loaded: LoadedModel) -> dict[str, str]:
    """For each parameter, what will decide its layout. Call it before the model is sharded."""
    names, keys = dict(loaded.model.named_parameters(remove_duplicate=False)), dict[nn.Parameter, str]()
    for key, entry in (loaded.plan or {}).items():
        for name in (x for suffix in ("", ".weight", ".bias") for x in matching(key + suffix, names)):
            keys.setdefault(names[name], f"the plan's entry {key!r}: {entry!r}")

    def origin(parameter: nn.Parameter) -> str:
        if isinstance(parameter, DTensor) or recorded_mark(parameter) is not None:
            return "the model's own annotation"
        return keys.get(parameter, "the inferred plan" if loaded.plan is None else "no entry of the plan")

    return {name: origin(parameter) for name, parameter in names.items()}
