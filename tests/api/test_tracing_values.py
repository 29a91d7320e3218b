"""A plan is inferred for a forward that reads tensors' values."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tpcompile
from tests.support.checks import assert_same_on_all_ranks, check_model
from tests.support.pool import on_ranks
from tpcompile.api.tracing import trace
from tpcompile.tools.explain.dry_run import fake_mesh


class Reading(nn.Linear):
    def __init__(self, read):
        super().__init__(4, 4)
        self.read, self.plain = read, torch.arange(6)
        self.register_buffer("table", torch.tensor([7, 8, 9]))

    def forward(self, x, ids):
        return self.read(self, super().forward(x), ids)


def written_through_a_view(self, y, ids):
    filled = y.new_zeros(2, 6, dtype=torch.long)
    before = filled + 1
    filled[1, 1:5] = ids.flatten()[:4]
    filled.t()[2].add_(5)
    return before.tolist(), filled.tolist()


def long_chain(self, y, ids):
    total = ids[0, 0]
    for _ in range(600):
        total = total + 1
    return int(total)


READS = {
    "item": lambda self, y, ids: (ids.max().item(), int(ids[1, 1]), float(ids.float().mean())),
    "tolist": lambda self, y, ids: ids.t().cumsum(0).tolist(),
    "branch": lambda self, y, ids: (bool((ids == 2).any()), bool((ids > 5).any()), torch.equal(ids, ids + 0)),
    "nonzero": lambda self, y, ids: [each.tolist() for each in torch.where(ids > 0)],
    "mask": lambda self, y, ids: (y[ids > 0].shape, ids[ids > 1].tolist(), y[:, ids[0] > 0].shape),
    "unique": lambda self, y, ids: [each.tolist() for each in ids.unique(return_counts=True)],
    "counts": lambda self, y, ids: ids.flatten().repeat_interleave(ids.flatten()).bincount().tolist(),
    "as sizes": lambda self, y, ids: (y[:, : ids[0, 1]].shape, torch.arange(ids.sum()).shape),
    "one hot": lambda self, y, ids: F.one_hot(ids).tolist(),
    "in a list": lambda self, y, ids: torch.tensor([ids.sum(), ids.max() + 1]).tolist(),
    "numpy": lambda self, y, ids: ids.cpu().numpy().sum(0).tolist(),
    "buffer": lambda self, y, ids: self.table[ids.clamp(max=2)].tolist(),
    "attribute": lambda self, y, ids: (self.plain[:2].tolist(), self.plain[3:].expand(2, 3).tolist()),
    "shape only": lambda self, y, ids: torch.ones_like(y).sum().item(),
    "disabled": torch.compiler.disable(lambda self, y, ids: ids.sum().item()),
    "writes": written_through_a_view,
    "long chain": long_chain,
}


@pytest.mark.parametrize("kind", READS)
def test_what_follows_from_the_inputs_is_exact(kind):
    inputs = torch.randn(2, 3, 4), torch.tensor([[0, 2, 1], [3, 0, 2]])

    def read(self, y, ids):
        assert READS[kind](self, y, ids) == want
        return y

    want = Reading(READS[kind])(*inputs)
    assert "addmm" in trace(Reading(read), inputs)[0].code


class Expert(nn.Module):
    """Narrower than the model, so that splitting each weight's longest dimension would be wrong."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 16, bias=False), nn.Linear(16, 32, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.up(x)))


def over_those_hit(experts, x, chosen):
    out, mask = torch.zeros_like(x), F.one_hot(chosen, len(experts)).permute(2, 1, 0)
    for number in mask.sum((1, 2)).nonzero():
        rows = torch.where(mask[number].squeeze(0))[1]
        out.index_add_(0, rows, experts[number](x[rows]))
    return out


def over_all(experts, x, chosen):
    out = torch.zeros_like(x)
    for number, expert in enumerate(experts):
        mask = (chosen == number).any(-1)
        out[mask] += expert(x[mask])
    return out


def sorted_by_expert(experts, x, chosen):
    order, counts = chosen.flatten().argsort(), chosen.flatten().bincount(minlength=len(experts))
    parts = x[order // chosen.shape[1]].split(counts.tolist())
    out = torch.cat([expert(part) for expert, part in zip(experts, parts, strict=True) if len(part)])
    return out[order.argsort()].unflatten(0, chosen.shape).sum(1)


def until_it_settles(experts, x, chosen):
    while (step := experts[0](x) / 4).abs().max() > 1e-3:
        x = step
    return x


class Mixture(nn.Module):
    def __init__(self, loop, experts=8):
        super().__init__()
        self.loop, self.router = loop, nn.Linear(32, experts, bias=False)
        self.experts = nn.ModuleList(Expert() for _ in range(experts))

    def forward(self, x):
        scores, chosen = self.router(x).softmax(-1).topk(2)
        return self.loop(self.experts, x, chosen) * scores[:, :1]


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("loop", [over_those_hit, over_all, sorted_by_expert, until_it_settles])
def test_every_expert_is_planned_though_the_example_skips_most(loop, device):
    with fake_mesh({"tp": 2}) as mesh:
        with torch.device(device):
            model, x = Mixture(loop), torch.randn(3, 32)
        plan = tpcompile.infer_plan(model, mesh, example_inputs=(x,))
    del plan["router.weight"]
    assert plan == {"experts.*.up.weight": ("tp", None), "experts.*.down.weight": (None, "tp")}


def test_no_activation_is_computed():
    """It would take 4 TB."""

    def read(self, y, ids):
        large = y[0, 0, :1].expand(1 << 20, 1 << 20) * 2
        positions = torch.arange(1 << 20)
        return (
            y if large.isnan().any() or (positions[:, None] < positions).all() else large[:2].argmax().item()
        )

    trace(Reading(read), (torch.randn(2, 3, 4), torch.zeros(1)))


def test_a_check_of_an_input_on_meta_passes():
    def read(self, y, ids):
        torch._check(ids.sum().item() == 5)
        return y

    inputs = torch.randn(3, 4), torch.ones(5, dtype=int, device="meta")
    assert "addmm" in trace(Reading(read), inputs)[0].code


def test_a_loop_that_never_ends_is_refused(monkeypatch):
    def read(self, y, ids):
        while (y := y - 1).sum() >= 0:
            pass

    monkeypatch.setattr("tpcompile.api.tracing.values._MOST_GUESSES_IN_A_ROW", 20)
    with pytest.raises(tpcompile.ShardingError, match="a loop in forward does not end"):
        trace(Reading(read), (torch.randn(4), None))


@on_ranks(2)
def test_ranks_with_different_weights_take_one_path():
    torch.manual_seed(torch.distributed.get_rank())
    assert_same_on_all_ranks(trace(Mixture(over_those_hit), torch.randn(3, 32))[0].code)


@on_ranks(2)
def test_a_loop_over_experts_trains_alike():
    inputs = {"x": torch.randn(12, 32, requires_grad=True)}
    check_model(Mixture(over_those_hit, 3), inputs, options={"fullgraph": False}, example_inputs=inputs)
