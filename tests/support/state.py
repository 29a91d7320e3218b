"""What the tests of checkpoints, `meta` models and fine-tuning share."""

import functools

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import tpcompile
from tpcompile.testing.families import hugging_face

from .checks import grid, tp_mesh, whole


def one_layer(family, **changes):
    return hugging_face(family, num_hidden_layers=1, **changes)


def on_meta(build, *args, **kwargs):
    with torch.device("meta"):
        return build(*args, **kwargs)


def with_fsdp(model):
    for module in model.modules():
        if isinstance(module, nn.ModuleList):
            for block in module:
                fully_shard(block, mesh=grid()["dp"])
    return fully_shard(model, mesh=grid()["dp"])


@functools.cache
def mesh_of(layout):
    """Of four ranks. The two halves of "tp2" do the same work."""
    return tp_mesh() if layout == "tp4" else grid()["tp"]


def assert_same_values(model, reference):
    got, want = ({**m.state_dict(), **dict(m.named_buffers())} for m in (model, reference))
    assert got.keys() == want.keys()
    for name, value in got.items():
        assert type(whole(value)) is torch.Tensor, name
        assert torch.equal(whole(value), want[name]), name


def losses(run, optimizer, batch, steps=2):
    found = []
    for _ in range(steps):
        loss = run(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.detach())
    return torch.stack(found)


def five_rows(layout):
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 1), nn.Linear(1, 9))
    if layout != "one":
        tpcompile.parallelize(model, mesh_of(layout), {"[02]": "colwise", "1": "rowwise"})
    return with_fsdp(model) if layout == "2x2" else model
