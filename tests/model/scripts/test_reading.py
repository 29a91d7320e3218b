"""Reading a split tensor gives one process's value, and never hangs."""

import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from tests.support.checks import assert_close, assert_gradients_close, compiled, new_mesh, observed
from tests.support.pool import extended, on_ranks
from tests.support.state import five_rows
from tpcompile.runtime.consistency import digest_exchange
from tpcompile.runtime.peer.agreement import Unavailable

from .support import Mlp, loss_of, pair, refused, refused_alone

READS = [
    *(torch.sum, torch.mean, torch.max, torch.min, torch.amax, torch.std, torch.median, torch.argmax),
    *(torch.norm, torch.count_nonzero, torch.linalg.norm, torch.linalg.vector_norm, torch.flatten),
    *(lambda x, order=order: x.norm(order) for order in (0, 1, 3, torch.inf, -torch.inf)),
    lambda x: x.abs().max() / x.numel() ** 0.5,
    lambda x: x.isfinite().all(),
    lambda x: (x > 0).any(),
    lambda x: (x > 0).sum(),
    lambda x: x.sum(-1),
    lambda x: x[x > 0],
    lambda x: x[-1],
    lambda x: x[::2],
    lambda x: x * torch.arange(x.shape[-1]),
    lambda x: x.bfloat16().float().mean(),
    lambda x: torch.cat([x, x]),
    lambda x: torch.tensor(x.tolist()),
    lambda x: torch.tensor(x.numpy()),
]


@pytest.mark.quick
@pytest.mark.parametrize("layout", ["tp4", "2x2"])
@on_ranks(4)
def test_reads_of_uneven_and_empty_shards(layout):
    models = []
    for each in (layout, "one"):
        torch.manual_seed(0)
        models.append(five_rows(each))
    for ours, theirs in zip(*(model.state_dict().values() for model in models), strict=True):
        for number, read in enumerate(READS):
            got, want = read(ours), read(theirs)
            torch.testing.assert_close(
                torch.tensor(got.tolist()), torch.tensor(want.tolist()), msg=str(number), equal_nan=True
            )
        assert f"{ours}" == f"{theirs}" and f"{ours.max():.3f}" == f"{theirs.max():.3f}"
        assert torch.equal(ours, theirs) and torch.allclose(theirs, ours)


@pytest.mark.quick
@pytest.mark.parametrize("order", [2, torch.inf])
@on_ranks(2)
def test_clipping_takes_one_collective_and_any_rank_may_log_its_norm(order):
    (model, reference), x = pair(), torch.randn(3, 4)
    for run in (compiled(model), reference):
        loss_of(run(x)).backward()
    norms = []
    sent = observed(lambda: norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.01, order)))
    want = nn.utils.clip_grad_norm_(reference.parameters(), 0.01, order)
    assert sent == {"all_gather": 1}
    if dist.get_rank():
        assert float(norms[0]) == pytest.approx(want.item()) and f"{norms[0]:.4f}" == f"{want:.4f}"
    assert_close(norms[0].full_tensor(), want)
    assert_gradients_close(model, reference)


@on_ranks(2)
def test_hooks_and_autograd_grad_see_full_gradients():
    (model, reference), x, found = pair(), torch.randn(3, 4), ([], [])
    for m, run, seen in zip((model, reference), (compiled(model), reference), found, strict=True):
        m.up.weight.register_hook(
            lambda g, seen=seen: seen.append(g.norm().item()) or g * torch.ones(7, 4).tril()
        )
        m.down.weight.register_post_accumulate_grad_hook(
            lambda p, seen=seen: seen.append(p.grad.sum().item())
        )
        seen += [g.abs().max().item() for g in torch.autograd.grad(loss_of(run(x)), list(m.parameters()))]
        loss_of(run(x)).backward()
    assert sorted(found[0]) == pytest.approx(sorted(found[1]), abs=1e-6)
    assert_gradients_close(model, reference)


class Penalized(Mlp):
    def forward(self, x):
        penalty = sum(p.pow(2).sum() for p in self.parameters())
        first = next(self.up.parameters())
        return loss_of(super().forward(x)) + 0.1 * penalty + (x @ first.t()).mean(), penalty


@pytest.mark.parametrize("how", ["compiled", "eager"])
@on_ranks(2)
def test_a_penalty_on_all_parameters(how):
    (model, reference), x = pair(Penalized), torch.randn(3, 4)
    results = [(compiled(model) if how == "compiled" else model)(x), reference(x)]
    for m, (loss, penalty) in zip((model, reference), results, strict=True):
        total = 0
        for p in m.parameters():
            total += p.norm()
        (loss + penalty + total).backward()
    assert [y.item() for y in results[0]] == pytest.approx([y.item() for y in results[1]])
    assert_gradients_close(model, reference)


@on_ranks(2)
def test_an_overflow_in_one_shard_skips_the_step_on_all_ranks():
    model, reference = pair()
    scaler, optimizer = torch.amp.GradScaler("cpu", 4.0), torch.optim.SGD(model.parameters(), lr=1)
    scaler.scale(loss_of(compiled(model)(torch.randn(3, 4)))).backward()
    model.up.bias.grad[-1] = torch.inf
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2 and torch.equal(model.up.weight, reference.up.weight)


@pytest.mark.parametrize("hosts", [1, 2])
@on_ranks(2)
def test_a_read_on_one_rank_alone_is_refused(hosts):
    memory = (
        digest_exchange.SharedMemory if hosts == 1 else mock.Mock(side_effect=Unavailable("another host"))
    )
    with mock.patch.object(digest_exchange, "SharedMemory", memory):
        model, _ = pair(mesh=new_mesh())
    refused_alone(lambda: model.up.weight.norm().item(), "a gather of", "on every rank", rank=hosts - 1)


@on_ranks(2)
@torch.no_grad()
def test_a_read_beside_another_ranks_call_is_named_on_both():
    model, _ = pair()
    run, x = compiled(model), torch.ones(2, 4)
    run(x)
    refused(model.up.weight.full_tensor if dist.get_rank() else lambda: run(x), "full_tensor .* on rank 1")


@pytest.mark.parametrize("seconds", [2.5, extended(25)])
@on_ranks(2)
def test_a_rank_that_is_only_late_is_waited_for(seconds):
    model, reference = pair()
    time.sleep(seconds * dist.get_rank())
    assert model.up.weight.sum().item() == pytest.approx(reference.up.weight.sum().item())
    assert isinstance(model.up.weight.sum(), DTensor)


@on_ranks(2)
def test_a_compiled_step_reads_a_gradient():
    def step(m):
        loss_of(m(x)).backward()
        return m.up.weight.grad.norm()

    (model, reference), x = pair(), torch.randn(3, 4)
    assert compiled(step, fullgraph=False)(model).item() == pytest.approx(step(reference).item())


@on_ranks(2)
def test_rows_of_a_weight_as_an_argument():
    (model, reference), results = pair(), []
    for m, run in ((model, compiled(model)), (reference, reference)):
        rows = m.up.weight.data[2:5]
        loss_of(run(m.up.weight[:3])).backward()
        m.up.weight.data.mul_(2)
        results.append(run(rows))
    assert_close(*results)
    assert_gradients_close(model, reference)
