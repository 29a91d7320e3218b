"""One rank may recompile alone, and then has a static graph where its peers have a dynamic one."""

import copy
import functools
import math
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import tpcompile
from tests.support.checks import (
    assert_close,
    assert_trains_alike,
    check_function,
    compiled,
    grid,
    new_mesh,
    sharded_copy,
    tp_mesh,
)
from tests.support.pool import extended, on_ranks
from tpcompile import ShardingError
from tpcompile.compiler.dynamo import specialize
from tpcompile.testing.families import batch_for, hugging_face

PLAN = {"*up": "colwise", "*down": "rowwise"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 24), nn.Linear(24, 16)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Block(), Block()

    def forward(self, x):
        return self.second(self.first(x))


def is_static():
    """The last rank is the one that has recompiled."""
    return dist.get_rank() == dist.get_world_size() - 1


def dynamic_on_peers(x, dims):
    if not is_static():
        for dim in dims:
            torch._dynamo.maybe_mark_dynamic(x, dim)
    return x


def graphs_after(step):
    before = len(tpcompile.reports())
    step()
    return len(tpcompile.reports()) - before


def trainer(reference, mesh=None, plan=PLAN, how=(), **options):
    model = sharded_copy(reference, plan, mesh, sequence_parallel=True, **dict(how))
    run = compiled(model, **options)

    def train(**inputs):
        model.zero_grad()
        reference.zero_grad()
        assert_trains_alike(run, model, reference, inputs)

    return train


def check_stack(shape, dims, needs_a_static_graph, **options):
    train = trainer(Stack(), **options)

    def step():
        train(x=dynamic_on_peers(torch.randn(*shape, 16, requires_grad=True), dims))

    assert graphs_after(step) == 1 + (needs_a_static_graph and not is_static())
    assert "reduce_scatter" in {each.kind for each in tpcompile.reports()[-1].collectives}
    assert graphs_after(step) == 0


CASES = "shape, dims, needs_a_static_graph"


@pytest.mark.parametrize(
    CASES,
    [
        ((2, 9), [1], False),
        ((2, 2), [1], True),  # a dynamic length has two rows on each rank
        extended((2, 8), [1], False),
        extended((2, 3), [1], False),
        extended((1, 7), [1], False),
        extended((3, 7), [0, 1], False),
        extended((6, 5), [1], True),  # a static graph splits the longer dimension
        extended((2, 8), [0], True),
    ],
)
@on_ranks(2)
def test_two_ranks(shape, dims, needs_a_static_graph):
    check_stack(shape, dims, needs_a_static_graph)


@pytest.mark.extended
@pytest.mark.parametrize(CASES, [((2, 7), [1], False), ((2, 4), [0, 1], False), ((2, 2), [1], True)])
@on_ranks(3)
def test_three_ranks(shape, dims, needs_a_static_graph):
    check_stack(shape, dims, needs_a_static_graph, transport="peer")


@pytest.mark.extended
@pytest.mark.parametrize(CASES, [((2, 6), [1], False), ((2, 9), [0, 1], False), ((2, 3), [1], True)])
@on_ranks(4)
def test_four_ranks(shape, dims, needs_a_static_graph):
    check_stack(shape, dims, needs_a_static_graph)


@pytest.mark.extended
@pytest.mark.parametrize("transport", ["process_group", "peer"])
@pytest.mark.parametrize("length", [2, 9])
@on_ranks(2)
def test_inductor(transport, length):
    check_stack((2, length), [1], length == 2, codegen="inductor", transport=transport)


@pytest.mark.extended
@on_ranks(2)
def test_tokens_in_parts():
    check_stack((1, 13), [1], True, overlap="always")


@pytest.mark.extended
@pytest.mark.parametrize("shape", [(7, 6), (3, 5), (2, 2)])
@on_ranks(4)
def test_marks_on_two_axes(shape):
    def function(mark, x):
        return mark(mark(x, "dp", "tp").sin(), ("dp", "tp"), None).cumsum(1)

    mesh = grid()
    run = compiled(functools.partial(function, lambda x, *spec: tpcompile.mark_sharding(x, mesh, spec)))
    check_function(function, torch.randn(shape), run=lambda x: run(dynamic_on_peers(x, [0, 1])))


