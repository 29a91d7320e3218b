"""What the ranks compare, and synchronise, where a parallelized model runs outside our graphs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate

from tpcompile.compat import tree_leaves
from tpcompile.compat.dtensors import is_tracing
from tpcompile.runtime.consistency.compare import GroupCheck, agree, digest_exchanges_along
from tpcompile.runtime.consistency.digest_exchange import DigestExchange
from tpcompile.runtime.consistency.facts import CallSignature, call_fact
from tpcompile.runtime.mesh import MeshAxis, axes_of

from .tensors import fingerprints_of_all, placements_of

_CALL = CallSignature([call_fact("an uncompiled call of the model")])
_GRADIENT = CallSignature([call_fact("the backward of an uncompiled layer")])


def passes_own_rows(exchange: DigestExchange, inputs: Sequence[Any]) -> bool:
    """Whether each rank passes its own data. It may sample that, so generators stay apart from now on."""
    data = (x for x in inputs if type(x) is DTensor and not isinstance(x, nn.Parameter))
    found = any(not placements_of(x).get(exchange.members, Replicate()).is_replicate() for x in data)
    exchange.has_own_rows |= found
    return found


@torch.compiler.disable
def enter_model(
    model: nn.Module, axes: Sequence[MeshAxis], replicas: Sequence[MeshAxis], args: Any, kwargs: Any
) -> None:
    """The ranks take the first one's random state, for dropout between graphs, and compare arguments."""
    if torch.compiler.is_compiling() or is_tracing():
        return
    if replicas and torch.is_grad_enabled() and _drops_out(model):
        axes = [*axes, *replicas]  # it is being trained, so replicas must agree too
    named = [(f"argument {i}", x) for i, x in enumerate(tree_leaves(args))]
    values, leaves = fingerprints_of_all([*named, *sorted(kwargs.items())]), tree_leaves((args, kwargs))
    checks = []
    for exchange in digest_exchanges_along(axes):
        has_own_rows = passes_own_rows(exchange, leaves) or exchange.has_own_rows
        checks.append(GroupCheck(exchange, _CALL, (), values, None if has_own_rows else axes[0].device_type))
    agree(checks)


def _drops_out(model: nn.Module) -> bool:
    return any(isinstance(layer, nn.Dropout) and layer.training and layer.p for layer in model.modules())


def check_gradient(full: torch.Tensor, parameter: DTensor, name: str) -> None:
    """Each rank keeps its part of its own gradient of `full`, which is right only if all have the same."""
    axes = axes_of(parameter.device_mesh)

    def compare(gradient: torch.Tensor | None) -> None:
        values = fingerprints_of_all([(f"the gradient of {name}", gradient)])
        agree([GroupCheck(exchange, _GRADIENT, (), values) for exchange in digest_exchanges_along(axes)])

    if full.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        full.register_hook(compare)
