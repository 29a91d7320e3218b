"""Random ops in sharded graphs: their backward, their quality, and what is reported of them."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tpcompile
from tests.support.checks import assert_close, assert_same_on_all_ranks, compiled, last_report, tp_mesh
from tests.support.pool import extended, on_ranks
from tpcompile.rules.random import keyed_uniform


@pytest.mark.parametrize("codegen, recompute", [extended("inductor", False), ("eager", True)])
@on_ranks(2)
def test_backward_uses_the_forward_mask(codegen, recompute):
    mesh, x = tp_mesh(), torch.ones(9, 40, requires_grad=True)

    def drop(x):
        return F.dropout(tpcompile.mark_sharding(x, mesh, ("tp", None)), 0.25)

    run = compiled(
        (lambda x: checkpoint(drop, x, use_reentrant=False)) if recompute else drop, codegen=codegen
    )
    first, second = run(x), run(x)
    assert_same_on_all_ranks(torch.rand(3))  # generators that agreed still do
    first.sum().backward()
    assert_close(x.grad, first)
    assert not torch.equal(first, second)
    assert 0.65 < (first > 0).float().mean() < 0.85


@on_ranks(2)
def test_each_head_of_split_attention_has_its_own_mask():
    mesh = tp_mesh()

    def attend(x):
        x = tpcompile.mark_sharding(x, mesh, (None, "tp", None, None))
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

    heads = compiled(attend)(torch.ones(1, 2, 16, 4))
    assert_same_on_all_ranks(heads)
    assert not torch.equal(heads[:, 0], heads[:, 1])
    assert "dropout" in last_report().declined[0].reason


@on_ranks(2)
def test_dropout_on_a_replicated_value_of_a_model_that_dtensor_sharded():
    layers = nn.Sequential(nn.Dropout(0.5), nn.Linear(8, 4), nn.Linear(4, 8))
    reference = copy.deepcopy(layers)
    model = parallelize_module(layers, tp_mesh(), {"1": ColwiseParallel(), "2": RowwiseParallel()})
    torch.manual_seed(dist.get_rank())
    got = compiled(model)(torch.ones(5, 8))
    torch.manual_seed(0)
    assert_close(got, compiled(reference)(torch.ones(5, 8)))


@on_ranks(2)
def test_other_distributions_come_from_the_first_rank():
    mesh = tp_mesh()
    run = compiled(lambda x: tpcompile.mark_sharding(x, mesh, ("tp",)).exp() + torch.randn(5))
    torch.manual_seed(dist.get_rank())
    got = run(torch.zeros(5))
    torch.manual_seed(0)
    assert_close(got, 1 + torch.randn(5))
    assert "randn" in last_report().fallbacks[0].name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_keyed_values_are_uniform_and_independent(dtype):
    draws = [keyed_uniform(torch.tensor(key), [300, 300], dtype).double() for key in ([0, 0], [1, 0], [0, 1])]
    x, sigma = draws[0], 1 / 300
    assert x.min() >= 0 and x.max() < 1
    assert ((torch.histc(x, 16, 0, 1) / x.numel() - 1 / 16).abs() < sigma).all()
    for other in (*draws[1:], x.roll(1, 0), x.roll(1, 1)):
        assert torch.corrcoef(torch.stack([x.flatten(), other.flatten()]))[0, 1].abs() < 4 * sigma
