"""Random values outside our graphs are one process's, however the ranks were seeded."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from torch.nn import functional as F

from tests.support.checks import QUICK, assert_close, assert_gradients_close, compiled, grid, new_mesh
from tests.support.pool import extended, on_ranks
from tests.support.state import one_layer

from .support import Mlp, from_all_ranks, loss_of, pair


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Mlp(), Mlp()])

    def forward(self, x):
        for block in self.blocks:
            x = F.dropout(x, 0.5)
            torch._dynamo.graph_break()
            x = block(x)
        return x


class Broken(Mlp):
    def forward(self, x):
        x = F.dropout(x, 0.5)
        torch._dynamo.graph_break()
        x = self.up(x)
        torch._dynamo.graph_break()
        x = F.dropout(x, 0.5)
        torch._dynamo.graph_break()
        return self.down(x)


@pytest.mark.parametrize("how", ["blocks", "graph breaks", extended("uncompiled")])
@on_ranks(2)
def test_dropout_is_the_first_ranks(how):
    (model, reference), x = pair(Broken if how == "graph breaks" else Dropping), torch.randn(8, 4)
    for block in model.blocks if how == "blocks" else ():
        block.compile(backend="tpcompile", options=QUICK)
    run = compiled(model, fullgraph=False) if how == "graph breaks" else model
    for seed in (1, 2):
        torch.manual_seed(seed + 10 * dist.get_rank())
        got = run(x)
        torch.manual_seed(seed)
        want = (torch.compile(reference, backend="aot_eager") if how == "graph breaks" else reference)(x)
        if how != "graph breaks":  # a compiled mask differs from an eager one
            assert_close(got, want)
            loss_of(want).backward()
        assert torch.equal(*from_all_ranks(got.detach()))
        loss_of(got).backward()
    if how != "graph breaks":
        assert_gradients_close(model, reference)


@on_ranks(2)
def test_sampling_gives_the_first_ranks_text():
    model, reference = pair(lambda: one_layer("llama", use_cache=True), None)
    model.forward, prompt = compiled(model.forward), torch.tensor([[3, 4, 5]])
    torch.manual_seed(dist.get_rank())
    got = model.generate(prompt, do_sample=True, max_new_tokens=5)
    torch.manual_seed(0)
    assert torch.equal(got, reference.generate(prompt, do_sample=True, max_new_tokens=5))


@pytest.mark.quick
@on_ranks(2)
@torch.no_grad()
def test_draws_like_a_weight_are_one_processes():
    def draw(m):
        m.up.weight.add_(torch.randn_like(m.up.weight))
        m.norm.weight.mul_(torch.rand_like(m.norm.weight))
        m.down.weight.copy_(torch.bernoulli(m.down.weight.sigmoid()))
        m.up.bias.exponential_()
        m.down.bias.data = torch.randn(4)
        nn.init.orthogonal_(m.down.weight)
        nn.init.trunc_normal_(m.norm.bias)

    model, reference = pair()
    torch.manual_seed(dist.get_rank())
    draw(model)
    torch.manual_seed(0)
    draw(reference)
    for got, want in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(got, want)


@on_ranks(4)
@torch.no_grad()
def test_ranks_with_their_own_data_keep_their_own_generators():
    def draws_after(model, x):
        torch.manual_seed(dist.get_rank())
        compiled(model)(x)
        return from_all_ranks(torch.rand(()).item())

    first, second, third, fourth = draws_after(pair(mesh=grid())[0], torch.ones(4, 4))
    assert first == second != third == fourth
    mesh = new_mesh()
    rows = DTensor.from_local(torch.ones(2, 4), mesh, [Shard(0)])
    assert len(set(draws_after(pair(mesh=mesh)[0], rows))) == 4


@on_ranks(2)
@torch.no_grad()
def test_a_sampling_loop_of_the_users_own():
    (model, _), x = pair(), torch.ones(5, 4)
    run = compiled(model)
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        x = torch.bernoulli(run(x).sigmoid())
    assert torch.equal(*from_all_ranks(x))


@on_ranks(4)
def test_replicas_that_train_on_one_batch_drop_out_alike():
    model, reference = pair(lambda: nn.Sequential(nn.Dropout(0.5), Mlp()), mesh=grid())
    model[1].compile(backend="tpcompile", options=QUICK)
    for m, seed in ((model, dist.get_rank()), (reference, 0)):
        torch.manual_seed(seed)
        loss_of(m(torch.ones(8, 4))).backward()
    assert_gradients_close(model, reference)
