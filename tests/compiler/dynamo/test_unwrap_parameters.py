"""Calls skip most of DTensor's guards and wrappers, and must still notice every change to a parameter."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate

import tpcompile
from tests.support.checks import assert_close, assert_gradients_close, compiled, sharded_copy
from tests.support.pool import on_ranks


@pytest.mark.quick
@on_ranks(2)
@torch.no_grad()
def test_code_is_shared_only_between_parameters_that_are_sharded_alike():
    run, x, before = compiled(lambda layer, x: layer(x)), torch.randn(3, 4), len(tpcompile.reports())
    # Rank 0 holds three rows of four in each case.
    cases = [(6, ("tp", None), 1), (6, ("tp", None), 1), (5, ("tp", None), 2), (3, [Replicate()], 3)]
    for rows, entry, compiles in cases:
        reference = nn.Linear(4, rows, bias=False)
        assert_close(run(sharded_copy(reference, {"weight": entry}), x), reference(x))
        assert len(tpcompile.reports()) == before + compiles


@on_ranks(2)
def test_inference_follows_updated_and_replaced_parameters():
    reference, x = nn.Linear(4, 6), torch.randn(3, 4)
    model = sharded_copy(reference, {"weight": ("tp", None)})
    run = compiled(model)
    with torch.no_grad():
        assert_close(run(x), reference(x))
        for layer in (model, reference):
            layer.bias.add_(1)
            layer.weight = nn.Parameter(layer.weight * 2)
        assert isinstance(model.weight, DTensor)
        assert_close(run(x), reference(x))
    for layer, forward in ((model, run), (reference, reference)):
        layer.weight.requires_grad_(False)
        forward(x).sin().sum().backward()
    assert_gradients_close(model, reference)
