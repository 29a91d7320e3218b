"""Compiled models whose collectives go through peer memory."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

import tpcompile
from tests.support.checks import (
    assert_close,
    assert_same_on_all_ranks,
    assert_trains_alike,
    check_function,
    check_model,
    compiled,
    grid,
    last_report,
    new_mesh,
    observed,
    planned,
    sharded_copy,
    tp_mesh,
    train_step,
)
from tests.support.models import PLAN, Tower
from tests.support.pool import on_ranks
from tpcompile.runtime.peer.connection import connect

PEER = {"transport": "auto"}
BOTH_CODEGENS = pytest.mark.parametrize(
    "codegen", ["eager", pytest.param("inductor", marks=pytest.mark.extended)]
)


def assert_all_by_peer_memory():
    assert {collective.transport for collective in last_report().collectives} == {"peer"}
    assert not last_report().fallbacks


@pytest.mark.quick
@on_ranks(2)
def test_a_model_trains_without_the_process_group():
    reference = Tower(depth=1, bias=True)
    inputs = reference.inputs()
    run = check_model(reference, inputs, PLAN, PEER)
    assert_all_by_peer_memory()
    assert_same_on_all_ranks(run(**inputs).detach())
    assert observed(lambda: train_step(run, inputs)) == {"all_reduce": planned().total()}
    with torch.profiler.profile() as profile:
        train_step(run, inputs)
    assert not [event.name for event in profile.events() if "c10d" in event.name]


@BOTH_CODEGENS
@on_ranks(2)
def test_sequence_parallelism_at_dynamic_lengths(codegen):
    reference = Tower(depth=1)
    model = sharded_copy(reference, PLAN, sequence_parallel=True)
    run, before = compiled(model, codegen=codegen, **PEER), len(tpcompile.reports())
    for length in (11, 16, 3):
        inputs = reference.inputs(length=length)
        torch._dynamo.mark_dynamic(inputs["x"], 1)
        assert_trains_alike(run, model, reference, inputs)
    assert len(tpcompile.reports()) == before + 1
    assert {"all_gather", "reduce_scatter"} <= {kind for _, kind in planned()}
    assert_all_by_peer_memory()


@pytest.mark.extended
@pytest.mark.parametrize("codegen", ["eager", "inductor"])
@on_ranks(2)
def test_tokens_cut_into_parts_keep_several_collectives_in_flight(codegen):
    reference, options = Tower(depth=1), PEER | {"codegen": codegen, "overlap": "always"}
    check_model(reference, reference.inputs(batch=4), PLAN, options)
    assert planned().total() > 4
    assert_all_by_peer_memory()


@BOTH_CODEGENS
@on_ranks(4)
def test_uneven_and_empty_shards(codegen):
    reference = Tower(heads=3, kv_heads=3, hidden=5, depth=1)
    check_model(reference, reference.inputs(1, 3), PLAN, PEER | {"codegen": codegen}, sequence_parallel=True)
    assert_all_by_peer_memory()


@BOTH_CODEGENS
@on_ranks(4)
def test_both_axes_of_a_grid(codegen):
    def function(mark, x, w):
        return mark(mark(x, "dp", "tp") @ mark(w, "tp", None), "tp", "dp").tanh()

    connect(grid())
    check_function(function, torch.randn(5, 6), torch.randn(6, 7), mesh=grid(), codegen=codegen, **PEER)
    assert {collective.axis for collective in last_report().collectives} == {"dp", "tp"}
    assert_all_by_peer_memory()


@on_ranks(2)
def test_every_type_that_an_exchange_sends():
    def function(*tensors):
        rows = [tpcompile.mark_sharding(x, mesh, ("tp", None)) for x in tensors]
        real = [x for x in rows if not x.is_complex()]
        return [x.sum(0, dtype=x.dtype) for x in rows] + [x.amax(0) for x in real] + [x.amin(0) for x in real]

    connect(mesh := tp_mesh())
    x = torch.randint(-5, 5, (5, 3))
    tensors = [x.to(dtype) for dtype in (torch.bool, torch.int16, torch.float16, torch.complex64)]
    tensors.append(x.double().masked_fill(x == x[4, 0], torch.nan))
    got = compiled(function, **PEER)(*tensors)
    torch.testing.assert_close(got, function(*copy.deepcopy(tensors)), rtol=0, atol=0, equal_nan=True)
    assert_all_by_peer_memory()


@on_ranks(2)
def test_inductor_keeps_order_and_empty_collectives_and_caches_no_handle():
    def function(mark, one_row, x, w):
        # Rank 1 has none of `one_row`, and the independent collectives differ in size between the ranks.
        moved = mark(mark(one_row, "tp", None).sin(), None, "tp").cos()
        summed = mark(x, None, "tp") @ mark(w, "tp", None)
        return mark(moved * summed.sum(), "tp", None).exp(), mark(summed, "tp", None).tanh()

    connect(tp_mesh())
    inputs = torch.randn(1, 6), torch.randn(3, 4) / 9, torch.randn(4, 5)
    check_function(function, *inputs, codegen="inductor", **PEER)
    assert len({kind for _, kind in planned()}) > 2
    assert_all_by_peer_memory()
    if dist.get_rank() == 0:  # compiles alone, from the cache
        torch.compiler.reset()
        hits = counters["inductor"]["fxgraph_cache_hit"]
    check_function(function, *inputs, codegen="inductor", **PEER)
    if dist.get_rank() == 0:
        assert counters["inductor"]["fxgraph_cache_hit"] > hits
        assert_all_by_peer_memory()


@on_ranks(2)
def test_marks_alone_get_peer_memory_at_the_first_run():
    mesh, x = new_mesh(), torch.randn(5)
    state = torch.get_rng_state()
    run = compiled(lambda x: tpcompile.mark_sharding(x, mesh, (0,)).sum(), **PEER)
    assert_close(run(x), x.sum())
    assert torch.equal(state, torch.get_rng_state())
    assert_all_by_peer_memory()


@on_ranks(2)
def test_set_up_needs_no_default_device_and_leaves_the_random_stream_alone():
    mesh = new_mesh()
    with torch.device("meta"):
        layer, state = torch.nn.Linear(2, 2), torch.get_rng_state()
        tpcompile.parallelize(layer, mesh, {"weight": (0, None)})
    assert torch.equal(state, torch.get_rng_state())
    check_function(lambda mark, x: mark(x, 0).sum(), torch.randn(5), mesh=mesh, **PEER)
    assert_all_by_peer_memory()
