"""Data and tensor parallelism by annotation alone, and `_StridedShard`."""

import itertools

import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

import tpcompile
from tests.support.checks import (
    assert_close,
    assert_gradients_close,
    compiled,
    grid,
    last_report,
    products,
    sharded_copy,
)
from tests.support.models import PLAN, Tower
from tests.support.pool import on_ranks
from tpcompile.api.specs import placements_from_shards, shards_from_placements, shards_from_spec
from tpcompile.compat import StridedShard
from tpcompile.layout import Axis
from tpcompile.runtime.annotation import Annotation
from tpcompile.runtime.mesh import MeshAxis
from tpcompile.shards import Rank, global_indices
from tpcompile.testing.families import batch_for, hugging_face

# The specs of column-parallel and of row-parallel weights.
STORAGE = {
    "tp": (("tp", None), (None, "tp")),
    "crossed": (("tp", "dp"), ("dp", "tp")),
    "like_fsdp": ((("tp", "dp"), None), ("dp", "tp")),
}
# What the weights then take along dp, in forward and in backward.
REPLICATED, GATHERED_TWICE = (set(), ["all_reduce"]), ({"all_gather"}, ["all_gather", "reduce_scatter"])
LLAMA = dict.fromkeys(["*.[qkv]_proj", "*.gate_proj", "*.up_proj", "*.embed_tokens"], "colwise")
LLAMA |= dict.fromkeys(["*.o_proj", "*.down_proj"], "rowwise")


def loss_of(model, batch):
    output = model(**batch)
    return output.loss if hasattr(output, "loss") else output.sin().mean()


def check_annotated(reference, batch, styles, storage, annotate, **how):
    """Returns the kinds of collective over dp that move weights, and those that reduce their gradients."""
    plan = {key: STORAGE[storage][style == "rowwise"] for key, style in styles.items()}
    model, run = sharded_copy(reference, plan, grid(), **how), compiled(loss_of)
    split = {key: annotate(x.clone(), grid(), ("dp", *[None] * (x.ndim - 1))) for key, x in batch.items()}
    run(model, split).backward()
    loss_of(reference, batch).backward()
    assert_gradients_close(model, reference)
    work, total = (
        products(lambda: run(model, split).backward()),
        products(lambda: loss_of(reference, batch).backward()),
    )
    assert 0 < 0.25 * total <= work <= 0.26 * total
    assert not [c for c in last_report().collectives if c.axis == "tp" and "a weight" in c.cause]
    # What is left out sums the loss and the gradients of the norms.
    large = [c for c in last_report().collectives if c.axis == "dp" and c.bytes > 2048]
    assert all("a weight" in c.cause for c in large)
    return {c.kind for c in large if c.phase == "forward"}, [c.kind for c in large if c.phase == "backward"]


@pytest.mark.parametrize(
    "storage, annotate, sequence_parallel",
    [
        ("like_fsdp", tpcompile.mark_sharding, False),
        pytest.param("crossed", tpcompile.shard, True, marks=pytest.mark.extended),
        pytest.param("tp", tpcompile.mark_sharding, True, marks=pytest.mark.extended),
    ],
)
@on_ranks(4)
def test_annotated_tower(storage, annotate, sequence_parallel):
    batch = {"x": torch.randn(4, 6, 64)}
    moved = check_annotated(
        Tower(depth=1), batch, PLAN, storage, annotate, sequence_parallel=sequence_parallel
    )
    assert moved == (REPLICATED if storage == "tp" else GATHERED_TWICE)


@pytest.mark.extended
@pytest.mark.parametrize("storage", STORAGE)
@on_ranks(4)
def test_annotated_llama(storage):
    batch = batch_for("llama", batch=4)
    batch["labels"][0, 3:] = -100  # the mean is over the whole batch, though the ranks have unequal counts
    moved = check_annotated(hugging_face("llama", vocab_size=104), batch, LLAMA, storage, tpcompile.shard)
    assert moved == (REPLICATED if storage == "tp" else GATHERED_TWICE)


def chunk(x, parts, place, dim=0):
    step = -(-x.shape[dim] // parts)
    return x[(slice(None),) * dim + (slice(place * step, (place + 1) * step),)]


@pytest.mark.quick
@pytest.mark.parametrize("sizes", [(2, 2), (4, 2), (3, 2), (2, 3, 2)], ids=str)
def test_placements_keep_the_order_of_the_axes(sizes):
    axes = tuple(Axis(f"axis{i}", size) for i, size in enumerate(sizes))
    mesh = tuple(MeshAxis(axis.name, tuple(range(axis.size)), 0, None, "cpu") for axis in axes)
    for order, rows in itertools.product(itertools.permutations(range(len(sizes))), (3, 7, 9, 24)):
        placements = placements_from_shards(shards_from_spec((order,), mesh, 1), mesh)
        layout = Annotation(mesh, shards_from_placements(placements, mesh, 1)).layout((rows,), axes)
        for place in itertools.product(*map(range, sizes)):
            want = torch.arange(rows)
            for axis in order:
                want = chunk(want, sizes[axis], place[axis])
            got = global_indices(layout, 0, Rank(dict(zip(axes, place, strict=True))), want.device)
            assert got.tolist() == want.tolist(), (placements, rows, place)


STRIDED = (StridedShard(0, split_factor=2), Shard(0))
# Each spec, with the placements that it gives.
OTHERS = {
    (None, None): (Replicate(), Replicate()),
    (("dp", "tp"), None): (Shard(0), Shard(0)),
    ("tp", "dp"): (Shard(1), Shard(0)),
    (None, ("tp", "dp")): (StridedShard(1, split_factor=2), Shard(1)),
}


def own_part(x, spec):
    for dim, entry in enumerate(spec):
        for name in (entry,) if isinstance(entry, str) else entry or ():
            x = chunk(x, 2, grid().get_local_rank(name), dim)
    return x


@pytest.mark.parametrize(
    "rows, compile_it",
    [
        (7, True),
        *[(rows, False) for rows in (8, 7, 2)],
        *[pytest.param(rows, True, marks=pytest.mark.extended) for rows in (8, 2)],
    ],
)
@on_ranks(4)
def test_strided_shards_to_other_layouts_and_back(rows, compile_it):
    mesh, x, spec = grid(), torch.randn(rows, 5), (("tp", "dp"), None)

    def there_and_back(strided):
        others = [tpcompile.shard(strided, mesh, other) for other in OTHERS]
        return others, [tpcompile.shard(other, mesh, spec) for other in others]

    start = DTensor.from_local(own_part(x, spec), mesh, STRIDED, shape=x.shape, stride=x.stride())
    others, returned = (compiled(there_and_back) if compile_it else there_and_back)(start.requires_grad_())
    for got, (other, placements) in zip(others, OTHERS.items(), strict=True):
        assert got.placements == placements and torch.equal(got.to_local(), own_part(x, other))
    for got in returned:
        assert got.placements == STRIDED and torch.equal(got.to_local(), own_part(x, spec))
    weights = torch.randn(2 * len(OTHERS), rows, 5)
    torch.autograd.backward([*others, *returned], [tpcompile.shard(w, mesh, spec) for w in weights])
    assert start.grad.placements == STRIDED
    assert_close(start.grad, weights.sum(0))
