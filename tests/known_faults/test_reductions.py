"""A reduction is finished once, from all ranks' state and the full tensor's size."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.support.checks import compiled, planned, sharded_copy, tp_mesh
from tests.support.pool import extended, on_ranks

from .support import run_marked

LN3 = math.log(3)


def smoothed_loss(m, logits):
    return F.cross_entropy(m(logits, None, "tp"), torch.tensor([0]), label_smoothing=0.2)


def weighted_loss(m, logits):
    """The ranks' own weighted means are ln 2 and ln 4, and the mean of those is 1.0397."""
    targets = m(torch.tensor([0, 9, 1, 1]), "tp")
    return F.cross_entropy(m(logits, "tp", None), targets, torch.tensor([1.0, 3.0]), ignore_index=9)


CASES = {
    "mean of unequal shards": (lambda m, x: m(x, "tp").mean(), [1.0, 2, 3, 4, 5], 3),
    "mean with an empty shard": (lambda m, x: m(x, "tp").mean(), [7.0], 7),
    "scalar after a sum": (lambda m, x: m(x, "tp").sum() + 5, [1.0, 2, 3, 4], 15),
    "cast after a sum": (lambda m, x: m(x, "tp").sum().int(), [0.6, 0.6], 1),
    "argmax": (lambda m, x: m(x, "tp").exp().argmax(), [2.0, 1, 9, 4], 2),
    "maximum with a NaN": (lambda m, x: m(x, "tp").max(), [1.0, 2, math.nan], math.nan),
    "smoothed loss of split logits": (smoothed_loss, [[0, 0, LN3, LN3]], 1.9696),
    "weighted loss of a split batch": (
        weighted_loss,
        [[0, 0], [5, 0], [LN3, 0], [LN3, 0]],
        (math.log(2) + 6 * math.log(4)) / 7,
    ),
}


def check_case(name, **options):
    function, values, want = CASES[name]
    got = run_marked(function, torch.tensor(values), **options)
    assert got.item() == pytest.approx(want, rel=2e-5, nan_ok=True)
    assert planned(), "the mark was ignored"


@pytest.mark.quick
@pytest.mark.parametrize("name", CASES)
@on_ranks(2)
def test_on_two_ranks(name):
    check_case(name)


@pytest.mark.extended
@pytest.mark.parametrize("name", CASES)
@on_ranks(4)
def test_on_four_ranks_with_dynamic_sizes_and_peer_memory(name):
    check_case(name, dynamic=True, transport="peer")


@pytest.mark.parametrize("sequence_parallel", [False, extended(True)])
@on_ranks(2)
def test_a_row_parallel_bias_is_added_once_and_gets_its_full_gradient(sequence_parallel):
    layer = nn.Linear(4, 2)
    nn.init.ones_(layer.weight)
    nn.init.constant_(layer.bias, 10)
    model = sharded_copy(layer, {"": "rowwise"}, tp_mesh(), sequence_parallel=sequence_parallel)
    output = compiled(model)(torch.ones(3, 4))
    output.sum().backward()
    assert output.tolist() == [[14, 14]] * 3
    assert model.bias.grad.to_local().tolist() == [3, 3]
