"""What the ranks compare, and make alike, where a parallelized model runs outside our graphs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ...runtime.checks.facts import Claim, call_fact
from ...runtime.checks.meeting import Visit, agree, board_of, groups_along
from ...runtime.mesh import MeshAxis, axes_of
from ...torch_internals import tree_leaves
from ...torch_internals.dtensors import is_tracing
from .inputs import placements_of
from .values import fingerprints_of_all

_CALL = Claim([call_fact("an uncompiled call of the model")])
_GRADIENT = Claim([call_fact("the backward of an uncompiled layer")])


def note_own_rows(group: str, ranks: frozenset[int], inputs: Sequence[Any]) -> None:
    """Ranks that pass their own rows may also draw them, and must then not draw alike."""
    for x in inputs:
        if isinstance(x, DTensor) and not isinstance(x, torch.nn.Parameter):
            placement = placements_of(x).get(ranks)
            if placement is not None and not placement.is_replicate() and (board := board_of(group)):
                board.has_own_rows = True


def generators_for(group: str, device_type: str) -> str | None:
    board = board_of(group)
    return None if board is None or board.has_own_rows else device_type


@torch.compiler.disable
def enter_model(axes: Sequence[MeshAxis], args: Any, kwargs: Any) -> None:
    """The ranks take the first one's random state, for dropout between graphs, and compare arguments."""
    if torch.compiler.is_compiling() or is_tracing():
        return
    groups, leaves = groups_along(axes), tree_leaves(args)
    named = [(f"argument {i}", x) for i, x in enumerate(leaves)]
    named += [(key, x) for key, x in sorted(kwargs.items())]
    values = fingerprints_of_all(named)
    for name, ranks in groups.items():
        note_own_rows(name, ranks, tree_leaves((args, kwargs)))
    agree(
        Visit(name, _CALL, (), values, generators=generators_for(name, axes[0].device_type))
        for name in groups
    )


def check_gradient(whole: torch.Tensor, parameter: DTensor, name: str) -> None:
    """Each rank keeps its part of its own gradient of `whole`, which is right only if all have the same."""
    axes = axes_of(parameter.device_mesh)

    def compare(gradient: torch.Tensor | None) -> None:
        values = fingerprints_of_all([(f"the gradient of {name}", gradient)])
        agree(Visit(group, _GRADIENT, (), values) for group in groups_along(axes))

    if whole.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        whole.register_hook(compare)
