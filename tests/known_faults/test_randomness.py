"""A random value depends on the first rank's seed, the call and the global index."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional as F

import tpcompile
from tests.support.checks import (
    assert_same_on_all_ranks,
    compiled,
    grid,
    last_report,
    sharded_copy,
    tp_mesh,
    train_step,
)
from tests.support.models import PLAN, Tower
from tests.support.pool import extended, on_ranks


@pytest.mark.parametrize("shape", [(8, 8), extended((8, 7))], ids=str)
@on_ranks(4)
def test_dropout_has_one_mask_on_any_mesh_and_layout(shape):
    alone = init_device_mesh("cpu", (4, 1), mesh_dim_names=("dp", "tp"))["tp"]
    masks = []
    for mesh in (alone, grid()["tp"], tp_mesh()):
        for spec in ((None, None), ("tp", None), (None, "tp")):
            torch.compiler.reset()
            run = compiled(
                lambda x, mesh=mesh, spec=spec: F.dropout(tpcompile.mark_sharding(x, mesh, spec), 0.5)
            )
            torch.manual_seed(5 if mesh.get_local_rank() == 0 else dist.get_rank())
            masks.append(run(torch.ones(shape)))
    assert all(torch.equal(mask, masks[0]) for mask in masks)
    assert not torch.equal(masks[0][:4], masks[0][4:])


@on_ranks(2)
def test_replicas_agree_though_seeded_differently():
    reference = Tower(dropout=0.3)
    model, inputs = sharded_copy(reference, PLAN), reference.inputs()
    torch.manual_seed(dist.get_rank())
    assert_same_on_all_ranks(train_step(compiled(model), inputs).detach())
    assert_same_on_all_ranks(model.blocks[0].mlp_norm.weight.grad.to_local())
    assert not last_report().fallbacks
