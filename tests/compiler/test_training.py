"""An unedited Transformer, sharded by a plan or by marks, trains and infers as on one process."""

import copy
import io

import pytest
import torch
import torch.distributed as dist

import tpcompile
from tests.support.checks import (
    assert_close,
    assert_gradients_close,
    assert_same_on_all_ranks,
    assert_trains_alike,
    check_model,
    compiled,
    grid,
    last_report,
    observed,
    planned,
    sharded_copy,
    tp_mesh,
    train_step,
)
from tests.support.models import PLAN, Product, Tower
from tests.support.pool import extended, on_ranks

MEGATRON = {("forward", "all_reduce"): 4, ("backward", "all_reduce"): 4}


def check_megatron(reference, **options):
    inputs = reference.inputs()
    run = check_model(reference, inputs, PLAN, options)
    assert planned() == MEGATRON
    assert observed(lambda: train_step(run, inputs)) == {"all_reduce": 8}
    assert not last_report().fallbacks


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"codegen": "inductor"}, marks=pytest.mark.quick), extended({"overlap": False})],
    ids=str,
)
@on_ranks(2)
def test_a_layer_takes_two_all_reduces_each_way(options):
    check_megatron(Tower(bias=True), **options)


@pytest.mark.extended
@on_ranks(4)
def test_four_ranks_with_an_uneven_hidden_size():
    check_megatron(Tower(kv_heads=4, hidden=75))


@pytest.mark.parametrize(
    "heads, kv_heads",
    [(4, 2), extended(6, 3), extended(4, 1), extended(2, 2)],
)
@on_ranks(4)
def test_heads_that_the_mesh_does_not_divide(heads, kv_heads):
    reference = Tower(heads, kv_heads, depth=1, bias=True)
    check_model(reference, reference.inputs(), PLAN)
    assert not any("a weight" in c.cause for c in last_report().collectives), "a weight moved"


@pytest.mark.parametrize("through_parallelize", [True, False])
@on_ranks(2)
def test_marked_parameters_are_a_plan(through_parallelize):
    reference = Tower()
    model = copy.deepcopy(reference)
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            tpcompile.mark_sharding(
                weight, tp_mesh(), (None, "tp") if "out" in name or "down" in name else ("tp", None)
            )
    if through_parallelize:
        tpcompile.parallelize(model, tp_mesh())
    inputs = reference.inputs()
    assert_close(train_step(compiled(model), inputs), train_step(reference, inputs))
    for got, want in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(got.grad, want.grad)
    assert planned()["forward", "all_reduce"] == planned()["backward", "all_reduce"] == 4
    assert planned()["forward", "all_gather"] == 0


@on_ranks(2)
def test_optimizer_steps_with_accumulation_and_clipping():
    reference = Tower(bias=True, depth=1)
    model = sharded_copy(reference, PLAN)
    for module, run in ((model, compiled(model)), (reference, reference)):
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(module.parameters(), lr=1, momentum=0.9, foreach=True)
        for _ in range(3):
            for _ in range(2):
                train_step(run, reference.inputs())
            torch.nn.utils.clip_grad_norm_(module.parameters(), 0.05)
            optimizer.step()
            optimizer.zero_grad()
    for (name, got), want in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert_close(got, want, name)


class CustomLinear(torch.nn.Linear):
    def forward(self, x):
        return Product.apply(x, self.weight) + self.bias


@pytest.mark.quick
@on_ranks(2)
def test_custom_autograd_functions_and_running_statistics():
    reference = torch.nn.Sequential(
        CustomLinear(6, 7), torch.nn.Tanh(), torch.nn.BatchNorm1d(7), CustomLinear(7, 3)
    )
    run = check_model(
        reference, {"input": torch.randn(5, 6, requires_grad=True)}, {"0": "colwise", "3": "rowwise"}
    )
    assert_close(run.get_buffer("_orig_mod.2.running_var"), reference[2].running_var)


@pytest.mark.parametrize("codegen", ["eager", extended("inductor")])
@on_ranks(2)
def test_two_backward_passes_through_one_forward(codegen):
    reference = Tower(depth=1)
    model, inputs = sharded_copy(reference, PLAN), reference.inputs()
    for output in (compiled(model, codegen=codegen)(**inputs), reference(**inputs)):
        output.sin().mean().backward(retain_graph=True)
        output.cos().mean().backward()
    assert_gradients_close(model, reference)


@on_ranks(2)
def test_autocast_is_as_accurate_as_on_one_process():
    exact = Tower()
    reference, model, inputs = copy.deepcopy(exact), sharded_copy(exact, PLAN), exact.inputs()
    train_step(exact, inputs)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = compiled(model)(**inputs), reference(**inputs)
    for output in outputs:
        output.sin().mean().backward()
    assert planned() == MEGATRON
    for ours, theirs, right in zip(*(m.parameters() for m in (model, reference, exact)), strict=True):
        assert (ours.grad.full_tensor() - right.grad).norm() <= 2 * (theirs.grad - right.grad).norm()


