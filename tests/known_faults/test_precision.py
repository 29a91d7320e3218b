"""Sums of 16-bit values are kept in fp32 and rounded once. In bf16, 256 + 1 is 256."""

import pytest
import torch

from tests.kernels.support import assert_same_bits, runner_at
from tests.support.checks import last_report, planned
from tests.support.pool import extended, on_ranks
from tpcompile_kernels.loss.running_sum import RunningSum

from .support import run_marked

BF16 = torch.bfloat16


@on_ranks(2)
def test_1024_ones_give_1024():
    def sums(m, ones):
        return m(ones, "tp").sum(), m(ones, "tp") @ ones

    assert [x.item() for x in run_marked(sums, torch.ones(1024, dtype=BF16))] == [1024, 1024]


@pytest.mark.parametrize("given", [BF16, torch.float32], ids=str)
@on_ranks(2)
def test_a_partial_sum_is_not_rounded(given):
    values = torch.tensor([256.0, 1, 1, 0], dtype=given)
    assert run_marked(lambda m, x: m(x, "tp").sum(dtype=BF16), values) == 258


@pytest.mark.parametrize(
    "dtype, options",
    [
        (BF16, {"transport": "process_group"}),
        extended(BF16, {"transport": "peer"}),
        extended(BF16, {"transport": "peer", "kernels": "triton"}),
        extended(torch.float16, {"transport": "process_group", "dynamic": True}),
        extended(BF16, {"transport": "process_group", "codegen": "inductor"}),
    ],
    ids=str,
)
@on_ranks(4)
def test_partial_sums_are_added_in_fp32(dtype, options):
    def products(m, x, w):
        x, w = m(x, None, "tp"), m(w, "tp", None)
        return m(x @ w, None, None), m(-x @ w, "tp", None)

    # Whatever the order of the ranks, some rows add the small values to the large one singly.
    large = 2 / torch.finfo(dtype).eps
    x = torch.zeros(8, 256, dtype=dtype)
    x[:, ::64] = torch.stack([torch.tensor([large, 1, 1, 0]).roll(row) for row in range(8)])
    reduced, scattered = run_marked(products, x, torch.ones(256, 64, dtype=dtype), **options)
    assert (reduced == large + 2).all() and (scattered == -large - 2).all()
    assert {"all_reduce", "reduce_scatter"} <= {kind for _, kind in planned()}
    sent = next(c.bytes for c in last_report().collectives if c.kind == "all_reduce")
    assert sent == 8 * 64 * (4 if options["transport"] == "process_group" else 2)


@pytest.mark.extended
def test_1024_chunks_that_each_add_1_give_1024():
    result, ones = torch.empty(1, 8, dtype=torch.bfloat16), torch.ones(1, 8, dtype=torch.bfloat16)
    running = RunningSum(runner_at("cpu"), result, count=1024, depth=1)
    for _ in range(1024):
        running.add(ones[:, :1], ones)
    assert_same_bits([result], [1024 * ones])
