"""`parallelize` replaces each parameter. Nothing attached to the old one is silently lost."""

import copy
import warnings

import pytest
import torch
from torch import nn

import tpcompile
from tests.support.checks import assert_close, assert_trains_alike, compiled, sharded_copy, tp_mesh, whole
from tests.support.pool import extended, on_ranks


def add_hooks(layer):
    """They need the full gradient, and one another's results."""
    calls, mask = [], torch.ones(5, 3).tril()
    layer.weight.register_hook(lambda gradient: gradient * mask)
    layer.weight.register_hook(lambda gradient: gradient / gradient.norm())
    layer.weight.register_post_accumulate_grad_hook(lambda weight: calls.append(whole(weight.grad).clone()))
    return calls, layer.bias.register_hook(torch.zeros_like)


@pytest.mark.parametrize("route", ["at once", "in two calls", extended("compiled"), "from meta"])
@on_ranks(2)
def test_gradient_hooks_go_on_working(route):
    reference = nn.Linear(3, 5)
    model = copy.deepcopy(reference).to("meta" if route == "from meta" else "cpu")
    (calls, handle), (wanted, other_handle) = add_hooks(model), add_hooks(reference)
    if route == "in two calls":
        tpcompile.parallelize(model, tp_mesh(), {"": "replicate"})
    tpcompile.parallelize(model, tp_mesh(), {"": "colwise"})
    if route == "from meta":
        tpcompile.materialize(model).load_state_dict(reference.state_dict())
    run = compiled(model) if route == "compiled" else model
    for _ in range(2):
        assert_trains_alike(run, model, reference, {"input": torch.randn(4, 3)})
        handle.remove()
        other_handle.remove()
    assert len(calls) == len(wanted) == 2
    assert_close(calls[-1], wanted[-1])


def pair():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.layers, flat = nn.GRU(4, 4), pair(), torch.randn(8)
        self.layers[1].weight = self.layers[0].weight
        self.layers[0].bias, self.layers[1].bias = map(nn.Parameter, flat.chunk(2))

    def forward(self, x):
        return self.layers(self.cell(x)[0])


@on_ranks(2)
def test_ties_flat_storage_and_recurrent_layers_raise_no_alarm():
    reference = Recurrent()
    with warnings.catch_warnings(action="error"):
        model = sharded_copy(reference, {"cell.weight_hh_l0": ("tp", None)})
    assert_trains_alike(model, model, reference, {"x": torch.randn(3, 2, 4)})
