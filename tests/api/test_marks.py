"""Marks inside compiled functions never change a value or a gradient, and are honoured."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.nn import functional as F

import tpcompile
from tests.support.checks import assert_close, check_function, compiled, grid, last_report, planned, tp_mesh
from tests.support.pool import extended, on_ranks

TARGETS = torch.tensor([0, -100, 6, 3, 3])


def discarded_mark(m, x):
    h = x.sin()
    m(h, "tp", None)
    return h.cos().sum(0)


def write_through_a_marked_view(m, x):
    h = x * 2
    row = m(h[1:], None, "tp")
    row.mul_(3)
    return h + 1


def strided(m, x):
    return m(x.exp(), "tp", None)[1:].as_strided((2, 2), (1, 3), 1) * 2


def aliased_outputs(m, x):
    h = m(x.exp(), "tp", None).t() * 2
    return h, h[1:, 1:]


def masked(m, x):
    h = m(x, "tp", None).exp()
    return m(h[h[:, 0] > 1], None, "tp").sum(0)


def branches(m, x):
    h = m(x, "tp", None).exp()
    return torch.cond(h.sum() > 0, lambda h: h.sin(), lambda h: h.cos(), (h,))


CASES = {
    "uneven mean": (lambda m, x: m(x, "tp").mean(), (5,)),
    "empty shard": (lambda m, x: m(x, "tp", None).var(1).mean(), (1, 3)),
    "max and min": (lambda m, x: m(x, "tp", None).amax(0) - m(x, None, "tp").min(), (5, 3)),
    "any": (lambda m, x: (m(x, "tp", None) > 1).any(0), (9, 6)),
    "interleaved view": (lambda m, x: m(x, None, "tp", None).exp().view(4, 4).cumsum(0), (2, 4, 2)),
    "softmax over shards": (lambda m, x: m(x, None, "tp").softmax(-1), (3, 7)),
    "norm over shards": (lambda m, x, w: F.layer_norm(m(x, None, "tp"), (7,), w), (3, 7), (7,)),
    "rows to columns": (lambda m, x: m(m(x, "tp", None).exp(), None, "tp").sin(), (5, 7)),
    "contraction with bias": (lambda m, x, w, b: F.linear(m(x, None, "tp"), w, b), (3, 7), (5, 7), (5,)),
    "packed": (lambda m, x: torch.cat(m(x, None, "tp").split([2, 7], 1)[::-1], 1).exp(), (2, 9)),
    "embedding": (lambda m, w, i: F.embedding(i.abs() % 7, m(w, "tp", None), padding_idx=3), (7, 3), TARGETS),
    "convolution": (
        lambda m, x, w: F.conv2d(x, m(w, "tp", None, None, None)).relu(),
        (2, 3, 5, 5),
        (5, 3, 2, 2),
    ),
    "complex": (lambda m, x: torch.view_as_real(torch.view_as_complex(m(x, "tp", None)) * 2j), (5, 2)),
    "input returned": (lambda m, x: (m(x, "tp", None).sum(), x[1:]), (5, 3)),
    "no rule": (lambda m, x: torch.linalg.pinv(m(x, "tp", None) + 9 * torch.eye(4)), (4, 4)),
    "discarded mark": (discarded_mark, (5, 6)),
    "write through a view": (write_through_a_marked_view, (4, 5)),
    "as_strided": (strided, (5, 3)),
    "aliased outputs": (aliased_outputs, (5, 3)),
    "data-dependent size": (masked, (9, 4)),
    "higher-order op": (branches, (5, 3)),
}


def check_case(name, **options):
    function, *shapes = CASES[name]
    inputs = [shape if torch.is_tensor(shape) else torch.randn(shape) for shape in shapes]
    check_function(function, *inputs, **options)
    assert planned(), "the mark was ignored"


@pytest.mark.quick
@pytest.mark.parametrize("name", CASES)
@on_ranks(2)
def test_on_two_ranks(name):
    check_case(name)


@on_ranks(2)
def test_only_like_reductions_share_a_bucket():
    def totals(x, counts):
        x, counts = (tpcompile.mark_sharding(t, mesh, ("tp", None)) for t in (x, counts))
        return x.sum(0), x.square().sum(0), x.amax(0), counts.sum(0)

    mesh, inputs = tp_mesh(), (torch.arange(128.0).view(64, 2), torch.full((64, 2), 2**40 + 1))
    got, (x, counts) = compiled(totals)(*inputs), inputs
    assert all(map(torch.equal, got, (x.sum(0), x.square().sum(0), x.amax(0), counts.sum(0))))
    assert planned() == {("forward", "all_reduce"): 3}


@pytest.mark.extended
@pytest.mark.parametrize("name", list(CASES)[1::3])
@on_ranks(4)
def test_on_four_ranks_with_dynamic_sizes(name):
    check_case(name, dynamic=True)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["empty shard", "aliased outputs", "higher-order op"])
@on_ranks(2)
def test_with_inductor(name):
    check_case(name, codegen="inductor")


@pytest.mark.parametrize("codegen", ["eager", extended("inductor")])
@on_ranks(2)
def test_a_rank_joins_collectives_whose_results_it_does_not_use(codegen):
    def function(m, x):
        mean, doubled = m(x.mean(0, True), "tp"), m(x.repeat_interleave(2, 0), "tp")
        flipped = mean.flip(0)
        pair, every_other, again = torch.stack([mean, flipped]), doubled[..., ::2], flipped.flip(0)
        peak, gated = m(again.amax(0)), m(F.silu(again), "tp")
        return gated + again.sin().sum() + pair.mean(), peak, every_other

    check_function(function, torch.randn(12), codegen=codegen)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("spec", [(None, "tp"), ("tp", None)], ids=str)
@on_ranks(2)
def test_cross_entropy_never_gathers_the_logits(reduction, spec):
    def loss(m, x, weight, targets):
        logits = m(x @ weight, *spec)
        classes = torch.arange(1.0, 702)
        return F.cross_entropy(logits, targets, classes, label_smoothing=0.2, reduction=reduction)

    check_function(loss, torch.randn(5, 4), torch.randn(4, 701), TARGETS * torch.tensor([1, 1, 100, 1, 117]))
    forward = [c.bytes for c in last_report().collectives if c.phase == "forward"]
    assert 0 < max(forward) < 701 * 4


@on_ranks(2)
def test_a_mutated_input_gets_the_full_result():
    mesh, x = tp_mesh(), torch.randn(5, 3)
    want = x + x.exp()
    compiled(lambda x: x.add_(tpcompile.mark_sharding(x, mesh, ("tp", None)).exp()))(x)
    assert_close(x, want)


@pytest.mark.quick
@on_ranks(2)
def test_a_mark_made_outside_counts_from_the_next_call():
    run, x = compiled(lambda x: x.exp().sum(0)), torch.randn(6, 4)
    for spec, kinds in ((None, []), (("tp", None), ["all_reduce"]), ((None, 0), ["all_gather"])):
        assert_close(run(x if spec is None else tpcompile.mark_sharding(x, tp_mesh(), spec)), x.exp().sum(0))
        assert [c.kind for c in last_report().collectives] == kinds


@on_ranks(4)
def test_one_function_follows_its_mesh_and_spec_arguments():
    run, x = compiled(lambda x, mesh, axis: tpcompile.mark_sharding(x, mesh, (axis,)).exp()), torch.randn(8)
    for mesh, axis, name in (
        (grid(), 0, "dp"),
        (grid(), 1, "tp"),
        (grid()["dp"], 0, "dp"),
        (tp_mesh(), 0, "tp"),
    ):
        assert_close(run(x, mesh, axis), x.exp())
        assert [c.axis for c in last_report().collectives] == [name]


GRID_CASES = {
    "axis order": (lambda m, x: m(m(x, ("tp", "dp"), None) * 2, "dp", "tp").cumsum(0), (7, 3)),
    "matmul": (lambda m, x, w: (m(x, "dp", "tp") @ m(w, "tp", None)).relu(), (6, 8), (8, 5)),
    "both reduced": (lambda m, x: m(x, "dp", "tp").exp().mean(), (3, 5)),
}


@pytest.mark.parametrize("name", GRID_CASES)
@pytest.mark.parametrize("ranks", [[[0, 1], [2, 3]], [[3, 1], [0, 2]]], ids=str)
@on_ranks(4)
def test_on_a_grid(name, ranks):
    function, *shapes = GRID_CASES[name]
    mesh = DeviceMesh("cpu", ranks, mesh_dim_names=("dp", "tp"))
    check_function(function, *map(torch.randn, shapes), mesh=mesh)


@pytest.mark.parametrize(
    "spec", [("dp", "tp"), (("dp", "tp"), None), (("tp", "dp"), None), (None, None)], ids=str
)
@pytest.mark.parametrize("compile_it", [True, False])
@on_ranks(4)
def test_shard_gives_a_dtensor_with_gradients(spec, compile_it):
    mesh, x = grid(), torch.randn(7, 3, requires_grad=True)

    def function(x):
        return tpcompile.shard(x.exp(), mesh, spec)

    y = (compiled(function) if compile_it else function)(x)
    assert_close(y, x.exp())
    (y.full_tensor() * torch.arange(3.0)).sum().backward()
    assert_close(x.grad, x.exp() * torch.arange(3.0))


@on_ranks(4)
def test_the_first_axis_of_a_tuple_is_the_major_one():
    local = tpcompile.shard(torch.arange(8), grid(), (("tp", "dp"),)).to_local()
    assert local.tolist() == [[0, 1], [4, 5], [2, 3], [6, 7]][dist.get_rank()]


@pytest.mark.parametrize(
    "placement, overlap",
    [(Shard(0), True), (Shard(1), True), (Replicate(), True), (Partial(), True), (Partial(), "always")],
    ids=str,
)
@on_ranks(2)
def test_a_model_takes_dtensor_inputs(placement, overlap):
    reference = torch.nn.Linear(6, 4)
    model = torch.nn.Linear(6, 4)
    model.load_state_dict(reference.state_dict())
    run = compiled(tpcompile.parallelize(model, tp_mesh(), {"": "colwise"}), overlap=overlap)
    for rows in (5, 3, 1):
        x = torch.randn(rows, 6)
        if placement.is_partial():
            given = DTensor.from_local(x / 2, tp_mesh(), [placement])
        else:
            given = tpcompile.shard(x, tp_mesh(), (None, None)).redistribute(placements=[placement])
        assert_close(run(given), reference(x))