@on_ranks(2)
def test_sequence_parallelism_scatters_and_gathers():
    reference = Tower(bias=True)
    inputs = reference.inputs()
    run = check_model(reference, inputs, PLAN, sequence_parallel=True)
    counts = planned()
    assert counts["forward", "reduce_scatter"] == counts["backward", "reduce_scatter"] == 4
    assert (counts["forward", "all_reduce"], counts["backward", "all_reduce"]) == (0, 1)
    # Before each of the four sublayers, and for the output. Backward gathers their inputs again.
    assert (counts["forward", "all_gather"], counts["backward", "all_gather"]) == (4 + 1, 4 + 4)
    assert observed(lambda: train_step(run, inputs)).total() == counts.total() == 22


def check_changing_shapes(sequence_parallel, **options):
    reference = Tower(kv_heads=4, depth=2 if sequence_parallel else 1)
    model, before = (
        sharded_copy(reference, PLAN, sequence_parallel=sequence_parallel),
        len(tpcompile.reports()),
    )
    run = compiled(model, dynamic=True, **options)
    for batch, length in ((3, 17), (2, 16), (5, 7), (2, 3), (4, 2), (2, 33)):
        assert_trains_alike(run, model, reference, reference.inputs(batch, length))
    assert len(tpcompile.reports()) - before == 1
    assert (planned()["forward", "reduce_scatter"] > 0) == sequence_parallel


@pytest.mark.parametrize(
    "sequence_parallel, codegen",
    [extended(False, "eager"), (True, "eager"), extended(True, "inductor")],
)
@on_ranks(2)
def test_one_compile_serves_every_batch_and_length(sequence_parallel, codegen):
    check_changing_shapes(sequence_parallel, codegen=codegen)


@pytest.mark.extended
@on_ranks(4)
def test_dynamic_lengths_shorter_than_the_mesh():
    check_changing_shapes(sequence_parallel=True)


@pytest.mark.parametrize(
    "batch, length, codegen",
    [(1, 1, "eager"), extended(1, 3, "inductor"), extended(2, 5, "eager")],
)
@on_ranks(4)
def test_sequence_parallelism_with_idle_ranks(batch, length, codegen):
    reference = Tower(kv_heads=4, depth=1, bias=True)
    check_model(
        reference, reference.inputs(batch, length), PLAN, {"codegen": codegen}, sequence_parallel=True
    )
    assert planned()["forward", "all_reduce"] == 0


@on_ranks(2)
def test_equal_blocks_compile_once():
    reference = Tower(depth=10)
    model, before = sharded_copy(reference, PLAN), len(tpcompile.reports())
    for block in model.blocks:
        block.compile(backend="tpcompile", fullgraph=True, options={"codegen": "eager"})
    assert_trains_alike(model, model, reference, reference.inputs())
    assert len(tpcompile.reports()) - before == 1


@pytest.mark.extended
@on_ranks(4)
def test_data_and_tensor_parallelism_on_one_mesh():
    reference = Tower(depth=1)
    model, x = sharded_copy(reference, PLAN, grid()), torch.randn(5, 6, 64)
    output = train_step(compiled(model), {"x": tpcompile.shard(x, grid(), ("dp", None, None))})
    assert_close(output, train_step(reference, {"x": x}))
    assert_gradients_close(model, reference)
    over_data = [(c.phase, c.kind) for c in last_report().collectives if c.axis == "dp"]
    assert over_data[0] == ("forward", "all_gather")
    assert set(over_data[1:]) == {("backward", "all_reduce")}


@on_ranks(2)
def test_ranks_start_from_the_first_ranks_weights():
    torch.manual_seed(dist.get_rank())
    model = Tower(depth=1)
    model.register_buffer("noise", torch.randn(3))
    tpcompile.parallelize(model, tp_mesh(), PLAN)
    assert_same_on_all_ranks(model.noise)
    torch.manual_seed(0)
    assert_close(model.blocks[0].up.weight, Tower(depth=1).blocks[0].up.weight, tolerance=0)


@on_ranks(2)
def test_a_sharded_model_can_be_copied_and_pickled():
    reference = Tower(depth=1)
    model, file, x = sharded_copy(reference, PLAN), io.BytesIO(), torch.randn(1, 3, 64)
    torch.save(model, file)
    file.seek(0)
    for copied in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert isinstance(copied, Tower)
        assert_close(compiled(copied)(x), reference(x))
