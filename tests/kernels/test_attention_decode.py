from dataclasses import replace

import pytest
import torch

from tests.support.pool import extended
from tpcompile_kernels.attention import MAX_DECODE_QUERIES

from .attention_support import additive, check_decoded, decoded, inputs
from .support import DTYPES, PLACES, STORAGES, TARGETS, NthCandidate, far_apart, runner_at

BF16 = torch.bfloat16


def roomy(rank=0, multiprocessors=4):
    """A GPU large enough that a small cache is shared out."""
    return NthCandidate(replace(TARGETS["sm90"], multiprocessors=multiprocessors), rank)


def used(begin, end, length):
    keys = torch.arange(length).expand(1, 1, 1, -1)
    return (keys >= begin) & (keys < end)


@pytest.mark.quick
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("place", PLACES)
def test_matches_fp64(place, dtype):
    check_decoded(runner_at(place), inputs(place, dtype, heads=4, q_length=2, kv_length=150), highest=148)


@pytest.mark.parametrize("rank", range(3))
@pytest.mark.parametrize(("heads", "q_length"), [(4, 1), extended(5, MAX_DECODE_QUERIES)])
def test_every_hopper_candidate(rank, heads, q_length):
    tensors = inputs("cpu", BF16, heads=heads, q_length=q_length, kv_length=530, head_size=128)
    runner = roomy(rank)
    check_decoded(runner, tensors, highest=530 - q_length)
    assert runner.launches[-1][0] == "attention_merge_kernel"


def test_more_rows_than_a_tile_holds():
    tensors = inputs("cpu", BF16, heads=5, q_length=MAX_DECODE_QUERIES, kv_length=150)
    check_decoded(roomy(multiprocessors=1), tensors, mask=torch.rand(1, 5, MAX_DECODE_QUERIES, 150) < 0.8)


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize("head_size", [20, 256])
@pytest.mark.parametrize("place", ["sm90", extended("sm80")])
def test_head_sizes(place, head_size, dtype):
    tensors = inputs(place, dtype, q_length=1, kv_length=70, head_size=head_size)
    check_decoded(runner_at(place), tensors, softcap=3.0)


def test_a_full_gpu_needs_no_merge_and_one_program_for_each_key_head():
    runner = roomy(multiprocessors=1)
    check_decoded(runner, inputs("cpu", BF16, batch=2, heads=6, kv_heads=2, q_length=1, kv_length=300))
    assert runner.launches == [("attention_decode_kernel", 4)]


@pytest.mark.parametrize(
    "options",
    [
        {"lowest": 300, "highest": 397, "scale": -0.3},
        {"mask": used(130, 333, 400), "fill": -2.0},
        {"mask": used(0, 0, 400), "fill": -1e9},
        {"mask": additive(used(0, 0, 400), BF16), "highest": 200},
        {"mask": torch.cat([used(0, 10, 400), used(0, 0, 400)])},
        {"mask": torch.cat([used(start, start + 140, 400) for start in (0, 260, 64, 100)], 1)},
        {"mask": torch.arange(9600.0).view(2, 4, 3, 400).sin(), "softcap": 2.0},
    ],
    ids=["window", "small fill", "all filled", "all absorbed", "an empty sequence", "by head", "bias"],
)
def test_masks_and_bounds(options):
    tensors = inputs("cpu", BF16, batch=2, heads=4, kv_heads=2, q_length=3, kv_length=400)
    check_decoded(roomy(), tensors, **options)


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["bool", "additive"])
def test_the_masked_part_of_a_static_cache_is_not_read(kind):
    tensors = inputs("cpu", BF16, q_length=1, kv_length=5000)
    mask = used(4200, 4500, 5000) if kind == "bool" else additive(used(4200, 4500, 5000), BF16)
    expected = check_decoded(roomy(), tensors, mask=mask)
    for cache in tensors[2:]:
        cache[:, :, :4096] = cache[:, :, 4608:] = torch.nan
    assert torch.equal(decoded(roomy(), *tensors[1:], mask=mask), expected)


def test_a_slice_of_a_longer_cache_is_read_in_place():
    class Watcher(NthCandidate):
        def launch(self, kernel, programs, **arguments):
            read.extend(arguments[name].base.data_ptr() for name in "kv" if name in arguments)
            super().launch(kernel, programs, **arguments)

    read = []
    tensors = inputs("cpu", BF16, heads=4, kv_heads=2, q_length=1, kv_length=77)
    caches = [cache.new_full((1, 2, 200, 32), torch.nan)[:, :, 3:80].copy_(cache) for cache in tensors[2:]]
    check_decoded(Watcher(TARGETS["sm90"], 0), [*tensors[:2], *caches])
    assert read == [cache.data_ptr() for cache in caches]


@pytest.mark.parametrize("storage", STORAGES)
def test_strides_change_nothing(storage):
    stored = [
        STORAGES[storage](tensor) for tensor in inputs("cpu", BF16, batch=2, q_length=2, kv_length=20)[1:]
    ]
    dense = [tensor.contiguous() for tensor in stored]
    assert torch.equal(decoded(roomy(), *stored), decoded(roomy(), *dense))


@pytest.mark.parametrize("place", PLACES)
def test_a_cache_past_element_2_to_the_31(place):
    _, q, k, _ = inputs(place, BF16, batch=3, q_length=1, kv_length=20)
    runner = runner_at(place)
    assert torch.equal(decoded(runner, q, *[far_apart(k, 0, 2**30)] * 2), decoded(runner, q, k, k))


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"heads": 0, "kv_heads": 0}, {"kv_length": 0}])
def test_empty_shards_give_zeros(sizes):
    _, q, k, v = inputs("cpu", BF16, q_length=1, **sizes)
    assert torch.equal(decoded(runner_at("cpu"), q, k, v), torch.zeros_like(q))