def marked(mesh, spec=("tp", None)):
    return lambda x: tpcompile.mark_sharding(x, mesh, spec).sin()


@pytest.mark.parametrize("transport", [extended("process_group"), "peer"])
@on_ranks(2)
def test_marks_that_need_an_all_to_all(transport):
    def function(mark, x):
        return mark(mark(x, "tp", None).sin(), None, "tp").cos()

    mesh = tp_mesh()
    mark = lambda x, *spec: tpcompile.mark_sharding(x, mesh, spec)  # noqa: E731
    run = compiled(functools.partial(function, mark), transport=transport)
    check_function(function, torch.randn(7, 4), run=lambda x: run(dynamic_on_peers(x, [0])))
    assert "all_to_all" in {each.kind for each in tpcompile.reports()[-1].collectives}


@on_ranks(2)
@torch.no_grad()
def test_a_reset_between_lengths():
    run = compiled(marked(tp_mesh()))
    for step, length in enumerate((5, 7, 2, 2, 9, 2, 5)):
        if step == 2 and is_static():
            torch.compiler.reset()
        assert_close(run(x := torch.randn(length, 3)), x.sin())


@pytest.mark.parametrize("codegen", ["eager", extended("inductor")])
@on_ranks(2)
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
@torch.no_grad()
def test_a_static_graph_keeps_numbers_writes_and_sizes_set_by_data(codegen):
    def function(x, total, scale):
        y = sine(x) * scale
        total += y.sum()
        return y, y[y > 0], x.shape[0] + 1

    sine, total, want = marked(tp_mesh()), torch.zeros(()), torch.zeros(())
    run = compiled(function, codegen=codegen)
    for step, (length, scale) in enumerate([(5, 2.0), (7, 3.0), (2, 4.0), (2, 5.0)]):
        if step == 2 and is_static():
            torch.compiler.reset()
        y, positive, number = run(x := torch.randn(length, 3), total, scale)
        want += (right := x.sin() * scale).sum()
        for got, expected in (y, right), (positive, right[right > 0]), (total, want):
            assert_close(got, expected)
        assert number == length + 1


@on_ranks(2)
@torch.no_grad()
def test_floats_are_compared_whether_they_are_dynamic_or_not():
    def function(x, scale):
        return (sine(x) * scale * factor(x.shape[0])).cos().sum(0)

    def factor(n):
        return n**-0.5 * math.sqrt(n + 1) / n + math.log2(n) * math.sin(n) + math.tanh(n / 8)

    sine = marked(tp_mesh())
    run = compiled(function)
    for step, (length, scale) in enumerate([(5, 2.0), (7, 3.0), (9, 4.0), (11, 5.0)]):
        if step == 2 and is_static():
            torch.compiler.reset()
        x = torch.randn(length, 3)
        assert_close(run(x, scale), (x.sin() * scale * factor(length)).cos().sum(0))
    with pytest.raises(ShardingError, match=r"the operations:\n.* is mul\(%2, a float\)"):
        run(x, 6.0 + is_static())


@on_ranks(2)
@torch.no_grad()
def test_equal_collectives_at_different_places_are_told_apart():
    """The plans may differ by a choice that no op of the model shows."""
    mesh, x = tp_mesh(), torch.randn(4, 4)

    def function(x):
        y = tpcompile.mark_sharding(x, mesh, ("tp", None)).sin()
        return y.cos() if is_static() else y

    with (
        mock.patch("tpcompile.compiler.dynamo.consistency.calls.operation_facts", lambda *arguments: []),
        pytest.raises(ShardingError, match="what collective 1 sends"),
    ):
        compiled(function)(x)


