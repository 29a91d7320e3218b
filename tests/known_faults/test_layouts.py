"""Each element is on the rank that the annotations name, and each parameter exists once."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import tpcompile
from tests.support.checks import assert_trains_alike, compiled, grid, planned, tp_mesh
from tests.support.pool import on_ranks
from tests.support.state import assert_same_values, five_rows, on_meta
from tpcompile.compat import StridedShard

from .support import check_owners, run_marked


@on_ranks(2)
def test_a_view_keeps_each_ranks_interleaved_rows():
    check_owners(lambda m, x: m(x.view(2, 4, 2), None, "tp", None).view(4, 4) * 1, [[0] * 4, [1] * 4] * 2)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(7, 4), nn.Linear(4, 7, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.embedding(tokens).tanh())


@pytest.mark.parametrize("how", ["materialize", "to_empty"])
@on_ranks(2)
def test_a_tied_embedding_built_on_meta_is_one_parameter(how):
    model = tpcompile.parallelize(on_meta(Tied), tp_mesh(), {"embedding": "rowwise", "head": "colwise"})
    model = tpcompile.materialize(model) if how == "materialize" else model.to_empty(device="cpu")
    assert model.head.weight is model.embedding.weight
    assert len(list(model.parameters())) == 1
    model.load_state_dict((reference := Tied()).state_dict())
    assert_trains_alike(compiled(model), model, reference, {"tokens": torch.tensor([0, 6, 3, 6])})


@on_ranks(2)
def test_types_that_the_process_group_lacks_are_gathered_exactly():
    names = ("uint16", "uint32", "uint64", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu")
    bits = torch.arange(256).to(torch.uint8).view(4, 64)
    tensors = [bits.view(getattr(torch, name)).clone() for name in names]
    for got in run_marked(lambda m, *xs: [m(x, "tp", None).clone() for x in xs], *tensors):
        assert torch.equal(got.view(torch.uint8), bits), got.dtype
    assert planned()


def check_row_order(mesh, rows):
    layer, numbers = nn.Linear(2, rows), torch.arange(float(rows))
    layer.load_state_dict({"weight": numbers[:, None].expand(-1, 2), "bias": numbers})
    fully_shard(tpcompile.parallelize(layer, mesh["tp"], {"": "colwise"}), mesh=mesh["dp"])
    assert layer.weight.placements == (StridedShard(0, split_factor=2), Shard(0))
    for x in layer.parameters():
        for gathered in x.full_tensor(), tpcompile.shard(x, x.device_mesh, (None,) * x.ndim).to_local():
            assert (gathered.view(rows, -1) == numbers[:, None]).all(), gathered


@pytest.mark.parametrize("rows", [8, 7, 1])
@on_ranks(4)
def test_rows_keep_their_order_under_fsdp(rows):
    check_row_order(grid(), rows)


@pytest.mark.extended
@on_ranks(8)
def test_row_order_where_the_stripes_are_split_unequally():
    check_row_order(dist.init_device_mesh("cpu", (4, 2), mesh_dim_names=("dp", "tp")), 9)


@pytest.mark.parametrize("source", ["tp4", "2x2"])
@on_ranks(4)
def test_five_rows_on_four_ranks_survive_a_checkpoint(source, tmp_path):
    dcp.save(states.get_model_state_dict(compiled(five_rows(source))), checkpoint_id=tmp_path)
    torch.manual_seed(0)
    reference = five_rows("one")
    for layout in ("one", "tp2", "tp4", "2x2"):
        model = five_rows(layout)
        dcp.load(model.state_dict(), checkpoint_id=tmp_path)
        assert_same_values(model, reference)
