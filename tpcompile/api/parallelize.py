"""`parallelize`: decide where each parameter lives, and only then change the model."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tpcompile.compat import on_real_tensors
from tpcompile.compiler.sharding.infer import choose_split_dimensions
from tpcompile.errors import ShardingError
from tpcompile.integrations.peft import Peft, adapter_shardings, plan_behind_adapters
from tpcompile.integrations.transformers.models import Transformers, own_plan
from tpcompile.model.aliasing import refuse_shared_memory
from tpcompile.model.consistency.models import agree_on_plan, sharing_failures
from tpcompile.model.distribute import distribute, stored_shardings, update_holders, was_parallelized
from tpcompile.model.integration import INTEGRATIONS
from tpcompile.runtime.annotation import AxisShard
from tpcompile.runtime.calibration import calibrate
from tpcompile.runtime.mesh import axes_of, refuse_reordered_ranks
from tpcompile.runtime.peer.connection import connect

from .plan import Plan, folded
from .resolve import Resolution
from .specs import Axes, placements_from_shards, spec_from_shards
from .tracing import ExampleInputs, trace

Model = TypeVar("Model", bound=nn.Module)

INTEGRATIONS.update(peft=Peft(), transformers=Transformers())


def parallelize(
    model: Model,
    mesh: DeviceMesh,
    plan: Mapping[str, Any] | None = None,
    *,
    example_inputs: ExampleInputs | None = None,
    sequence_parallel: bool = False,
) -> Model:
    """Shards `model`'s parameters in place, with the values of the mesh's first rank, and returns it.

    plan: globs over module or parameter names, each with a style, DTensor placements or a spec.
    example_inputs: a tuple or dict of arguments. The plan is completed from a trace with them.
    sequence_parallel: split the tokens wherever the features are not split.
    """
    with sharing_failures(mesh):
        if not isinstance(sequence_parallel, bool):
            raise ShardingError(f"sequence_parallel is {sequence_parallel!r}. Pass True or False.")
        resolution = _resolve(model, mesh, plan, example_inputs)
        refuse_shared_memory(model)
        refuse_reordered_ranks(resolution.mesh)
        layouts = resolution.layouts.bind(mesh)
    sequence_parallel |= resolution.sequence_parallel
    # These need every rank. They cannot wait until the compile, since one rank may compile alone.
    with on_real_tensors(), torch.device("cpu"):
        agree_on_plan(model, mesh, resolution.shardings, sequence_parallel, layouts)
        connect(mesh)
        calibrate(mesh)
    axis = resolution.mesh[resolution.tensor_axis]
    sequence_axis = axis.name if sequence_parallel else None
    replaced = distribute(model, mesh, resolution.shardings, sequence_axis, layouts)
    del resolution  # it holds the old parameters too
    update_holders(replaced)
    return model


def infer_plan(
    model: nn.Module,
    mesh: DeviceMesh,
    plan: Mapping[str, Any] | None = None,
    *,
    example_inputs: ExampleInputs,
) -> Plan:
    """The plan that `parallelize` would follow with these arguments. The model stays as it is."""
    resolution = _resolve(model, mesh, plan, example_inputs)
    parameters = model.named_parameters()
    return folded(
        {name: _entry(resolution.shardings.get(p, ()), resolution.mesh, p.ndim) for name, p in parameters}
    )


def plan_of(model: nn.Module) -> Plan:
    """How the parameters of a parallelized model are stored."""
    entries, stored = {}, stored_shardings(model)
    for name, parameter in _uncompiled(model).named_parameters():
        if not isinstance(parameter, DTensor):
            raise ShardingError(f"{name} is not sharded. Call parallelize first, or use infer_plan.")
        entries[name] = _entry(stored[parameter], axes_of(parameter.device_mesh), parameter.ndim)
    return folded(entries)


def _entry(sharding: tuple[AxisShard, ...], mesh: Axes, ndim: int) -> Any:
    """A spec, or placements where no spec gives the same shards."""
    placements = placements_from_shards(sharding, mesh)
    ordered = sorted(sharding, key=lambda shard: shard.stripes)
    plain = tuple(shard._replace(stripes=1) for shard in ordered)
    return (
        spec_from_shards(plain, mesh, ndim)
        if placements_from_shards(plain, mesh) == placements
        else placements
    )


def _uncompiled(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


def _resolve(
    model: nn.Module, mesh: DeviceMesh, plan: Any, example_inputs: ExampleInputs | None
) -> Resolution:
    _check_model(model, mesh)
    resolution = Resolution(model, axes_of(mesh))
    resolution.add_marks()
    if plan is not None:
        resolution.add_plan(plan_behind_adapters(model, plan), optional=own_plan(model))
    elif example_inputs is None and not was_parallelized(model):
        resolution.add_plan(plan_behind_adapters(model, own_plan(model)), strict=False)
        if not resolution.shardings:
            raise ShardingError(
                "parallelize has nothing to go by. Pass example_inputs=... to have a plan inferred, "
                "or plan={...}, or mark parameters with mark_sharding first."
            )
    _keep_stored_shardings(resolution)
    given = dict(resolution.shardings)
    if example_inputs is not None:
        _complete(resolution, example_inputs)
    resolution.shardings |= adapter_shardings(model, resolution.shardings) | given
    return resolution


def _keep_stored_shardings(resolution: Resolution) -> None:
    """A later call places new parameters, and may shard those that an earlier one left replicated."""
    stored, parameters = stored_shardings(resolution.model), dict(resolution.model.named_parameters())
    for name, parameter in parameters.items():
        if parameter in stored:
            sharding = resolution.shardings.setdefault(parameter, stored[parameter])
            if stored[parameter] and sharding != stored[parameter]:
                raise ShardingError(
                    f"{name} is a DTensor already, and split otherwise. Leave it out of the plan."
                )
    is_unchanged = resolution.shardings == stored and not resolution.layouts
    if stored and len(stored) == len(parameters) and is_unchanged:
        raise ShardingError(
            f"{next(iter(parameters))} is a DTensor already, and this call would change nothing. Remove it."
        )


def _check_model(model: Any, mesh: DeviceMesh) -> None:
    if not isinstance(model, nn.Module):
        raise ShardingError(f"The model is a {type(model).__name__}. Pass a torch.nn.Module.")
    if _uncompiled(model) is not model:
        raise ShardingError("The model is compiled already. Call parallelize first, and torch.compile after.")
    is_ours = was_parallelized(model)
    for name, parameter in model.named_parameters():
        if isinstance(parameter, DTensor) and not (is_ours and parameter.device_mesh == mesh):
            raise ShardingError(
                f"{name} is a DTensor already. Call parallelize on one mesh, and before fully_shard."
            )
        if nn.parameter.is_lazy(parameter):
            raise ShardingError(f"{name} has no shape yet. Run the model once before parallelize.")


def _complete(resolution: Resolution, example_inputs: ExampleInputs) -> None:
    axis = resolution.tensor_axis
    module, weights = trace(resolution.model, example_inputs)
    given = {
        node: next((shard.dim for shard in resolution.shardings[parameter] if shard.axis == axis), None)
        for node, parameter in weights.items()
        if parameter in resolution.shardings
    }
    chosen = choose_split_dimensions(module.graph, list(weights), given, len(resolution.mesh[axis].ranks))
    resolution.shardings |= {weights[node]: (AxisShard(axis, dim),) for node, dim in chosen.items()}
