from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

from .support import both_ways, check, kernels, reason_against

X, VECTOR = (2, 9, 24), (24,)


def layer_norm_by_hand(x, weight, bias):
    centred = x - x.mean(-1, keepdim=True)
    return weight * (centred / (centred.pow(2).mean(-1, keepdim=True) + 0.1).sqrt()) + bias


FORMS = {
    "rms_norm": lambda x, weight, bias: F.rms_norm(x, VECTOR, weight, 0.1),
    "layer_norm": lambda x, weight, bias: F.layer_norm(x, VECTOR, weight, bias, 0.1),
    "no weight": lambda x, weight, bias: F.layer_norm(x, VECTOR),
    "offset weight": lambda x, weight, bias: (
        x * ((x * x).mean(-1, keepdim=True) + 0.1).rsqrt() * (1 + weight)
    ),
    "sum and power": lambda x, weight, bias: x * (x.square().sum(-1, keepdim=True) / 24 + 0.1) ** -0.5,
    "layer norm by hand": layer_norm_by_hand,
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_take_the_residual_both_ways(form):
    def block(x, residual, weight, bias):
        x = x + residual
        return FORMS[form](x, weight, bias).flip(0) * 3 + x.flip(1)

    run = check(block, X, X, VECTOR, VECTOR)
    assert set(kernels()) == both_ways("norm")
    with torch.profiler.profile() as profile:
        run(*(torch.randn(size, requires_grad=True) for size in (X, X, VECTOR, VECTOR)))
    assert not {"aten::rsqrt", "aten::sqrt", "aten::pow"} & {event.name for event in profile.events()}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6),
        lambda x: (x - x.mean(-1, keepdim=True)) * (x.var(-1, keepdim=True) + 1e-5).rsqrt(),
        lambda x: x * (x.square().sum(-1, keepdim=True) + 1e-5).rsqrt(),
    ],
    ids=["epsilon outside the root", "unbiased variance", "sum for mean"],
)
def test_near_misses_are_declined(function):
    check(function, X)
    assert not kernels()
    assert "neither" in reason_against("norm")


def test_a_tiny_epsilon_outside_the_root_still_guards_a_row_of_zeros():
    x = torch.randn(X) * (torch.arange(9) > 0)[:, None]
    check(lambda x: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-12), x, train=False)
    assert "neither" in reason_against("norm")


@pytest.mark.parametrize("join", [torch.add, torch.mul])
def test_a_single_row_is_not_its_own_weight_or_bias(join):
    check(lambda x: join(F.rms_norm(x, VECTOR), x).sin(), VECTOR)
    assert "norm_forward" in kernels()


def test_a_norm_over_two_dimensions_is_left():
    check(lambda x: F.layer_norm(x, X[1:]), X)
    assert not kernels()


def test_a_detached_scale_keeps_its_backward():
    check(lambda x: x * (x.square().mean(-1, keepdim=True) + 0.1).rsqrt().detach(), X)
    assert "norm_backward" not in kernels()


def test_one_row():
    check(FORMS["layer_norm"], (1, 1, 24), VECTOR, VECTOR)
    assert set(kernels()) == both_ways("norm")


@pytest.mark.parametrize("specialize", [False, True])
def test_a_symbolic_epsilon_is_declined_with_the_mend(specialize):
    def norm(x, eps):
        return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()

    layer, project = SimpleNamespace(eps=0.1), torch.nn.Linear(24, 24)
    with torch._dynamo.config.patch(specialize_float=specialize):
        check(lambda x: norm(project(x), layer.eps), X, dynamic=True)
    assert ("norm_forward" in kernels()) == specialize
    assert ("specialize_float" in reason_against("norm")) != specialize
