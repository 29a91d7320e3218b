"""A compiled graph that is kept across `destroy_process_group` and a new `init_process_group`."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import tpcompile
from tests.support.checks import compiled


def outlive_the_world(rank, store):
    def join(name, as_rank):
        if dist.is_initialized():
            dist.barrier()
            dist.destroy_process_group()
        limit = timedelta(seconds=120)
        dist.init_process_group("gloo", f"file://{store}{name}", limit, world_size=2, rank=as_rank)
        return init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))

    def sharded(mesh):
        return tpcompile.parallelize(nn.Sequential(nn.Linear(4, 4)), mesh, {"0": "rowwise"})

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model, x = compiled(sharded(join("first", rank)), transport="auto"), torch.ones(3, 4)
    expected = model(x)

    sharded(join("second", rank))  # which ends what was remembered of the first world's group
    assert torch.equal(model(x), expected)
    with pytest.raises(tpcompile.ShardingError, match="disagree on the values"):
        model(x + rank)

    join("swapped", 1 - rank)
    with pytest.raises(tpcompile.ShardingError, match="before destroy_process_group"):
        model(x)
    dist.barrier()


def test_a_kept_graph_is_checked_on_an_equal_mesh_and_refused_on_another(tmp_path):
    torch.multiprocessing.spawn(outlive_the_world, (tmp_path / "store",), nprocs=2)
