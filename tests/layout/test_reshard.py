import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.random_layouts import LENGTH, MESHES, layouts
from tpcompile.layout import Axis, Digit, Layout, Split, plan_reshard
from tpcompile.layout import ranges as sets
from tpcompile.shards import global_indices, local_indices, real_rows
from tpcompile.testing.simulation import World

from .lockstep import reshard

pytestmark = pytest.mark.quick
TP, DP = Axis("tp", 2), Axis("dp", 2)
STATIC = [1, 2, 3, 4, 5, 6, 7, 8, 12]


@st.composite
def settings_of(draw, sizes):
    mesh = draw(st.sampled_from(MESHES))
    shape = tuple(draw(st.lists(st.sampled_from(sizes), max_size=3)))
    return World(mesh, {LENGTH: draw(st.integers(2, 9))}), shape


@pytest.mark.parametrize("sizes", [STATIC, [3, 4, LENGTH, 2 * LENGTH, 6 * LENGTH]], ids=["static", "dynamic"])
@given(data=st.data())
def test_resharding_keeps_every_element(sizes, data):
    world, shape = data.draw(settings_of(sizes))
    source, target = (data.draw(layouts(shape, world.axes)) for _ in range(2))
    sizes = [world.size(size) for size in shape]
    full = torch.randperm(torch.Size(sizes).numel()).double().view(sizes)
    shards = world.distribute(full, source)
    world.assert_holds(shards, source, full, atol=0, rtol=0)
    world.assert_holds(reshard(world, shards, source, target), target, full, atol=0, rtol=0)


@given(data=st.data())
def test_index_maps_agree_with_ownership(data):
    world = World(data.draw(st.sampled_from(MESHES)), {LENGTH: data.draw(st.integers(2, 9))})
    size = data.draw(st.sampled_from([*STATIC, 24, LENGTH, 6 * LENGTH]))
    layout = data.draw(layouts((size,), world.axes, reductions=()))
    for rank in world.ranks:
        want = world.indices(layout, 0, rank)
        real = real_rows(layout, 0, rank, "cpu")
        assert (want >= 0).all() if real is None else torch.equal(real, want >= 0)
        assert torch.equal(global_indices(layout, 0, rank, "cpu")[want >= 0], want[want >= 0])
        local, mine = local_indices(torch.arange(world.size(size)), layout, 0, rank)
        assert torch.equal(mine.nonzero().flatten(), want[want >= 0])
        assert torch.equal(want[local[mine]], want[want >= 0])


def chunked(shape, dim, *axes):
    return Layout.of(shape, [Split.chunked(dim, shape[dim], axes)])


REPLICATED, PARTIAL = Layout((8, 7)), Layout.of((8, 7), partial=[TP])


@pytest.mark.parametrize(
    "source, target, kinds",
    [
        (REPLICATED, REPLICATED, []),
        (REPLICATED, chunked((8, 7), 1, TP), ["slice"]),
        (chunked((8, 7), 1, TP), REPLICATED, ["all_gather"]),
        (PARTIAL, REPLICATED, ["all_reduce"]),
        (PARTIAL, chunked((8, 7), 1, TP), ["reduce_scatter"]),
        (chunked((8, 7), 0, TP), chunked((8, 7), 1, TP), ["all_to_all"]),
        (REPLICATED, PARTIAL, ["keep_once"]),
        (PARTIAL, chunked((8, 7), 0, DP), ["slice", "all_reduce"]),
        (chunked((8, 7), 0, TP, DP), chunked((8, 7), 0, TP), ["all_gather"]),
        (chunked((8, 7), 1, TP, DP), chunked((8, 7), 1, TP), ["all_gather"]),
    ],
)
def test_the_cheapest_collective_is_named(source, target, kinds):
    assert [step.kind for step in plan_reshard(source, target)] == kinds


@pytest.mark.parametrize(
    "digit, outer, inner",
    [
        (Digit(1, 10), [[(0, 5)], [(5, 10)]], [[(0, 3)], [(3, 5)], [(5, 8)], [(8, 10)]]),
        (Digit(1, 9), [[(0, 2), (7, 9)], [(2, 7)]], [[(0, 2)], [(7, 9)], [(2, 5)], [(5, 7)]]),
        (Digit(1, 8, LENGTH), [[(0, 2), (6, 8)], [(2, 6)]], [[(0, 2)], [(6, 8)], [(2, 4)], [(4, 6)]]),
    ],
    ids=["uneven", "an early and a late chunk", "dynamic"],
)
def test_a_sum_scattered_within_another_axis_share_is_one_reduce_scatter(digit, outer, inner):
    world, shape = World([DP, TP], {LENGTH: 13}), (digit.length or digit.extent, 3)
    source = Layout.of(shape, [Split(0, digit, (DP,), tuple(map(sets.union, outer)))], partial=[TP])
    target = Layout.of(shape, [Split(0, digit, (DP, TP), tuple(map(sets.union, inner)))])
    assert [(step.kind, step.axis) for step in plan_reshard(source, target)] == [("reduce_scatter", TP)]
    full = torch.arange(3.0 * world.size(shape[0])).double().view(-1, 3)
    shards = reshard(world, world.distribute(full, source), source, target)
    world.assert_holds(shards, target, full, atol=0, rtol=0)


def owning(*shares):
    """Four elements over tp, or with four shares over dp and tp."""
    ranges = tuple(sets.union((i, i + 1) for i in share) for share in shares)
    return Layout.of((4,), [Split(0, Digit(1, 4), (DP, TP) if len(shares) == 4 else (TP,), ranges)])


@pytest.mark.parametrize(
    "source, target",
    [
        (owning([0], [2, 3], [1], [0, 2, 3]), owning([0, 1, 3], [1, 2, 3])),
        (owning([0, 3], [1, 2]), Layout((4,))),
    ],
    ids=["groups that need different collectives", "equal shares that are out of order"],
)
def test_irregular_shares(source, target):
    world, full = World([DP, TP]), torch.arange(1.0, 5).double()
    world.assert_holds(reshard(world, world.distribute(full, source), source, target), target, full)


def test_equal_ownership_compares_equal():
    by_hand = Split(0, Digit(1, 8), (TP,), (((0, 2), (4, 6)), ((2, 4), (6, 8))))
    assert Layout.of((8,), [by_hand]) == Layout.of((8,), [Split.chunked(0, 2, [TP]).moved(0, 2)])
    nested = [Split.chunked(0, 8, [TP]), Split.chunked(0, 2, [DP]).moved(0, 2)]
    assert Layout.of((8,), nested) == chunked((8,), 0, TP, DP) != chunked((8,), 0, DP, TP)


def test_partial_sums_are_added_in_fp32():
    axis = Axis("tp", 4)
    world, shape = World([axis]), (2, 2)
    source = Layout.of(shape, partial=[axis])
    target = Layout.of(shape, [Split(0, Digit(1, 2), (axis,), (((0, 1),),) * 2 + (((1, 2),),) * 2)])
    partials = [torch.full(shape, value, dtype=torch.bfloat16) for value in (256, 1, 1, 2)]
    assert all(shard.eq(260).all() for shard in reshard(world, partials, source, target))
