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
from tpcompile.integrations.transformers.models import Transformers, own_expert_plan, own_plan
from tpcompile.model.aliasing import refuse_shared_memory
from tpcompile.model.consistency.models import agree_on_plan, sharing_failures
from tpcompile.model.distribute import (
    distribute,
    roles_of,
    split_caches,
    stored_shardings,
    update_holders,
    was_parallelized,
)
from tpcompile.model.fully_shard import fully_sharded
from tpcompile.model.integration import INTEGRATIONS
from tpcompile.model.late_caches import watch_for_caches
from tpcompile.model.swapping import watch_swaps
from tpcompile.runtime.annotation import AxisShard
from tpcompile.runtime.calibration import calibrate
from tpcompile.runtime.mesh import axes_of, refuse_reordered_ranks
from tpcompile.runtime.peer.connection import connect

from .experts import Shardings, expert_shardings, joined, own_experts
from .limits import split_excess
from .plan import Plan, folded
from .resolve import Resolution
from .roles import AxisNames, Roles, assign_roles
from .specs import Axes, placements_from_shards, spec_from_shards, without_sections
from .tracing import ExampleInputs, trace
from .tracing.storage import Trace, as_computed, read_trace

Model = TypeVar("Model", bound=nn.Module)

INTEGRATIONS.update(peft=Peft(), transformers=Transformers())


def parallelize(
    model: Model,
    mesh: DeviceMesh,
    plan: Mapping[str, Any] | None = None,
    *,
    example_inputs: ExampleInputs | None = None,
    sequence_parallel: bool = False,
    data_parallel: AxisNames = None,
    fully_shard: AxisNames = None,
    context_parallel: AxisNames = None,
    expert_parallel: AxisNames = None,
) -> Model:
    """Shards `model`'s parameters in place, with the values of the mesh's first rank, and returns it.

    plan: globs over module or parameter names, each with a style, DTensor placements or a spec.
    example_inputs: a tuple or dict of arguments. The plan is completed from a trace with them.
    sequence_parallel: split the tokens wherever the features are not split.
    data_parallel: the mesh axes that split the batch. Weights are whole along them.
    fully_shard: those that split the batch and the weights, which are gathered for each use.
    context_parallel: those that split the sequence, through attention too.
    expert_parallel: those along which each rank stores some of the experts. They may have another role.
    """
    with sharing_failures(mesh):
        if not isinstance(sequence_parallel, bool):
            raise ShardingError(f"sequence_parallel is {sequence_parallel!r}. Pass True or False.")
        _check_model(model, mesh)
        roles = _roles(model, mesh, data_parallel, fully_shard, context_parallel, None, expert_parallel)
        resolution = _resolve(model, mesh, plan, example_inputs, roles)
        roles = resolution.roles
        refuse_shared_memory(model)
        refuse_reordered_ranks(resolution.mesh)
        layouts = resolution.layouts.bind(mesh)
    if (sequence_parallel or resolution.sequence_parallel) and resolution.tensor_axis is not None:
        roles = roles._replace(sequence_parallel=(resolution.mesh[resolution.tensor_axis].name,))
    # These need every rank. They cannot wait until the compile, since one rank may compile alone.
    with on_real_tensors(), torch.device("cpu"):
        agree_on_plan(model, mesh, resolution.shardings, roles, layouts)
        connect(mesh)
        calibrate(mesh)
    replaced = distribute(model, mesh, resolution.shardings, roles, layouts)
    caches = resolution.caches
    del resolution  # it holds the old parameters too
    update_holders(replaced)
    split_caches(model, mesh, caches)
    watch_swaps()
    watch_for_caches()
    return model


def infer_plan(
    model: nn.Module,
    mesh: DeviceMesh,
    plan: Mapping[str, Any] | None = None,
    *,
    example_inputs: ExampleInputs,
    data_parallel: AxisNames = None,
    fully_shard: AxisNames = None,
    context_parallel: AxisNames = None,
    expert_parallel: AxisNames = None,
) -> Plan:
    """The plan that `parallelize` would follow with these arguments. The model stays as it is."""
    _check_model(model, mesh)
    roles = _roles(model, mesh, data_parallel, fully_shard, context_parallel, None, expert_parallel)
    resolution = _resolve(model, mesh, plan, example_inputs, roles)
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


def _roles(model: nn.Module, mesh: DeviceMesh, *given: AxisNames) -> Roles:
    """`given` are in the order of the fields of `Roles`. A later call keeps the roles of the first."""
    sizes = {axis.name: len(axis.ranks) for axis in axes_of(mesh)}
    try:
        roles = assign_roles(list(sizes), dict(zip(Roles._fields, given, strict=True)))
    except ValueError as error:
        raise ShardingError(f"{error}.") from None
    if excess := split_excess([sizes[name] for name in roles.token_axes]):
        raise ShardingError(f"The batch {excess}.")
    earlier = roles_of(model)
    if earlier is not None and any(roles) and roles != earlier._replace(sequence_parallel=()):
        raise ShardingError(
            f"An earlier call of parallelize has fixed this model's roles ({earlier}), and this one asks for "
            f"{roles}. Name all roles in the first call."
        )
    return roles if earlier is None else earlier


