"""The contenders when the ranks split the batch or the sequence. Each one's forward gives the loss."""

import copy
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import tpcompile
from bench.block.contenders import Contender, Stack, compiled, our_variants, tensor_plan, their_backend
from bench.block.settings import NO_COMMUNICATION, Settings


def role_contenders(settings: Settings, reference: Stack, mesh: DeviceMesh) -> dict[str, Contender]:
    def own_rows(x: Tensor) -> Tensor:
        return x.chunk(settings.ranks)[rank]

    rank, found, variants = mesh.get_local_rank(), {}, our_variants(settings)
    role: dict[str, Any] = {settings.role: mesh.mesh_dim_names}
    for label, how in variants.items():
        ours = tpcompile.parallelize(copy.deepcopy(reference), mesh, {}, **role)
        found[f"tpcompile {label}"] = compiled(ours, lambda x, ours=ours: loss_of(ours, x), **how)
    peer, alone = copy.deepcopy(reference), copy.deepcopy(reference)
    if settings.role == "context_parallel":
        tpcompile.parallelize(peer, mesh, tensor_plan())
        found[settings.baseline] = compiled(peer, lambda x: loss_of(peer, x), **next(iter(variants.values())))
    else:
        wrapped = _by_pytorch(peer, settings, mesh)
        found[settings.baseline] = Contender(peer, lambda x: loss_of(wrapped, own_rows(x)))
    # Whole sequences are as much arithmetic as a balanced share of each sequence.
    found[NO_COMMUNICATION] = compiled(
        alone, lambda x: loss_of(alone, own_rows(x)), **their_backend(settings)
    )
    return found


def loss_of(model: nn.Module, x: Tensor) -> Tensor:
    """A mean, since FSDP2 and DDP average the ranks' gradients."""
    return model(x).float().square().mean()


def _by_pytorch(model: Stack, settings: Settings, mesh: DeviceMesh) -> nn.Module:
    """Each block is a graph of its own, so that the hooks between the blocks can overlap communication."""
    for block in model.blocks:
        block.compile(fullgraph=True, dynamic=False, **their_backend(settings))
    if settings.role == "data_parallel":
        return DistributedDataParallel(model, process_group=mesh.get_group())
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model
