"""A valid model runs, if need be on a reported fallback, and no annotation is ignored."""

import pytest
import torch

from tests.support.checks import assert_close, compiled, last_report, planned, sharded_copy
from tests.support.models import PLAN, Tower
from tests.support.pool import on_ranks

from .support import check_owners, run_marked


@on_ranks(2)
def test_an_op_without_a_rule_falls_back_and_is_reported_with_its_line():
    got = run_marked(lambda m, x: torch.linalg.pinv(m(x, "tp", None)), torch.tensor([[2.0, 1], [1, 1]]))
    torch.testing.assert_close(got, torch.tensor([[1.0, -1], [-1, 2]]))
    (note,) = [note for note in last_report().fallbacks if "linalg_pinv" in note.name]
    assert note.source.startswith(__file__ + ":")


@pytest.mark.quick
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("compile_it", [True, False])
@on_ranks(2)
def test_inference(context, compile_it):
    reference = Tower()
    model, x = sharded_copy(reference, PLAN), torch.randn(1, 1, 64)
    with context():
        assert_close((compiled(model) if compile_it else model)(x), reference(x))
    assert not compile_it or planned() == {("forward", "all_reduce"): 4}


@on_ranks(2)
def test_a_mark_on_a_view_is_honoured():
    check_owners(lambda m, x: m(x.view(2, 8).t(), None, "tp") * 1, [[0, 1]] * 8)


@on_ranks(2)
def test_a_mark_on_an_indivisible_dimension_is_honoured():
    check_owners(lambda m, x: m(x[:5], "tp") * 1, [0, 0, 0, 1, 1])
