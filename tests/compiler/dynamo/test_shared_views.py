"""A sharded graph returns several views of one tensor."""

import pytest
import torch
from torch import nn

from tests.support.checks import assert_close, assert_gradients_close, compiled, sharded_copy
from tests.support.pool import extended, on_ranks

VIEWS = {
    "rows": lambda y: [y[0], y[1]],
    "overlapping": lambda y: [y[:, 1:], y.transpose(0, 2), y],
}


@pytest.mark.parametrize(
    "views, dynamic, codegen",
    [
        ("rows", False, "eager"),
        ("overlapping", True, "eager"),
        extended("overlapping", False, "inductor"),
    ],
)
@on_ranks(2)
def test_views_of_one_tensor_share_its_values_and_gradient(views, dynamic, codegen):
    reference = nn.Sequential(nn.Linear(4, 6))
    model, take = sharded_copy(reference, {"0": "colwise"}), VIEWS[views]
    run, x = compiled(lambda x: take(model(x)), dynamic=dynamic, codegen=codegen), torch.randn(2, 3, 4)
    got, want = run(x), take(reference(x))
    for outputs in (got, want):
        outputs[0].mul_(2)
        sum(y.sin().sum() for y in outputs).backward()
    for ours, theirs in zip(got, want, strict=True):
        assert_close(ours, theirs)
    assert_gradients_close(model, reference)