def _resolve(
    model: nn.Module, mesh: DeviceMesh, plan: Any, example_inputs: ExampleInputs | None, roles: Roles
) -> Resolution:
    resolution = Resolution(model, axes_of(mesh), roles)
    axis = resolution.tensor_axis
    if roles.token_axes and axis is not None and len(resolution.mesh[axis].ranks) == 1:
        axis = None  # the roles say all that there is to say
    resolution.add_marks()
    if plan is not None:
        resolution.add_plan(
            plan_behind_adapters(model, plan), optional=own_plan(model) | own_expert_plan(model)
        )
    elif example_inputs is None and axis is not None and not was_parallelized(model):
        resolution.add_plan(plan_behind_adapters(model, own_plan(model)), strict=False)
        resolution.experts += [p for p in own_experts(resolution) if p not in resolution.shardings]
        if not (resolution.shardings or resolution.experts or roles.expert_parallel):
            raise ShardingError(
                "parallelize has nothing to go by. Pass example_inputs=... to have a plan inferred, "
                "or plan={...}, or mark parameters with mark_sharding first."
            )
    is_unchanged = _keep_stored_shardings(resolution)
    given = dict(resolution.shardings)
    traced = None
    if example_inputs is not None and (axis is not None or roles.expert_parallel):
        traced = read_trace(model, *trace(model, example_inputs))
    experts = expert_shardings(resolution, (traced.module, traced.weights) if traced else None)
    if traced and axis is not None:
        _complete(resolution, traced, axis, experts)
    resolution.shardings |= adapter_shardings(model, resolution.shardings) | given
    resolution.shardings |= {p: joined(own, resolution.shardings.get(p, ())) for p, own in experts.items()}
    if axis is not None:
        _store_as_computed(resolution, traced, axis)
    if is_unchanged and not resolution.caches:
        raise ShardingError(
            f"{next(model.named_parameters())[0]} is a DTensor already, and this call would change nothing. "
            "Remove it."
        )
    roles = resolution.roles
    for p in (p for p in model.parameters() if roles.fully_shard and not isinstance(p, DTensor)):
        planned = resolution.shardings.get(p, ())
        resolution.shardings[p] = fully_sharded(planned, p.shape, resolution.mesh, roles)
    return resolution


def _keep_stored_shardings(resolution: Resolution) -> bool:
    """A later call places new parameters, and may shard those that an earlier one left replicated.

    Returns whether this one leaves all parameters and layouts as they are.
    """
    stored, parameters = stored_shardings(resolution.model), dict(resolution.model.named_parameters())
    for name, parameter in parameters.items():
        if parameter in stored:
            planned = resolution.shardings.setdefault(parameter, stored[parameter])
            sharding = fully_sharded(planned, parameter.shape, resolution.mesh, resolution.roles)
            if set(without_sections(sharding)) == set(without_sections(stored[parameter])):
                resolution.shardings[parameter] = stored[parameter]
                resolution.exact.add(parameter)
            elif stored[parameter]:
                raise ShardingError(
                    f"{name} is a DTensor already, and split otherwise. Leave it out of the plan."
                )
    is_unchanged = resolution.shardings == stored and not resolution.layouts
    return bool(stored) and len(stored) == len(parameters) and is_unchanged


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


def _complete(resolution: Resolution, traced: Trace, axis: int, experts: Shardings) -> None:
    weights = traced.weights
    by_expert = {p: shards for p, shards in experts.items() if any(shard.axis == axis for shard in shards)}
    placed = resolution.shardings | by_expert
    given = {
        node: next((shard.dim for shard in placed[parameter] if shard.axis == axis), None)
        for node, parameter in weights.items()
        if parameter in placed
    }
    chosen = choose_split_dimensions(traced.flow, list(weights), given, len(resolution.mesh[axis].ranks))
    resolution.shardings |= {weights[node]: (AxisShard(axis, dim),) for node, dim in chosen.items()}


def _store_as_computed(resolution: Resolution, traced: Trace | None, axis: int) -> None:
    model, ranks = resolution.model, len(resolution.mesh[axis].ranks)
    found = as_computed(model, traced, resolution.shardings, resolution.exact, axis, ranks)
    resolution.shardings |= {p: found[p] for p in model.parameters() if p in found}
    resolution.caches = {name: found[buffer][0] for name, buffer in model.named_buffers() if buffer in found}
