"""Pickles that commit 1f500e9 wrote with `torch.save`, one file for each of 2 ranks. Never write them again.

Each holds a `model` with sequence parallelism, a tied weight and a DTensor output, its unsharded `reference`,
its `plan`, and an `empty` model whose buffer was never given values.
"""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard

import tpcompile
from tests.support.checks import assert_close, compiled
from tests.support.pool import on_ranks

from .test_pickles import our_names_in

STORED = Path(__file__).parent / "version_1"


def stored(rank):
    return torch.load(STORED / f"rank{rank}.pt", weights_only=False)


@on_ranks(2)
def test_a_model_trains_on():
    file, x = stored(dist.get_rank()), torch.randn(2, 6, 4)
    model, reference = file["model"], file["reference"]
    assert type(file["plan"]) is tpcompile.Plan and file["plan"] == tpcompile.plan_of(model)
    assert model[4].weight is model[1].weight
    output, wanted = compiled(model)(x), reference(x)
    assert output.placements == (Shard(2),)
    assert_close(output, wanted)
    output.full_tensor().square().sum().backward()
    wanted.square().sum().backward()
    for parameter, full in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(parameter.grad, full.grad)
        assert parameter.grad.norm().item() == pytest.approx(full.grad.norm().item(), rel=1e-5)


@on_ranks(2)
def test_a_model_loads_full_tensors_and_is_saved_in_the_new_form():
    file = stored(dist.get_rank())
    model = file["model"]
    model.load_state_dict({name: 2 * x for name, x in file["reference"].state_dict().items()})
    assert our_names_in(model) == {"tpcompile._load_module", "tpcompile._before_loading"}
    assert_close(pickle.loads(pickle.dumps(model))[3].weight, 2 * file["reference"][3].weight, tolerance=0)


@on_ranks(2)
def test_a_model_with_no_values_still_refuses_to_run():
    with pytest.raises(tpcompile.ShardingError, match="no values: table"):
        stored(dist.get_rank())["empty"](torch.ones(4))


@on_ranks(2)
def test_another_ranks_file_is_refused():
    other = 1 - dist.get_rank()
    with pytest.raises(tpcompile.ShardingError, match=f"the shard that rank {other} saved"):
        stored(other)


def test_a_file_opens_outside_a_job_and_before_the_import():
    script = """
import sys, torch
file = torch.load(sys.argv[1], weights_only=False)
print(torch.equal(file["model"][1].weight.to_local(), file["reference"][1].weight[3:]))
"""
    command = [sys.executable, "-c", script, STORED / "rank1.pt"]
    assert subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout == "True\n"
