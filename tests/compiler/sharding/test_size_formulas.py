"""A size may be any formula of a dynamic length, on the split dimension or beside it."""

import itertools
import math

import pytest
import torch
from torch.nn import functional as F

from tests.support.checks import check_function, last_report
from tests.support.pool import extended, on_ranks

FORMULAS = {
    "trunc": lambda n: int(n * 0.7),
    "floor": lambda n: math.floor(n * 0.7),
    "ceil": lambda n: math.ceil(n / 3),
    "round": lambda n: round(n / 3),
    "root": lambda n: int(math.sqrt(n)),
    "quotient": lambda n: -(-n // 4),
    "remainder": lambda n: n % 3 + 2,
    "bounds": lambda n: max(min(n - 3, 12), 9),
    "distance": lambda n: abs(n - 20),
    "bits": lambda n: n & 14,
    "square": lambda n: n**2 // 32,
}
USES = {
    "slice": lambda x, size: x[:size],
    "pad": lambda x, size: F.pad(x, (0, 0, 0, size)),
    "resample": lambda x, size: F.interpolate(x.T[None], size, mode="linear")[0].T,
    "positions": lambda x, size: x.mean(0) * torch.arange(size)[:, None],
}
DEFAULT = [("trunc", "resample"), ("ceil", "slice"), ("round", "positions"), ("floor", "pad")]


def check_at_several_lengths(formula, use, spec, **options):
    def function(mark, x):
        return mark(USES[use](mark(x, *spec).sin(), FORMULAS[formula](len(x))), *spec).cos()

    run = None
    for length in (11, 14, 13):  # the second makes it dynamic
        run = check_function(function, torch.randn(length, 6, dtype=torch.float64), run=run, **options)


@pytest.mark.parametrize("spec", [("tp", None), extended((None, "tp"))], ids=["split", "beside"])
@pytest.mark.parametrize(
    "case",
    [case if case in DEFAULT else extended(case) for case in itertools.product(FORMULAS, USES)],
    ids="-".join,
)
@on_ranks(2)
def test_values_and_gradients(case, spec):
    check_at_several_lengths(*case, spec)


@pytest.mark.extended
@pytest.mark.parametrize("case", DEFAULT, ids="-".join)
@on_ranks(2)
def test_with_inductor(case):
    check_at_several_lengths(*case, ("tp", None), codegen="inductor")


@on_ranks(2)
def test_groups_of_a_dynamic_number_of_channels_fall_back():
    def function(mark, x, weight):
        return F.conv1d(mark(x, None, "tp", None), weight, groups=3)

    check_function(function, torch.randn(2, 6, 5), torch.randn(9, 2, 4), dynamic=True)
    assert any("convolution" in note.name for note in last_report().fallbacks)
