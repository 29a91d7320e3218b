"""Propagation, its search and its refinement, in one process."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import tpcompile
from tests.support.models import PLAN, Tower
from tpcompile.compat import join_fake_world
from tpcompile.compiler.cost.layouts import compute_cost
from tpcompile.compiler.sharding.propagate import Sweeps
from tpcompile.compiler.sharding.refine import Refinement
from tpcompile.layout import Axis

from .support import TP, Problem, layout, traced


def gated_mlp(x, gate, up, down):
    return x + ((x @ gate).sigmoid() * (x @ up)) @ down


def mlp_problem(tokens, width, hidden, ranks=2, dynamic=False):
    graph = traced(
        gated_mlp, (tokens, width), (width, hidden), (width, hidden), (hidden, width), dynamic=dynamic
    )
    return Problem(graph, [None, 1, 1, 0], Axis("tp", ranks), weights=[1, 2, 3])


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("sizes", [(1, 8, 24), (6, 16, 40), (32768, 8192, 28672)])
def test_a_small_mlp_is_sharded_as_a_large_one(sizes, ranks):
    assert mlp_problem(*sizes, ranks).solve() == [("all_reduce", "mm_2")]


def test_costs_do_not_depend_on_the_length_that_was_traced():
    def costs(length, dynamic):
        graph = traced(lambda x: (x @ x.T).sigmoid(), (length, 7), dynamic=dynamic)
        problem = Problem(graph, [1])
        sweeps = Sweeps(problem.flow.ops, problem.costs)
        sweeps.run()
        return [[cost for _, cost in each.ranking] for each in sweeps.producers.values()], problem.solve()

    assert costs(3, dynamic=True) == costs(5000, dynamic=True)
    assert costs(3, dynamic=False) != costs(5000, dynamic=False)


def test_every_rank_plans_the_same_collectives():
    """The second rank has fewer tokens than the first."""

    def planned(rank):
        join_fake_world(rank, 2)
        try:
            mesh, model = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",)), Tower(depth=1)
            tpcompile.parallelize(model, mesh, PLAN, sequence_parallel=True)
            options = {"codegen": "eager", "transport": "process_group", "overlap": "always"}
            torch.compile(model, backend="tpcompile", options=options)(**model.inputs(1, 7))
        finally:
            torch.compiler.reset()
            dist.destroy_process_group()
        return [(each.phase, each.kind, each.cause) for each in tpcompile.reports()[-1].collectives]

    first = planned(0)
    assert {kind for _, kind, _ in first} >= {"all_gather", "reduce_scatter"}
    assert planned(1) == first


def test_the_search_ranks_the_layouts_of_a_product():
    """The example in `search.py`."""
    problem = Problem(traced(torch.mm, (8, 8), (8, 8)), [1, 0])
    sweeps = Sweeps(problem.flow.ops, problem.costs)
    chosen, product = sweeps.run(), problem.flow.ops[2]
    assert chosen[product].results == (layout((8, 8), "partial"),)
    assert compute_cost(product.rule, chosen[product], (4, 4, 4)) == 393_728
    ranking = dict(sweeps.producers[product.results[0]].ranking)
    assert ranking[layout((8, 8), "partial")] == 0
    assert ranking[layout((8, 8))] == 655_616
    assert problem.collectives(chosen) == [("all_reduce", "mm")]


def test_refinement_pushes_two_all_reduces_into_one():
    """The example in `refine.py`."""
    problem = Problem(traced(lambda a, b: (-a + b).relu(), (8, 8), (8, 8)), ["partial", "partial"])
    replicated = Problem(traced(lambda a, b: (-a + b).relu(), (8, 8), (8, 8)), [None, None])
    strategies = Sweeps(replicated.flow.ops, replicated.costs).run().values()
    chosen = {op: op.fixed or strategy for op, strategy in zip(problem.flow.ops, strategies, strict=True)}
    assert problem.collectives(chosen) == [("all_reduce", "a_1"), ("all_reduce", "b_1")]
    Refinement(chosen, problem.costs).run()
    assert problem.collectives(chosen) == [("all_reduce", "add")]


def test_a_partial_sum_with_two_readers_is_reduced_once():
    graph = traced(lambda a: (-a).relu() + (2 * a).tanh(), (8, 8))
    assert Problem(graph, ["partial"]).solve() == [("all_reduce", "a_1")]


@pytest.mark.parametrize(
    "data_axes, expected",
    [
        ((), [("all_gather", "x_1"), ("all_gather", "sum_1")]),
        ((TP,), [("all_gather", "w_1"), ("all_reduce", "sum_1")]),
    ],
)
def test_a_weight_travels_only_along_a_data_axis(data_axes, expected):
    graph = traced(lambda x, w: (x @ w).relu().sum(0), (16, 32), (32, 32))
    assert Problem(graph, [0, 1], weights=[1], data_axes=data_axes).solve() == expected
