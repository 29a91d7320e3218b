"""The ranks compare their models and plans, before `parallelize` sends anything."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tpcompile.api.roles import Roles
from tpcompile.runtime.annotation import shards_text
from tpcompile.runtime.consistency.compare import (
    GroupCheck,
    agree,
    announce_failure,
    digest_exchanges_along,
    groups_along,
)
from tpcompile.runtime.consistency.facts import CallSignature, Fact, call_fact, tensor_text
from tpcompile.runtime.mesh import MeshAxis, axes_of

from ..activations import Activations
from ..replacing import Shardings


@contextlib.contextmanager
def sharing_failures(mesh: DeviceMesh) -> Iterator[None]:
    """If the block raises on this rank, the others raise when they reach `agree_on_plan`, and do not hang."""
    groups = groups_along(axes_of(mesh))
    try:
        yield
    except Exception as error:
        announce_failure(groups, "parallelize", error)
        raise


def agree_on_plan(
    model: nn.Module,
    mesh: DeviceMesh,
    shardings: Shardings,
    roles: Roles,
    layouts: Mapping[nn.Module, Activations],
) -> None:
    facts = [
        call_fact("parallelize"),
        Fact("the plan", "the mesh", f"{mesh.mesh.tolist()} with the axes {mesh.mesh_dim_names}"),
        Fact("the plan", "sequence_parallel", str(bool(roles.sequence_parallel))),
        Fact("the plan", "the roles", str(roles)),
        *_tensor_facts(model, axes_of(mesh), shardings),
    ]
    for name, module in model.named_modules():
        if module in layouts:
            _, inputs, outputs, returns = layouts[module]
            text = ", ".join(map(str, [layout.placements for layout in inputs + outputs] + list(returns)))
            facts.append(Fact("the plan", f"the layout around {name or 'the model'}", text))
    signature = CallSignature(facts)
    exchanges = digest_exchanges_along(axes_of(mesh))
    agree([GroupCheck(exchange, signature) for exchange in exchanges])
    for exchange in exchanges:
        exchange.has_own_rows = False  # an earlier model's inputs say nothing of this one's


def _tensor_facts(model: nn.Module, mesh: tuple[MeshAxis, ...], shardings: Shardings) -> Iterator[Fact]:
    first_names = dict[torch.Tensor, str]()
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    for number, (name, t) in enumerate(tensors, 1):
        first = first_names.setdefault(t, name)
        traits = ["tied to " + first] * (first != name) + ["on meta"] * t.is_meta
        traits += ["frozen"] * (isinstance(t, nn.Parameter) and not t.requires_grad)
        yield Fact("the model", name, ", ".join([tensor_text(t.dtype, t.ndim), *traits]), tuple(t.shape))
        yield Fact("the order of the model's tensors", f"number {number}", name)
        if isinstance(t, nn.Parameter):
            yield Fact("the plan", name, shards_text(shardings.get(t, ()), mesh))
