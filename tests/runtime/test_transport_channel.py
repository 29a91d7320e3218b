"""The native CPU collectives on real ranks, against the same arithmetic on one process."""

import functools
import random
import time

import pytest
import torch
import torch.distributed as dist

from tests.support.checks import tp_mesh
from tests.support.pool import on_ranks
from tpcompile.runtime.exchange import COMBINE
from tpcompile.runtime.peer import collectives as peer
from tpcompile.runtime.peer.channel import REDUCIBLE, REDUCTIONS
from tpcompile.runtime.peer.connection import connect, peer_fallback_reasons

FRAME, RING = 1 << 16, 1 << 20  # in fp32 elements


def world():
    connect(tp_mesh())
    name = tp_mesh().get_group().group_name
    assert peer_fallback_reasons(name).native is None
    return dist.get_rank(), dist.get_world_size(), name


def reduced(partials, reduction="sum"):
    wide = (
        torch.promote_types(partials.dtype, torch.float32) if partials.is_floating_point() else partials.dtype
    )
    return functools.reduce(COMBINE[reduction], partials.to(wide)).to(partials.dtype)


def start(kind, length, choices, name):
    """A collective in flight, and its right result. All ranks draw all inputs."""
    me, ranks = dist.get_rank(), dist.get_world_size()
    if kind == "all_reduce":
        x = torch.rand(ranks, length)
        return peer.all_reduce(x[me], "sum", name), reduced(x)
    if kind == "reduce_scatter":
        x = torch.rand(ranks, ranks, length // ranks)
        return peer.reduce_scatter_tensor(x[me], "sum", ranks, name), reduced(x)[me : me + 1]
    if kind == "all_gather":
        x = torch.rand(ranks, length)
        return peer.all_gather_into_tensor(x[me], ranks, name), x.flatten()
    counts = [[choices.choice([0, 1, length // 7, length // 2]) for _ in range(ranks)] for _ in range(ranks)]
    x = [torch.rand(sum(row), 2).split(row) for row in counts]
    incoming = [row[me] for row in counts]
    return peer.all_to_all_single(torch.cat(x[me]), incoming, counts[me], name), torch.cat([r[me] for r in x])


def check_random_traffic(rounds):
    me, _, name = world()
    shared, private = random.Random(0), random.Random(me + 1)
    kinds = ["all_reduce", "reduce_scatter", "all_gather", "all_to_all"]
    lengths = [0, 1, 5, 1000, 8193, FRAME, FRAME + 1, 3 * FRAME + 17]
    batches = [[(kind, RING + 12_345)] for kind in kinds] + [[(kind, 3) for kind in kinds] * 10]
    batches += [[(shared.choice(kinds), shared.choice(lengths)) for _ in range(5)] for _ in range(rounds)]
    for batch in batches:
        in_flight, done = [], []
        for kind, length in batch:
            time.sleep(private.choice([0, 0, 0, 0.002]))
            in_flight.append(start(kind, length, shared, name))
        private.shuffle(in_flight)
        for result, want in in_flight:
            done.append((peer.wait_tensor(result), want))
        # Only now, so that a result that aliased the ring would have been overwritten.
        assert all(torch.equal(got, want) for got, want in done), batch


@pytest.mark.quick
@on_ranks(2)
def test_any_size_and_order_of_waits_on_two_ranks():
    check_random_traffic(30)


@on_ranks(4)
def test_any_size_and_order_of_waits_on_four_ranks():
    check_random_traffic(30)


@pytest.mark.extended
@on_ranks(3)
def test_any_size_and_order_of_waits_on_three_ranks():
    check_random_traffic(600)


@on_ranks(4)
def test_every_dtype_is_reduced_in_rank_order_and_rounded_once():
    me, ranks, name = world()
    for dtype in REDUCIBLE:
        # Random bits include subnormals, infinities, NaNs, and integers whose sums wrap.
        bits = torch.randint(256, (ranks, 40_000 * dtype.itemsize), dtype=torch.uint8).view(dtype)
        x = torch.cat([bits, *((torch.randn(ranks, 4000) * scale).to(dtype) for scale in (1e-6, 1, 3e4))], 1)
        for reduction in REDUCTIONS:
            for part in (x, x[:, ::40]):  # two shots, and one shot of a strided input
                got = peer.wait_tensor(peer.all_reduce(part[me], reduction, name))
                torch.testing.assert_close(got, reduced(part, reduction), rtol=0, atol=0, equal_nan=True)
    partial = torch.tensor(256 if me == 0 else 1, dtype=torch.bfloat16)
    assert (
        peer.wait_tensor(peer.all_reduce(partial, "sum", name)) == 260
    )  # 256, if rounded after each addition


@on_ranks(4)
def test_a_rank_that_is_busy_elsewhere_still_does_its_part():
    me, _, name = world()
    result, want = start("all_reduce", 2 * RING, None, name)
    if me % 2:
        dist.barrier()  # which the even ranks reach only once this rank's frames are all through
    assert torch.equal(peer.wait_tensor(result), want)
    if not me % 2:
        dist.barrier()


@on_ranks(2)
def test_a_start_does_not_wait_for_the_peer():
    me, _, name = world()
    if me == 1:
        dist.barrier()
    result, want = start("all_gather", 2 * RING, None, name)
    if me == 0:
        dist.barrier()
    assert torch.equal(peer.wait_tensor(result), want)


@on_ranks(2)
def test_sizes_that_do_not_fit_the_tensor_are_refused():
    _, _, name = world()
    x = torch.ones(3)
    for call in (
        lambda: peer.reduce_scatter_tensor(x, "sum", 2, name),
        lambda: peer.all_gather_into_tensor(x, 1, name),
        lambda: peer.all_to_all_single(x, [2, 2], [2, 2], name),
        lambda: peer.all_to_all_single(x, [0, 0], [1, 2], name),
    ):
        with pytest.raises(ValueError):
            call()
