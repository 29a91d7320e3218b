"""Stored files name only `tpcompile` itself, so that they load wherever its code moves."""

import copy
import pickle
import pickletools
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

import tpcompile
from tests.support.checks import assert_close, compiled, sharded_copy, tp_mesh
from tests.support.pool import on_ranks
from tests.support.state import on_meta, one_layer
from tpcompile.model.modules import adaptation_of

from .scripts.support import Mlp, from_all_ranks, shared_folder

PLAN = {
    "0": ColwiseParallel(input_layouts=Shard(0)),
    "1": RowwiseParallel(output_layouts=Shard(0), use_local_output=False),
}


def our_names_in(value):
    """Protocol 2, which `torch.save` uses, spells each out."""
    names = (name for op, name, _ in pickletools.genops(pickle.dumps(value, 2)) if op.name == "GLOBAL")
    return {name.replace(" ", ".") for name in names if re.match("tpcompile", name)}


def test_a_plan():
    plan = tpcompile.Plan({"*.up": "colwise"})
    assert our_names_in(plan) == {"tpcompile.Plan"}
    assert type(pickle.loads(pickle.dumps(plan))) is tpcompile.Plan


@on_ranks(2)
def test_models():
    recurrent = sharded_copy(nn.LSTM(2, 2), {"weight_*": ("tp", None)})
    with torch.no_grad():
        recurrent(torch.ones(1, 2))  # it keeps the weights that it read
    with_layouts = sharded_copy(nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4)), PLAN)
    for model in (with_layouts, recurrent, sharded_copy(one_layer("llama"))):
        assert our_names_in(model) == {"tpcompile._load_module", "tpcompile._before_loading"}


@on_ranks(2)
def test_a_model_with_no_values():
    model = on_meta(Mlp)
    model.register_buffer("table", torch.empty(2, device="meta"), persistent=False)
    tpcompile.parallelize(model, tp_mesh(), {"up": "colwise"}).to_empty(device="cpu")
    names = ("_load_module", "_before_loading", "_after_loading", "_UninitializedBuffer")
    assert our_names_in(model) == {f"tpcompile.{name}" for name in names}
    with pytest.raises(tpcompile.ShardingError, match="no values: table"):
        pickle.loads(pickle.dumps(model))(torch.ones(4))


@on_ranks(2)
def test_the_first_ranks_file_has_each_ranks_own_place_in_the_mesh():
    reference, x = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4)), torch.randn(6, 4)
    model = sharded_copy(reference, PLAN)
    loaded = pickle.loads(from_all_ranks(pickle.dumps(model))[0])
    assert adaptation_of(loaded) == adaptation_of(copy.deepcopy(model)) == adaptation_of(model)
    assert_close(compiled(loaded)(x), reference(x))


@on_ranks(2)
def test_a_model_in_a_ranks_own_file_loads_on_that_rank_alone():
    reference, x = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4)), torch.randn(6, 4)
    with shared_folder() as folder:
        torch.save(sharded_copy(reference, PLAN), folder / str(dist.get_rank()))
        dist.barrier()
        assert_close(compiled(torch.load(folder / str(dist.get_rank()), weights_only=False))(x), reference(x))
        other = 1 - dist.get_rank()
        with pytest.raises(
            tpcompile.ShardingError, match=f"Linear.weight is the shard that rank {other} saved"
        ):
            torch.load(folder / str(other), weights_only=False)
