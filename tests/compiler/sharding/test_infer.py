"""Plan inference, on traced functions."""

import pytest

from tpcompile.compiler.sharding import infer
from tpcompile.compiler.sharding.dataflow import read_dataflow

from .support import traced


def mlp(x, up, down):
    return (x @ up.T).relu() @ down.T


def split_dimensions(graph, given=None, ranks=2):
    """By the weights' numbers. The first input is no weight."""
    weights = graph.find_nodes(op="placeholder")[1:]
    given = {weights[number]: dim for number, dim in (given or {}).items()}
    chosen = infer.choose_split_dimensions(graph, weights, given, ranks)
    return {weights.index(weight): dim for weight, dim in chosen.items()}


@pytest.mark.parametrize("ranks", [1, 2, 16])
@pytest.mark.parametrize("tokens, width, hidden", [(1, 4, 6), (32768, 8192, 28672)])
def test_an_mlp_is_split_by_its_hidden_features_at_any_size(tokens, width, hidden, ranks):
    graph = traced(mlp, (tokens, width), (hidden, width), (width, hidden))
    assert split_dimensions(graph, ranks=ranks) == {0: 0, 1: 1}


def test_a_family_costs_the_collectives_at_its_edges():
    graph = traced(mlp, (2, 4), (6, 4), (4, 6))
    flow = read_dataflow(graph)
    weights = [flow.values[node] for node in graph.find_nodes(op="placeholder")[1:]]
    found = [
        ([*f.dims.values()], [(kind, x.producer.node.name) for kind, x in f.collectives], f.cost)
        for f in infer._families(weights)
    ]
    # Of 8 ranks, each receives 7/8 of a gathered byte, in 512 ns at the reference scale.
    assert found == [
        ([0, 1], [("all_reduce", "mm_1")], 2 * 448 * 32),
        ([1], [("all_reduce", "mm")], 2 * 448 * 48),
        ([0], [("all_gather", "mm_1")], 448 * 32),
    ]


def test_a_given_dimension_is_kept_and_its_partner_is_split_alone():
    graph = traced(mlp, (2, 4), (6, 4), (4, 6))
    assert split_dimensions(graph, given={0: 1}) == {1: 0}


def test_a_split_of_the_heads_is_followed_through_views():
    """The example of `DimRef`."""
    graph = traced(
        lambda x, w: (x @ w).view(2, 5, 4, 16).transpose(1, 2).reshape(8, 5, 16), (2, 5, 3), (3, 64)
    )
    weight, seen = read_dataflow(graph).values[graph.find_nodes(op="placeholder")[1]], set()
    infer._follow(infer.DimRef(weight, 1, 64), {weight}, seen)
    found = {(infer.shape_of_value(ref.value), ref.dim, ref.period) for ref in seen}
    assert found >= {((2, 5, 64), 2, 64), ((2, 4, 5, 16), 1, 4), ((8, 5, 16), 0, 4)}
    assert ((8, 5, 16), 0, 8) not in found


def test_a_small_weight_that_a_family_would_split_twice_stays_whole():
    def gated(x, up, gate, down):
        values = x @ up.T
        return (values.view(2, 4, 16) * (values @ gate.T)[..., None]).view(2, 64) @ down.T

    assert split_dimensions(traced(gated, (2, 256), (64, 256), (4, 64), (256, 64))) == {0: 0, 2: 1}
