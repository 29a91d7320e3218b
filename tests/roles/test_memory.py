"""What a rank keeps for backward."""

import pytest
import torch
import torch.distributed as dist

from tests.support.checks import assert_close, compiled, observed, planned, train_step
from tests.support.models import Checkpointed, Tower
from tests.support.pool import extended, on_ranks

from .support import check_roles, kept_bytes, with_roles


def check_share(sizes, kv_heads, **how):
    reference = Tower(kv_heads=kv_heads)
    inputs = reference.inputs(1, 64)
    model, run = check_roles(reference, inputs, sizes, **how)
    ours, alone = (
        kept_bytes(lambda: run(**inputs), model),
        kept_bytes(lambda: compiled(reference)(**inputs), reference),
    )
    assert 0.8 < ours * dist.get_world_size() / alone <= 1.15


@pytest.mark.parametrize(("axis", "kv_heads"), [("tp", 2), ("cp", 1), extended("cp", 2)])
@on_ranks(2)
def test_a_rank_keeps_its_share(axis, kv_heads):
    check_share({axis: 2}, kv_heads, sequence_parallel=True)


@pytest.mark.extended
@pytest.mark.parametrize("sizes", [{"tp": 4}, {"cp": 4}, {"cp": 2, "tp": 2}])
@on_ranks(4)
def test_a_rank_of_four_keeps_its_share(sizes):
    check_share(sizes, 4, sequence_parallel=True)


@pytest.mark.parametrize(
    ("axis", "options"),
    [
        ("tp", {}),
        ("fsdp", {}),
        extended("cp", {}),
        extended("dp", {}),
        extended("tp", {"overlap": "always"}),
        *(extended(axis, {"codegen": "inductor"}) for axis in ("tp", "fsdp", "cp")),
    ],
)
@on_ranks(2)
def test_a_checkpoint_keeps_a_share_of_each_blocks_input(axis, options):
    reference = Checkpointed(depth=3)
    inputs = reference.inputs(2, 32)
    model, run = check_roles(reference, inputs, {axis: 2}, options)
    assert observed(lambda: train_step(run, inputs)).total() == planned().total()
    assert kept_bytes(lambda: run(**inputs), model) == 3 * inputs["x"].nbytes // 2


@pytest.mark.parametrize("axis", ["fsdp", extended("tp"), extended("cp")])
@on_ranks(2)
def test_recomputation_draws_the_same_dropout(axis):
    reference = Tower(dropout=0.3)
    checkpointed, inputs, gradients = Checkpointed(dropout=0.3), reference.inputs(), []
    checkpointed.load_state_dict(reference.state_dict())
    for model in (with_roles(reference, inputs, {axis: 2}), with_roles(checkpointed, inputs, {axis: 2})):
        torch.manual_seed(3)
        train_step(compiled(model), inputs)
        gradients.append(model.blocks[0].q.weight.grad.full_tensor())
    assert_close(*gradients)
