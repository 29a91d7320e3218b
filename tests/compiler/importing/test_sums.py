"""Sums are regrouped so that partial sums are added up before one all-reduce."""

import torch

from tests.support.checks import check_function, planned
from tests.support.pool import on_ranks


def repeated_addends(mark, x, v, w, residual):
    x = mark(x, None, "tp")
    a, b = x @ v, x @ w
    return residual + a + b + b + b


@on_ranks(2)
def test_a_partial_sum_may_be_added_several_times():
    check_function(repeated_addends, *(torch.randn(shape) for shape in [(8, 64), (64, 8), (64, 8), (8, 8)]))
    assert planned()["forward", "all_reduce"] == 1