@on_ranks(2)
def test_one_rank_may_compute_more_while_training():
    def logging(x, is_logging):
        y = model(x)
        return y, (y.norm() if is_logging else None)

    model = sharded_copy(reference := Stack(), PLAN, sequence_parallel=True)
    run = compiled(logging)
    assert_trains_alike(lambda x: run(x, is_static())[0], model, reference, {"x": torch.randn(2, 6, 16)})


@on_ranks(2)
@torch.no_grad()
def test_a_real_difference_is_still_refused():
    run = compiled(marked(tp_mesh(), (None, "tp") if is_static() else ("tp", None)))
    for _ in range(2):
        with pytest.raises(ShardingError, match="disagree on the collectives"):
            run(dynamic_on_peers(torch.randn(4, 4), [0]))


@on_ranks(2)
@torch.no_grad()
def test_a_failure_to_compile_the_static_graph_reaches_all_ranks():
    run, x = compiled(marked(tp_mesh())), dynamic_on_peers(torch.randn(2, 3), [0])
    with (
        mock.patch.object(specialize, "at_fixed_sizes", side_effect=OSError("the disk is full")),
        pytest.raises(ShardingError, match=r"Rank 0 could not compile .* the disk is full"),
    ):
        run(x)
    assert_close(run(x), x.sin())


@pytest.mark.extended
@on_ranks(2)
@torch.no_grad()
@mock.patch.object(specialize, "MOST_KEPT", 1)
def test_only_a_few_static_graphs_are_kept():
    run = compiled(marked(tp_mesh()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for width in (3, 4, 3):
            x = torch.randn(2, width)
            torch._dynamo.mark_dynamic(x, 1)
            assert graphs_after(lambda x=x: assert_close(run(dynamic_on_peers(x, [0])), x.sin()))
    assert any("different dynamic dimensions" in str(each.message) for each in caught)


@pytest.mark.extended
@pytest.mark.parametrize("batch, length, dims", [(2, 9, [1]), (3, 8, [0, 1]), (3, 2, [1])])
@on_ranks(2)
def test_llama(batch, length, dims):
    train = trainer(hugging_face("llama"), plan=None, how={"example_inputs": batch_for("llama")})
    train(**{name: dynamic_on_peers(x, dims) for name, x in batch_for("llama", batch, length).items()})


@pytest.mark.extended
@on_ranks(2)
@torch.no_grad()
def test_llama_fills_its_cache_after_a_reset():
    reference = hugging_face("llama", num_hidden_layers=1, use_cache=True)
    run = compiled(sharded_copy(reference, sequence_parallel=True))
    for step, length in enumerate((5, 7, 2)):
        if step == 2 and is_static():
            torch.compiler.reset()
        ids = batch_for("llama", 3, length)["input_ids"]
        got, want = run(input_ids=ids), reference(input_ids=ids)
        assert_close(got.logits, want.logits)
    got, want = (
        f(input_ids=ids, past_key_values=y.past_key_values) for f, y in [(run, got), (reference, want)]
    )
    assert_close(got.logits, want.logits)


@pytest.mark.extended
@on_ranks(2)
def test_with_checkpoints_and_a_dump(tmp_path):
    class Checkpointed(Stack):
        def forward(self, x):
            return self.second(checkpoint(self.first, x, use_reentrant=False))

    train = trainer(Checkpointed(), dump=tmp_path)
    x = dynamic_on_peers(torch.randn(2, 2, 16, requires_grad=True), [1])
    assert graphs_after(lambda: train(x=x)) == 2 - is_static()


@pytest.mark.extended
@on_ranks(2)
def test_a_model_that_dtensor_sharded():
    styles = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    model = parallelize_module(copy.deepcopy(reference := Block()), new_mesh(), styles)
    run, x = compiled(model, overlap="always"), dynamic_on_peers(torch.randn(1, 13, 16), [1])
    assert graphs_after(lambda: assert_close(run(x), reference(x))) == 2 - is_static()
    for each in run, reference:
        each(x).sin().sum().backward()
    assert_close(model.up.weight.grad, reference.up.weight.grad)
