"""Backward reuses the memory of what forward saved, unless the graph is retained."""

import pytest
import torch

from tests.support.checks import assert_close, compiled

X = torch.arange(20.0).view(5, 4)


def loss_of(weight):
    return (X @ weight).sin().sum()


@pytest.mark.quick
@pytest.mark.parametrize("retain_graph", [False, True])
def test_inductor_writes_over_a_saved_tensor_only_at_its_last_use(retain_graph):
    weight = torch.eye(4, requires_grad=True)
    loss = compiled(loss_of, codegen="inductor")(weight)
    (product,) = (
        x for x in loss.grad_fn.saved_tensors if x.shape == X.shape and x.data_ptr() != X.data_ptr()
    )
    loss.backward(retain_graph=retain_graph)
    assert_close(weight.grad, X.T @ X.cos())
    assert_close(product, X if retain_graph else X.cos())
