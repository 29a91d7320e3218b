"""PyTorch's own collectives over symmetric memory, as ops with the arguments and results of our kernels.

A graph takes them where `race.py` finds them fastest. `reserve` must come first.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from tpcompile.compat.groups import symmetric_memory, symmetric_workspace
from tpcompile_kernels.collective import outputs

from ..context import PROCESS, group_context
from .agreement import together
from .memory import require_equal_rendezvous


def reserve(group: dist.ProcessGroup, device: torch.device, kind: str, size: int) -> None:
    """Makes room for `size` bytes now, since a CUDA graph cannot. All ranks call this together."""
    provider, name = symmetric_memory(), group.group_name
    context = group_context(name)
    require_equal_rendezvous(group)
    if kind != "all_reduce":
        before = symmetric_workspace(name)
        together(group, lambda: provider.get_symm_mem_workspace(name, size))
        if symmetric_workspace(name) is not before:
            PROCESS.rendezvous_count += 1
            context.old_workspaces += [] if before is None else [before]
    elif context.staging is None:
        memory = together(group, lambda: provider.empty(size, dtype=torch.uint8, device=device))
        PROCESS.rendezvous_count += 1
        together(group, lambda: provider.rendezvous(memory, group))
        context.staging = memory


@torch.library.custom_op("tpcompile::symmetric_all_reduce", mutates_args=())
def all_reduce(x: Tensor, group: str, ranks: int, after: Tensor | None) -> tuple[Tensor, Tensor]:
    """Two-shot: in a one-shot each rank adds in its own order, so replicas would differ in their bits."""
    staging = PROCESS.groups[group].staging
    assert staging is not None
    staged = staging[: x.nbytes].view(x.dtype).view(x.shape).copy_(x)
    return torch.ops.symm_mem.two_shot_all_reduce_(staged, "sum", group).clone(), outputs.token(x)


all_reduce.register_fake(lambda x, *_: (x.new_empty(x.shape), outputs.token(x)))


@torch.library.custom_op("tpcompile::symmetric_all_gather_gemm", mutates_args=())
def all_gather_gemm(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    keep: bool,
    group: str,
    ranks: int,
    after: Tensor | None,
) -> tuple[list[Tensor], Tensor, Tensor]:
    gathered, products = torch.ops.symm_mem.fused_all_gather_matmul(
        x.contiguous(), [weight.T for weight in weights], 0, group
    )
    products = [y if bias is None else y.add_(bias) for y, bias in zip(products, biases, strict=True)]
    gathered, *products = (y.view(ranks, len(x), y.shape[1]) for y in (gathered, *products))
    return products, gathered if keep else x.new_empty((0,)), outputs.token(x)


@all_gather_gemm.register_fake
def _fake_all_gather_gemm(
    x: Tensor, weights: list[Tensor], biases: object, keep: bool, group: str, ranks: int, after: object
) -> tuple[list[Tensor], Tensor, Tensor]:
    return *outputs.gather_outputs(x, weights, ranks, keep), outputs.token(x)


@torch.library.custom_op("tpcompile::symmetric_gemm_reduce_scatter", mutates_args=())
def gemm_reduce_scatter(
    xs: list[Tensor], weights: list[Tensor], group: str, ranks: int, after: Tensor | None
) -> tuple[Tensor, Tensor]:
    x, weight = (each[0] if len(each) == 1 else torch.cat(each, -1) for each in (xs, weights))
    total = torch.ops.symm_mem.fused_matmul_reduce_scatter(x.flatten(0, 1), weight.T, "sum", 0, group)
    return total.contiguous(), outputs.token(x)


gemm_reduce_scatter.register_fake(
    lambda xs, weights, *_: (outputs.scatter_output(xs, weights), outputs.token(xs[0]))
)


def reduce_scatter(x: Tensor, group: str, ranks: int, after: Tensor | None) -> tuple[Tensor, Tensor]:
    """For a rank that fused no product where its peers did. It must still call the same op as they do."""
    identity = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)
    return gemm_reduce_scatter([x], [identity], group, ranks, after)
