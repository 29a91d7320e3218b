"""A model that `parallelize_module` sharded needs only the backend's name."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.utils.checkpoint import checkpoint

import tpcompile
from tests.compiler.fusion.support import both_ways, kernels, reason_against
from tests.support.checks import (
    assert_close,
    assert_trains_alike,
    compiled,
    grid,
    last_report,
    new_mesh,
    observed,
    planned,
)
from tests.support.pool import extended, on_ranks
from tpcompile.api.report import publish
from tpcompile.runtime.peer import channel
from tpcompile.runtime.peer.connection import is_connected

from .support import (
    WIDTH,
    FeedForward,
    Transformer,
    assert_infers_alike,
    assert_report_is_true,
    assert_same_gradients,
    assert_steps_alike,
    by_dtensor,
    plain_plan,
    sequence_plan,
    step,
    tokens,
    transports,
    unprepared_sequence_plan,
)

PLANS = {"plain": plain_plan, "sequence": sequence_plan, "unprepared": unprepared_sequence_plan}


def check(reference, plan, batch=None, mesh=None, **options):
    model, batch = by_dtensor(reference, plan, mesh), tokens() if batch is None else batch
    run = compiled(model, **options)
    assert_steps_alike(run, model, reference, batch)
    assert_report_is_true(lambda: step(run, batch))
    return run


@pytest.mark.quick
@on_ranks(2)
def test_five_backward_all_reduces_a_layer_become_two():
    reference = Transformer(bias=True)
    check(reference, plain_plan())
    # The embedding and the head have one each.
    assert planned() == {
        ("forward", "all_reduce"): 3,
        ("forward", "all_gather"): 1,
        ("backward", "all_reduce"): 3,
    }
    uncompiled = by_dtensor(reference, plain_plan())
    assert observed(lambda: step(uncompiled, tokens()))["all_reduce"] == 3 + 6
    *_, attention = collectives = last_report().collectives
    assert {each.axis for each in collectives} == {"tp"}
    assert attention.bytes == 2 * 8 * 64 * 4 and "merged from 3" in attention.cause
    assert all("support.py:" in each.source for each in collectives)


@pytest.mark.extended
@pytest.mark.parametrize("plan", ["sequence", "unprepared"])
@on_ranks(2)
def test_sequence_parallel_layers_gather_and_scatter_twice_each_way(plan):
    check(Transformer(), PLANS[plan]())
    assert planned() == {
        ("forward", "reduce_scatter"): 3,
        ("forward", "all_gather"): 4,
        ("backward", "reduce_scatter"): 3,
        ("backward", "all_gather"): 3,
    }


@pytest.mark.parametrize(("plan", "depth"), [("sequence", 0), extended("sequence", 1), extended("plain", 1)])
@on_ranks(2)
def test_the_first_run_connects_peer_memory_for_inductor(plan, depth):
    mesh, connected = new_mesh(), []

    def publish_once_compiled(*arguments):
        connected.append(is_connected(mesh.get_group().group_name))
        publish(*arguments)

    with mock.patch("tpcompile.backend.publish", publish_once_compiled):
        check(Transformer(depth), PLANS[plan](), mesh=mesh, codegen="inductor", transport="auto")
    assert connected == [False], "no collective may run while compiling"
    assert transports() == {"peer"} and not last_report().fallbacks


@pytest.mark.parametrize(
    ("codegen", "dynamic"), [("eager", False), extended("inductor", False), extended("eager", True)]
)
@on_ranks(2)
def test_all_ranks_compile_again_if_they_cannot_share_memory(codegen, dynamic):
    before, reference = len(tpcompile.reports()), FeedForward(bias=False)
    model = by_dtensor(reference, {"w[13]": ColwiseParallel(), "w2": RowwiseParallel()}, new_mesh())
    run = compiled(model, transport="auto", codegen=codegen, dynamic=dynamic)
    with mock.patch.object(channel, "source_digest", lambda: f"version {dist.get_rank()}"):
        for rows in (4, 7 if dynamic else 4):
            assert_trains_alike(run, model, reference, {"x": torch.randn(rows, WIDTH, requires_grad=True)})
            assert planned() == {("forward", "all_reduce"): 1, ("backward", "all_reduce"): 1}
            assert transports() == {"process_group"}
    assert len(tpcompile.reports()) == before + 1 + dynamic
    assert "different versions" in last_report().fallbacks[0].reason


@pytest.mark.parametrize("plan", ["sequence", extended("plain")])
@on_ranks(2)
def test_kernels_take_the_layers_and_the_collectives(plan):
    reference, mesh = Transformer(), new_mesh()
    model = by_dtensor(reference, PLANS[plan](), mesh)
    run = compiled(model, kernels="triton", transport="peer")
    assert_steps_alike(run, model, reference, tokens())
    assert both_ways("attention") | {"norm_backward", "swiglu_backward_weight"} <= set(kernels()), kernels()
    # Without sequence parallelism, each norm follows an all-reduce and is a part of its kernel.
    apart = {"all_gather_gemm", "gemm_reduce_scatter", "norm_forward"}
    fused = apart if plan == "sequence" else {"all_reduce_norm"}
    assert fused <= set(kernels()) and transports() == {"peer"}, kernels()


@pytest.mark.extended
@pytest.mark.parametrize(
    ("plan", "batch", "codegen"),
    [
        ("unprepared", 1, "eager"),
        ("sequence", 3, "inductor"),
        ("plain", 2, "inductor"),
        ("plain", 1, "eager"),
    ],
)
@on_ranks(2)
def test_the_tokens_are_cut_into_parts(plan, batch, codegen):
    check(Transformer(), PLANS[plan](), tokens(batch), overlap="always", codegen=codegen)
    assert all(", part " in collective.cause for collective in last_report().collectives)
    parts = int(last_report().collectives[-1].cause.split()[-1])
    assert planned()["backward", "all_reduce" if plan == "plain" else "reduce_scatter"] == 3 * parts
    assert planned()["forward", "all_gather"] == (1 if plan == "plain" else 4) * parts


@pytest.mark.extended
@on_ranks(2)
def test_unequal_shards_merge_alike_and_are_not_cut():
    check(Transformer(vocabulary=51), plain_plan(), overlap="always", transport="auto")
    assert planned()["backward", "all_reduce"] == 3
    assert "equally large" in reason_against("overlap")


@pytest.mark.extended
@pytest.mark.parametrize("codegen", ["eager", "inductor"])
@pytest.mark.parametrize("plan", ["plain", "sequence"])
@on_ranks(2)
def test_other_lengths(plan, codegen):
    reference = Transformer()
    model = by_dtensor(reference, PLANS[plan]())
    run = compiled(model, codegen=codegen, transport="auto")
    for length in (8, 12, 6):
        assert_steps_alike(run, model, reference, tokens(length=length))
    assert planned()["backward", "all_reduce" if plan == "plain" else "reduce_scatter"] == 3
    for length in (8, 12, 6):
        assert_infers_alike(run, reference, tokens(length=length))


@pytest.mark.quick
@pytest.mark.parametrize("codegen", ["eager", extended("inductor")])
@on_ranks(2)
def test_an_input_that_is_still_in_flight_keeps_its_gradient(codegen):
    reference = Transformer(depth=0)
    model = by_dtensor(reference, plain_plan())
    model.norm.forward = compiled(model.norm.forward, codegen=codegen)
    for length in (8, 8, 5, 3):
        assert_steps_alike(model, model, reference, tokens(length=length))
    with torch.inference_mode():
        assert_infers_alike(model, reference, tokens())


@pytest.mark.extended
@pytest.mark.parametrize("plan", ["plain", "sequence"])
@on_ranks(2)
def test_each_layer_compiled_alone(plan):
    reference, before = Transformer(depth=2), len(tpcompile.reports())
    model = by_dtensor(reference, PLANS[plan]())
    for layer in model.layers:
        layer.compile(backend="tpcompile", fullgraph=True, options={"codegen": "eager"})
    assert_steps_alike(model, model, reference, tokens())
    assert len(tpcompile.reports()) == before + 2 and transports() == {"peer"}


@pytest.mark.extended
@pytest.mark.parametrize("plan", ["plain", "unprepared"])
@on_ranks(2)
def test_autocast_and_checkpointing(plan):
    def mixed(model):
        def forward(batch):
            with torch.autocast("cpu"):
                x = checkpoint(model.layers, model.tok_embeddings(batch), use_reentrant=False)
                return model.output(model.norm(x)).float()

        return forward

    reference, batch = Transformer(), tokens()
    model = by_dtensor(reference, PLANS[plan]())
    run = compiled(mixed(model), transport="auto")
    assert_close(step(run, batch), step(reference, batch), tolerance=2e-2)  # bf16 against fp32
    assert_same_gradients(model, reference, 3e-2)
    assert planned()["backward", "all_reduce" if plan == "plain" else "reduce_scatter"] == 3, planned()
    assert_report_is_true(lambda: step(run, batch))


@pytest.mark.extended
@on_ranks(4)
def test_under_fsdp():
    reference, batch, mesh = Transformer(), tokens(4), grid()
    model = by_dtensor(reference, sequence_plan(), mesh["tp"])
    model.layers[0].compile(backend="tpcompile", options={"codegen": "eager"})
    for module in (model.layers[0], model):
        fully_shard(module, mesh=mesh["dp"])
    step(model, batch.chunk(2)[mesh["dp"].get_local_rank()])
    step(reference, batch)
    assert_same_gradients(model, reference)
    assert transports() == {"peer"}
