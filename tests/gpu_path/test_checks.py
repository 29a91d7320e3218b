"""The comparison of values on a GPU, which must not make the host wait for the present call."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tpcompile
from tests.support.checks import compiled
from tests.support.pool import on_stub

from .test_collectives import own_mesh


@on_stub(2)
@torch.no_grad()
def test_different_tokens_are_named_at_the_next_call():
    model = tpcompile.parallelize(torch.nn.Embedding(8, 64).cuda(), own_mesh(), {"": "colwise"})
    run, tokens = compiled(model, kernels="torch"), torch.arange(6, device="cuda")
    run(tokens)
    waited, synchronize = [], torch.cuda.Event.synchronize
    with mock.patch.object(torch.cuda.Event, "synchronize", lambda event: waited.append(synchronize(event))):
        run(tokens + dist.get_rank())
        assert len(waited) == 1  # for the call before
    with pytest.raises(tpcompile.ShardingError, match="in the previous call is"):
        run(tokens)


@on_stub(2)
def test_the_ranks_take_the_first_ones_generator():
    model = tpcompile.parallelize(torch.nn.Embedding(8, 64).cuda(), own_mesh(), {"": "colwise"})
    torch.manual_seed(7 + dist.get_rank())
    compiled(model, kernels="torch")(torch.arange(6, device="cuda"))
    assert torch.cuda.initial_seed() == torch.initial_seed() == 7
