"""Collectives that the compiler moves into Triton kernels, interpreted over shared memory."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tpcompile
from tests.support.checks import (
    assert_same_on_all_ranks,
    assert_trains_alike,
    check_function,
    check_model,
    compiled,
    last_report,
    new_mesh,
    observed,
    sharded_copy,
    tp_mesh,
    train_step,
)
from tests.support.models import PLAN, Tower
from tests.support.pool import extended, on_devices, on_ranks
from tpcompile.runtime.peer import connection
from tpcompile.runtime.peer.agreement import Unavailable
from tpcompile.runtime.peer.connection import check_kernels, connect
from tpcompile.testing.families import batch_for, hugging_face
from tpcompile_kernels.collective import ops

from .support import kernels

IN_KERNELS = {"kernels": "triton", "transport": "peer"}


def communicating():
    return {name: count for name, count in kernels().items() if "reduce" in name or "gather" in name}


@pytest.mark.parametrize("codegen", [pytest.param("eager", marks=pytest.mark.quick), "inductor"])
@on_devices(2)
def test_all_reduces_take_the_norm_with_them(codegen):
    reference = Tower(depth=1)
    inputs = reference.inputs()
    run = check_model(reference, inputs, PLAN, IN_KERNELS | {"codegen": codegen})
    assert communicating() == {"all_reduce_norm": 1, "all_reduce": 3}, kernels()
    assert kernels()["norm_forward"] == 1
    assert not observed(lambda: train_step(run, inputs))
    assert_same_on_all_ranks(run(**inputs))


@pytest.mark.parametrize("length, depth", [(9, 1), extended(9, 2), extended(10, 2)])
@on_devices(2)
def test_sequence_parallel_collectives_take_their_products(length, depth):
    reference = Tower(depth=depth, bias=True, hidden=75)
    inputs = reference.inputs(length=length)
    run = check_model(reference, inputs, PLAN, IN_KERNELS, sequence_parallel=True)
    assert kernels()["all_gather_gemm"] >= 4 * depth - 2, kernels()
    assert kernels()["gemm_reduce_scatter"] >= 4 * depth - 1, kernels()
    assert "reduce_scatter" not in kernels(), kernels()
    # Backward gathers each product's input again, beside other work, which a kernel would hold up.
    assert observed(lambda: train_step(run, inputs)) == {"all_gather": 2 * depth}


@pytest.mark.extended
@pytest.mark.parametrize("codegen", ["eager", "inductor"])
@on_devices(2)
def test_llama_with_dynamic_lengths(codegen):
    reference = hugging_face("llama", num_hidden_layers=2)
    model = sharded_copy(reference, example_inputs=batch_for("llama"), sequence_parallel=True)
    run, before = compiled(model, codegen=codegen, **IN_KERNELS), len(tpcompile.reports())
    for length in (9, 12, 7):
        assert_trains_alike(run, model, reference, batch_for("llama", length=length))
    assert len(tpcompile.reports()) == before + 2
    assert kernels()["all_gather_gemm"] and kernels()["gemm_reduce_scatter"], kernels()


@pytest.mark.extended
@pytest.mark.parametrize("codegen", ["eager", "inductor"])
@on_devices(4)
def test_ranks_with_empty_shards_take_part(codegen):
    reference = Tower(heads=2, kv_heads=1, depth=1, hidden=3)
    options = IN_KERNELS | {"codegen": codegen}
    check_model(reference, reference.inputs(batch=1, length=3), PLAN, options, sequence_parallel=True)
    assert communicating()


@on_devices(2)
def test_a_collective_with_no_product_beside_it():
    def function(mark, x):
        return mark(mark(mark(x, "tp", None, None).sum(0), "tp", None).sin(), None, None).cumsum(0)

    connect(tp_mesh())
    check_function(function, torch.randn(2, 6, 32), **IN_KERNELS)
    assert set(communicating()) >= {"reduce_scatter", "all_gather"}, kernels()
    assert {each.transport for each in last_report().collectives} == {"peer"}


@on_ranks(2)
def test_the_self_check_passes_and_catches_a_wrong_sum():
    connect(mesh := new_mesh())
    check_kernels(mesh.get_group())
    right = ops.launch_all_reduce
    ops.launch_all_reduce = lambda *arguments: right(*arguments) + dist.get_rank()
    try:
        with pytest.raises(Unavailable, match="on rank 1, all_reduce over peer memory differed"):
            check_kernels(mesh.get_group())
    finally:
        ops.launch_all_reduce = right


@on_ranks(2)
def test_the_self_check_soon_gives_up_on_a_rank_whose_kernels_fail():
    connect(mesh := new_mesh())
    launch = mock.Mock(side_effect=OSError) if dist.get_rank() else mock.Mock(wraps=ops.launch_all_reduce)
    with (
        mock.patch.object(connection, "CHECK_SECONDS", 0.01),
        mock.patch.object(ops, "launch_all_reduce", launch),
        pytest.raises(Unavailable, match=r"waited 0\.01 s in a collective for rank 1"),
    ):
        check_kernels(mesh.get_group())
    assert not launch.call_args.args[1].fatal


@pytest.mark.extended
@on_devices(2)
def test_inductor_keeps_kernels_in_their_places_among_other_collectives():
    def function(*xs):
        a, b, c, d = (tpcompile.mark_sharding(x * 2, mesh, ("tp", None)) for x in xs)
        return a.sum(0), b.amax(0), c.half().sum(0), d.long().sum(0)

    connect(mesh := tp_mesh())
    inputs = [torch.randint(9, (2, 32)).float() for _ in range(4)]
    run = compiled(function, codegen="inductor", **IN_KERNELS)
    run(*inputs)
    with torch.profiler.profile() as profile:
        run(*inputs)
    names = [event.name for event in sorted(profile.events(), key=lambda event: event.time_range.start)]
    assert [name for name in names if name.startswith(("tpcompile_kernels::all", "tpcompile_peer"))] == [
        "tpcompile_kernels::all_reduce",
        "tpcompile_peer::all_reduce",
        "tpcompile_peer::wait_tensor",  # although its result is needed only at the end
        *["tpcompile_kernels::all_gather_gemm"] * 2,
    ]
