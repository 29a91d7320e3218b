"""Replicas stay equal where a GPU's could differ. On the CPU, an op's last bit is made the rank's."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tpcompile
from tests.support.checks import (
    assert_close,
    assert_same_on_all_ranks,
    check_function,
    compiled,
    last_report,
    tp_mesh,
)
from tests.support.pool import extended, on_ranks
from tpcompile.compiler.lowering import replicas

as_on_gpus = mock.patch.object(replicas, "may_differ", lambda program: True)


@torch.library.custom_op("tests::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(dist.get_rank()))
    return x + 1e-6 * noise


jitter.register_fake(torch.empty_like)
jitter.register_autograd(lambda ctx, grad: jitter(grad))


def taken():
    return [each.cause.partition(" ")[0] for each in last_report().collectives if "first rank" in each.cause]


CHOICES = {
    "topk": lambda scores: scores.topk(2).indices[:, 1],
    "sort": lambda scores: scores.argsort(descending=True)[:, 0],
    "argmax": lambda scores: scores.argmax(1),
    "min": lambda scores: scores.min(1).indices,
}


@pytest.mark.parametrize("choice", CHOICES)
@on_ranks(2)
@as_on_gpus
def test_split_work_follows_the_first_ranks_choice(choice):
    mesh = tp_mesh()

    def route(scores, table):
        picked = CHOICES[choice](jitter(scores))
        return picked, tpcompile.mark_sharding(table, mesh, (None, "tp"))[picked].sum(1)

    table = torch.arange(4.0)[:, None].expand(4, 512).contiguous()
    picked, rows = compiled(route)(torch.zeros(32, 4), table)
    assert taken() == [choice], last_report()
    assert_same_on_all_ranks(picked)
    assert_close(rows, 512.0 * picked)


@pytest.mark.parametrize("options", [{}, extended({"overlap": "always", "codegen": "inductor"})], ids=str)
@on_ranks(2)
@as_on_gpus
def test_values_and_gradients_are_one_processs(options):
    def experts(mark, x, router, up, down):
        weights, chosen = (x @ router).softmax(1).topk(2)
        rows = (x[chosen] @ mark(up, None, "tp")).sin() @ mark(down, "tp", None)
        return (rows * weights[..., None]).sum(1)

    check_function(experts, *(torch.randn(shape) for shape in ((9, 8), (8, 4), (8, 6), (6, 8))), **options)
    assert "topk" in taken()


@on_ranks(2)
@as_on_gpus
def test_a_whole_embeddings_gradient_is_the_first_ranks():
    table, weight, mesh = torch.randn(5, 4, requires_grad=True), torch.randn(4, 6), tp_mesh()

    def embed(ids):
        return (jitter(table[ids]) @ tpcompile.mark_sharding(weight, mesh, (None, "tp"))).sum()

    compiled(embed)(torch.tensor([0, 3, 3, 1])).backward()
    assert_same_on_all_ranks(table.grad)
    assert_close(table.grad, torch.tensor([1.0, 1, 0, 2, 0])[:, None] * weight.sum(1))


@on_ranks(2)
@as_on_gpus
def test_one_rank_may_still_choose_among_the_results_alone():
    mesh = tp_mesh()

    def step(x):
        y = tpcompile.mark_sharding(x, mesh, ("tp",)).sin().cumsum(0).cos()
        return y.argmax() if dist.get_rank() == 0 else y

    compiled(step)(torch.randn(8))
    assert not taken()
